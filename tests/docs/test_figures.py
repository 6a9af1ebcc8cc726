import csv
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest

import figures
from bssl_kit.demos import active


def test_the_paper_run_writes_its_table_and_figure(tmp_path, monkeypatch, capsys):
    for recipe in figures.RECIPES.values():
        monkeypatch.setitem(recipe, "steps", 5)
        monkeypatch.setitem(recipe, "hidden", (8,))
    figures.main(["--seed", "3", "--out", str(tmp_path / "new")])
    rows = list(csv.DictReader((tmp_path / "new/table1.csv").read_text().splitlines()))
    assert [row["method"] for row in rows] == ["DNN", "SSLPE", "SSLAPD"]
    assert 70 < float(rows[0]["accuracy"]) < 90 and float(rows[0]["log_likelihood"]) < 0
    printed = capsys.readouterr().out
    assert "(99.7)" in printed and "nearest neighbour among the six labels scores 9" in printed
    assert matplotlib.image.imread(tmp_path / "new/figure2.png").std() > 0.1


def test_the_control_gives_each_row_its_nearest_label():
    rows = np.array([[-1, 0], [0, 0.6], [0, 0.8], [2, 0]])  # nearest to classes 0, 1, 0 and 1
    assert figures.nearest_label_accuracy(rows, np.array([0, 1, 0, 0])) == 75


def test_quick_shortens_sslapd_alone(monkeypatch):
    monkeypatch.setattr(figures.ref, "train", lambda *_, steps, **__: steps)
    assert [figures.fit(m, None, 0, quick=True) for m in ("SSLPE", "SSLAPD")] == [1200, 2000]
    assert figures.fit("SSLAPD", None, 0) == 6000


@pytest.mark.parametrize("name", ["stein", "active"])
def test_the_kits_figures_are_drawn(name, tmp_path, monkeypatch):
    tiny = {"hidden": (), "steps": 1, "n_classes": 10}
    for setting, value in {"RECIPE": tiny, "N_RUNS": 2, "N_LABELS": (10, 20)}.items():
        monkeypatch.setattr(active, setting, value)
    monkeypatch.setattr(figures.ref, "N_WEIGHT_DRAWS", 2)
    figures.main([name, "--out", str(tmp_path)])
    assert matplotlib.image.imread(tmp_path / f"{name}.png").std() > 0.1


def test_an_unknown_name_is_refused_before_any_work(capsys):
    with pytest.raises(SystemExit):
        figures.main(["paper", "stien"])
    assert "no figure is named stien" in capsys.readouterr().err


@pytest.mark.parametrize("obstacle", ["no permission", "a folder", "a file"])
def test_an_output_that_cannot_be_written_is_found_before_training(obstacle, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("read-only")  # as chmod would, unless the tests run as root

    out = tmp_path / "out"
    if obstacle == "no permission":
        monkeypatch.setattr(figures.tempfile, "TemporaryFile", refuse)
    elif obstacle == "a folder":
        (out / "figure2.png").mkdir(parents=True)
    else:
        out.touch()
    monkeypatch.setattr(figures, "fit", lambda *_, **__: pytest.fail("training began"))
    with pytest.raises(SystemExit, match="2"):
        figures.main(["--out", str(out)])


def test_ctrl_c_while_writing_keeps_the_old_file(tmp_path, monkeypatch):
    def interrupted(path, content):
        path.write_text("half")
        raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        figures.write(tmp_path / "a", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

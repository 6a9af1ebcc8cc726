"""bssl-ref classify, on one table saved in the ways that people save it."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, needs
from test_classifier import TRUTH, X, Y, pd, small

from bssl_kit import cli
from bssl_kit.classifier.labels import encode_labels
from bssl_kit.cli import main

sheet = needs("bssl_kit.classifier.command.sheet", "classifier")

from bssl_kit.classifier.command import run  # noqa: E402
from bssl_kit.classifier.command.table import read_table  # noqa: E402

CLASSES = np.array(["007", "7", "groß"])
SITES = np.array(["east, upper", "Zürich; 'old'", None])[np.arange(150) // 2 % 3]
TABLE = pd.DataFrame(
    {
        "size": np.where(np.arange(150) == 20, np.nan, X[:, 0].round(2)),
        "höhe": X[:, 1].round(2),
        "cost": 900.0 + np.arange(150) * 37 % 100 * 5,
        "site": SITES,
        "label": np.where(Y < 0, None, CLASSES[TRUTH]),
    }
)
NUMBERS = ["size", "höhe", "cost"]


def saved(table=TABLE, **style):
    return table.to_csv(**{"index": False, "lineterminator": "\n"} | style)


def with_cost(pattern, marks=",.", **style):
    """The costs as a spreadsheet shows them, with its thousands and decimal marks."""
    swap = str.maketrans(",.", marks)
    return saved(
        TABLE.assign(cost=[pattern.format(c).translate(swap) for c in TABLE.cost]), **style
    )


def with_cell(column, cell, **style):
    """Row 9 of the spreadsheet gets the cell."""
    lines = list(csv.reader(io.StringIO(saved(**style)), delimiter=style.get("sep", ",")))
    lines[8][list(TABLE).index(column)] = cell
    text = io.StringIO()
    csv.writer(text, delimiter=style.get("sep", ",")).writerows(lines)
    return text.getvalue()


def write(contents):
    Path("rows.csv").write_bytes(contents.encode() if isinstance(contents, str) else contents)


def read():
    return read_table(sheet.read_sheet(Path("rows.csv"), "label"), ignore=[])


@pytest.fixture(autouse=True)
def in_a_folder_with_a_small_classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "BSSLClassifier", lambda **given: small(steps=30, **given))
    write(saved())


GERMAN = {"sep": ";", "decimal": ","}
HEADER, *LINES = saved().splitlines()
SUMS = ",".join(f"{TABLE[name].sum():.1f}" for name in NUMBERS)
SHUFFLED = np.random.default_rng(0).permutation(1000)[:150]
FORMS = {
    "plain": saved(),
    **{code: saved().encode(code) for code in ("utf-8-sig", "cp1252", "mac_roman")},
    "Excel's Unicode text": saved(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "German Excel": saved(**GERMAN, lineterminator="\r\n").encode("cp1252"),
    "old Mac": saved(lineterminator="\r"),
    "R": saved(TABLE.set_axis(range(1, 151)), index=True, na_rep="NA", quoting=2),
    "semicolons": saved(sep=";"),
    "bars": saved(sep="|"),
    "quoted decimal commas": saved(decimal=","),
    "a hint for Excel": "sep=;\n" + saved(sep=";"),
    "spaces after commas": re.sub(r",(?! upper)", ", ", saved()),
    "exponents": saved(float_format="%.6e"),
    "three decimals": saved(float_format="%.3f", sep="\t"),
    **{f"gaps as {gap}": saved(na_rep=gap) for gap in ("n/a", "?", "#N/A", "NULL", "-", "NaN")},
    "thousands commas": with_cost("{:,.0f}"),
    "thousands points": with_cost("{:,.0f}", ".,", **GERMAN),
    "thousands spaces": with_cost("{:,.2f} €", "\u00a0,", **GERMAN),
    "dollars": with_cost("${:,.2f}"),
    "a title": "Label,survey 2024\nBy Ann, O'Neil\n\n" + saved(),
    "empty rows": "\n".join([HEADER, "", *LINES[:9], ",,,,", "  ", *LINES[9:], ",,,,", ""]),
    "a repeated header": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]),
    "trailing separators": saved(lineterminator=",\n"),
    "but not in the header": HEADER + "\n" + ",\n".join(LINES) + ",",
    "short rows": "\n".join(line.rstrip(",") for line in [HEADER, *LINES]),
    "LABEL": saved(TABLE.rename(columns={"label": " LABEL"})),
    "7 beside 7.0": with_cell("label", "7.0"),
    "a category in capitals": with_cell("site", "East,  Upper."),
    "a totals row": saved() + "Total,,1.5,,\n",
    "totals without a heading": saved() + f"{SUMS},,\nSource: our survey,,,,\n",
    "totals on top": "\n".join([HEADER, f"{SUMS},,", *LINES]),
    "a shuffled index": saved(TABLE.set_axis(SHUFFLED), index=True),
    "an identifier": saved(TABLE.assign(PatientId=SHUFFLED // 9)),
    "a counter": saved(TABLE.assign(person=np.arange(150)[::-1])),
    "serial numbers": saved(TABLE.assign(order=np.sort(SHUFFLED) + 20_000)),
    "names": saved(TABLE.assign(name=[f"Ann {row % 75}" for row in range(150)])),
    "dates": saved(TABLE.assign(day=pd.date_range("2024", periods=150))),
    "idle columns": saved(TABLE.assign(empty=None, same=1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_ordinary_form_is_read_as_the_table_that_was_saved(form):
    write(FORMS[form])
    table = read()
    *numbers, sites = table.features.values()
    np.testing.assert_allclose(np.transpose(numbers), TABLE[NUMBERS], atol=1e-12)
    assert np.array_equal(pd.factorize(sites)[0], np.arange(150) // 2 % 3)
    assert np.array_equal(encode_labels(table.labels, 150)[1], Y)


def test_measurements_and_categories_are_not_taken_for_identifiers_or_totals():
    more = {
        "grade": np.array(["good", "average"])[np.arange(150) % 2],
        "income": np.sort(SHUFFLED) * 90,
        "glycemic index": SHUFFLED // 20,
        "children": np.array(["0", "1", "2+"])[TRUTH],
        "ticked": np.where(TRUTH == 1, "1", ""),
    }
    write(saved(pd.DataFrame(more).join(TABLE)))
    table = read()
    assert len(table.features) == 9 and len(table.labels) == 150 and not table.notes


WHOLE = pd.DataFrame({"n": TRUTH, "cost": ["950"] * 7 + ["1.200"] * 143, "label": TABLE.label})
FAULTS = {
    "'1.200' in row 9, column 'cost', is ambiguous": saved(WHOLE, sep="\t"),
    "'1,200' in row 9, column 'cost', is ambiguous": saved(
        WHOLE.replace("1.200", "1,200").assign(size=TABLE["size"]), sep=";"
    ),
    "row 152 is headed like a total": saved(TABLE.iloc[:, 3::-1].join(TABLE.label)) + "Total,1,9,9",
    "'1.200' in row 9, column 'size', is ambiguous": with_cell("size", "1.200", **GERMAN),
    "'1.5' in row 9, column 'size', is not a number": with_cell("size", "1.5", **GERMAN),
    "'#DIV/0!' in row 9, column 'size'": with_cell("size", "#DIV/0!"),
    "'5%' in row 9, column 'size'": with_cell("size", "5%"),
    "'1e999' in row 9, column 'size'": with_cell("size", "1e999"),
    "row 152 has 6 cells, but the header has 5": saved() + "1,5,2,3,x,\n",
    "a quote or a character from row 152": saved() + '1,2,3,"x,\n1,2,3,x,\n',
    "--label. They are 'size', 'höhe'": "Title\n" + saved().replace("label", "class"),
    "2 columns are named 'label'": saved(TABLE.rename(columns={"site": "label"})),
    "141 of 150 rows have the label 'Unknown'": saved(TABLE.fillna({"label": "Unknown"})),
    "the label 'offen' lie among the others": saved(TABLE.fillna({"label": "offen"})),
    "-1 is ambiguous; empty it": with_cell("label", "-1"),
    "no labeled row": saved(TABLE.assign(label=None)),
    "no column can be a feature": saved(TABLE[["label"]], index=True),
    "no rows below its header": HEADER,
    "it is empty": "",
    "save it as CSV": (ROOT / "tests/stored/classifier_format_1.npz").read_bytes(),
    "the limit is 1,048,576": "a\n" * (2**20 + 1),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(cause, capsys):
    write(FAULTS[cause])
    assert main(["classify", "rows.csv"]) == 2
    assert cause in capsys.readouterr().err and os.listdir() == ["rows.csv"]


def test_a_file_past_the_limit_is_refused_unread(capsys, monkeypatch):
    os.truncate("rows.csv", 50_000_001)
    monkeypatch.setattr(Path, "read_bytes", None)
    assert main(["classify", "rows.csv"]) == 2 and "limit" in capsys.readouterr().err


@pytest.mark.parametrize("out", ["rows.csv", "link.csv", "absent/out.csv", "."])
def test_an_output_that_is_the_input_or_unwritable_is_found_before_training(out, monkeypatch):
    os.link("rows.csv", "link.csv")
    monkeypatch.setattr(run, "BSSLClassifier", None)
    assert main(["classify", "rows.csv", "--out", out]) == 2
    assert Path("rows.csv").read_bytes() == saved().encode()


def classified(*options, **style):
    assert main(["classify", "rows.csv", *options]) == 0
    return pd.read_csv("rows_predictions.csv", dtype=str, keep_default_na=False, **style)


def test_the_report_says_what_was_read_left_out_and_doubted(capsys):
    table = TABLE.assign(id=range(150))
    table.loc[11, "label"] = "gorß"
    write(saved(table) + "Total\n")
    classified()
    report = capsys.readouterr()
    for line in [
        "Read 150 rows, of which 10 have a label",
        "4 features: size, höhe, cost, site",
        "Left out row 152: it is a total",
        "Left out column 6, 'id': it identifies the rows",
        "Labels of '007': 3",
        "Labels of 'gorß': 1, only in row 13: is it mistyped?",
        "Trust that",
        "Mean confidence",
    ]:
        assert line in report.out
    assert "30/30" in report.err


def test_the_output_has_the_inputs_form_and_the_clean_files_results():
    clean = classified()
    assert np.mean(clean["prediction"] == CLASSES[TRUTH]) > 0.9
    write(("Survey\n\n" + saved(TABLE.iloc[:, ::-1], **GERMAN, na_rep="n/a")).encode("cp1252"))
    output = classified(sep=";", encoding="cp1252")
    typed = pd.read_csv(
        "rows.csv", sep=";", encoding="cp1252", skiprows=2, dtype=str, na_filter=False
    )
    assert output.iloc[:, :5].equals(typed) and output["prediction"].equals(clean["prediction"])
    for name in "confidence", "novelty":
        assert output[name].equals(clean[name].str.replace(".", ","))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp932", "cp850"])
def test_the_bytes_of_a_cell_come_back_whatever_the_encoding(encoding):
    word = "東京" if encoding == "cp932" else "Größe"
    write(saved(TABLE.iloc[:30, 4::-4].replace("groß", word), sep="\t").encode(encoding))
    assert classified(sep="\t", encoding=encoding)["label"][2] == word


def test_the_users_columns_survive_and_no_cell_is_a_formula():
    formulas = np.array(["=A1", "+A1", "-1+A1", "@SUM(A1)", " =1"])[np.arange(150) % 5]
    write(saved(TABLE.assign(confidence=formulas, **{"=B2": -1e-7}).replace("groß", "=C3")))
    output = classified()
    assert list(output["confidence"]) == [f"'{cell}" for cell in formulas]
    assert output["confidence_model"].astype(float).between(1 / 3, 1).all()
    assert set(output["'=B2"]) == {"-1e-07"} and "'=C3" in set(output["prediction"])


def test_its_own_results_are_no_features_for_the_next_run():
    first = classified()
    Path("rows_predictions.csv").replace("rows.csv")
    assert classified().equals(first)


def test_no_cell_is_a_formula_under_another_separator_or_with_a_wide_sign():
    notes = np.resize(["a;=1+1", "＝1+1", 'b\t"@A1', "c\n-A1", "well, -2"], 150)
    write(saved(TABLE.assign(note=notes)))
    first = classified()
    lines = Path("rows_predictions.csv").read_text(encoding="utf-8").splitlines()
    for separator in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if re.match(r'"*([=＝@]|-A)', cell)]
    assert first["note"][4] == "well, -2"
    Path("rows_predictions.csv").replace("rows.csv")
    assert [row[5] for row in sheet.read_sheet(Path("rows.csv"), "label").rows.values()] == [*notes]
    assert classified().equals(first)


def test_labels_with_a_sign_are_the_same_classes_when_typed_into_the_output():
    write(saved(TABLE.replace({"007": "-ve", "7": "+ve"})))
    output = classified()
    output.loc[[30, 31], "label"] = "-ve", "+ve"
    write(saved(output))
    assert set(read().labels) == {"", "-ve", "+ve", "groß"}


def test_labels_typed_into_the_output_outlive_the_next_runs(capsys):
    for row in 50, 51:
        output = classified()
        output.loc[row, "label"] = "groß"
        output.to_csv("rows_predictions.csv", index=False)
    classified()
    assert "as rows_predictions_2.csv: it has labeled rows" in capsys.readouterr().out
    assert pd.read_csv("rows_predictions_1.csv")["label"][50] == "groß"
    assert pd.read_csv("rows_predictions_2.csv")["label"][51] == "groß"


def test_more_labels_in_the_input_leave_no_copy_of_the_output():
    classified()
    write(saved(TABLE.assign(label=TABLE.label.mask(TABLE.index == 50, "groß"))))
    classified()
    assert sorted(os.listdir()) == ["rows.csv", "rows_predictions.csv"]


def test_the_version_is_the_clones_or_else_the_installed_packages(capsys, monkeypatch):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    name, version = capsys.readouterr().out.split()
    assert f'name = "{name}"\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text()

    Path("bssl_ref-9.8.dist-info").mkdir()
    Path("bssl_ref-9.8.dist-info/METADATA").write_text("Name: bssl-ref\nVersion: 9.8\n")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(cli, "__file__", os.path.abspath("bssl_kit/cli.py"))
    assert cli.read_version() == "9.8"


def test_a_marker_is_named_in_the_sheets_terms_and_counts_as_a_gap(capsys):
    write(with_cell("size", ""))
    emptied = classified()
    write(with_cell("size", "-999"))
    assert classified()["confidence"].equals(emptied["confidence"])
    report = capsys.readouterr().out
    assert "Took '-999' in row 9, column 'size'" in report and "Warning" not in report


def asked_rows(capsys):
    return [int(row) for row in re.findall(r"^  row (\d+):", capsys.readouterr().out, re.MULTILINE)]


def test_labels_typed_into_the_rows_asked_for_reach_the_predictions(capsys):
    lines = ["Title", *saved(TABLE.replace("groß", "")).splitlines()]
    lines.insert(12, "")
    truth = dict(zip(np.r_[3:13, 14:154], CLASSES[TRUTH], strict=True))
    write("\n".join(lines))
    assert "groß" not in set(classified("--ask", "10")["prediction"])
    for row in asked_rows(capsys):
        lines[row - 1] += truth[row]
    write("\n".join(lines))
    assert np.mean(classified()["prediction"] == CLASSES[TRUTH]) > 0.9
    assert "16 have a label" in capsys.readouterr().out


def test_only_unlabeled_rows_are_asked_for(capsys):
    write(saved(TABLE[:12].rename(columns={"label": "kind"})))
    classified("--ask", "100", "--label", "Kind")
    assert sorted(asked_rows(capsys)) == [11, 12, 13]


@pytest.mark.parametrize("gap", ["", "-1", "?"])
@pytest.mark.parametrize("n_labeled", [0, 1])
def test_rows_are_listed_before_two_classes_have_labels(gap, n_labeled, capsys):
    write(saved(TABLE.iloc[:, :2].assign(label=["a"] * n_labeled + [gap] * (150 - n_labeled))))
    assert main(["classify", "rows.csv", "--ask", str(3 - n_labeled)]) == 0
    rows = [*range(n_labeled), *np.subtract(asked_rows(capsys), 2)]
    assert sorted(TRUTH[rows]) == [0, 1, 2] and os.listdir() == ["rows.csv"]


def test_rows_are_listed_before_the_file_has_a_label_column(capsys):
    write(saved(TABLE.iloc[:20, :2]))
    assert main(["classify", "rows.csv", "--ask", "99"]) == 0
    assert sorted(asked_rows(capsys)) == list(range(2, 22))
    assert main(["classify", "rows.csv", "--ask", "99", "--label", "kind"]) == 2


def test_asking_does_not_pass_over_a_class_minus_one(capsys):
    write(saved(TABLE.assign(label=["1", "-1"] * 5 + [""] * 140)))
    assert main(["classify", "rows.csv", "--ask", "3"]) == 2
    assert "-1 is ambiguous" in capsys.readouterr().err


@pytest.mark.filterwarnings("always")
def test_a_doubtful_class_draws_one_warning(capsys):
    write(saved(TABLE.replace("groß", "unknown")))
    classified()
    assert capsys.readouterr().out.count("'unknown', which counts as a class") == 1


def test_labels_typed_into_an_output_that_is_a_link_are_kept():
    output = classified()
    output.loc[50, "label"] = "groß"
    output.to_csv("shared.csv", index=False)
    Path("link.csv").symlink_to("shared.csv")
    classified("--out", "link.csv")
    assert pd.read_csv("link_1.csv")["label"][50] == "groß" and Path("link.csv").is_symlink()


def test_the_manuals_command_runs_in_a_terminal_that_knows_only_ascii():
    manual = (ROOT / "docs/command.md").read_text(encoding="utf-8")
    arguments = re.search(r"^bssl-ref (.*)", manual, re.MULTILINE)[1].split()
    settings = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    command = [sys.executable, "-m", "bssl_kit.cli", *arguments]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
    assert done.stdout.count("\n  row ") == 10
    assert np.mean(pd.read_csv("rows_predictions.csv")["prediction"] == CLASSES[TRUTH]) > 0.97

"""Files keep what users gave them, and damaged ones get one line."""

import os

import numpy as np
import pytest

import figures
from bssl_kit import archive, cli


@pytest.mark.parametrize("write, content", [(archive.write, {"x": 2}), (figures.write, b"new")])
def test_writing_through_a_link_keeps_the_link_and_the_mode(tmp_path, write, content):
    target, link = tmp_path / "private", tmp_path / "link"
    target.write_bytes(b"old")
    target.chmod(0o640)
    link.symlink_to(target)
    write(link, content)
    assert link.is_symlink() and target.read_bytes() != b"old"
    assert target.stat().st_mode & 0o777 == 0o640


@pytest.mark.skipif(os.name != "posix", reason="needs pipes and groups")
@pytest.mark.parametrize("write, content", [(archive.write, {"x": 2}), (figures.write, b"new")])
def test_writing_keeps_the_group_and_never_replaces_a_pipe(tmp_path, write, content):
    target, pipe = tmp_path / "shared", tmp_path / "pipe"
    target.touch()
    group = os.getgid() + 1 if os.geteuid() == 0 else max(os.getgroups())
    os.chown(target, -1, group)
    write(target, content)
    assert target.stat().st_size > 0 and target.stat().st_gid == group
    os.mkfifo(pipe)
    with pytest.raises((ValueError, OSError), match="a pipe or a device"):
        write(pipe, content)
    assert pipe.is_fifo()


def test_an_error_names_the_users_path_and_no_other(tmp_path):
    path = tmp_path / "no folder" / "a.npz"
    with pytest.raises(FileNotFoundError) as caught:
        archive.write(path, {"x": 2})
    assert str(path) in str(caught.value) and "partial" not in str(caught.value)


def test_keys_that_numpy_takes_for_options_are_kept(tmp_path):
    archive.write(tmp_path / "a.npz", {"file": 4, "allow_pickle": 5})
    with np.load(tmp_path / "a.npz") as saved:
        assert (saved["file"], saved["allow_pickle"]) == (4, 5)


def test_masked_values_are_not_written_as_data(tmp_path):
    with pytest.raises(ValueError, match="x has masked values"):
        archive.write(tmp_path / "a.npz", {"x": np.ma.masked_equal([1, 2], 2)})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_any_damage_to_a_header_gives_one_line_or_no_error(tmp_path, capsys):
    path, rng = tmp_path / "a.npz", np.random.default_rng(0)
    np.savez(path, x=np.zeros(4000))
    sound = path.read_bytes()
    header = range(sound.index(b"{'descr'"), sound.index(b"}") + 1)
    codes = set()
    for position in [*header, *rng.integers(100, size=50), *-rng.integers(1, 80, size=100)]:
        for byte in b" ([{'\\,0\n\xff":
            damaged = bytearray(sound)
            damaged[position] = byte
            path.write_bytes(damaged)
            codes.add(cli.main(["show", str(path)]))
            assert len(capsys.readouterr().err.splitlines()) <= 1
    assert codes == {0, 2}


def test_ctrl_c_is_no_verdict(monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(archive, "read", interrupted)
    assert cli.main(["show", "a.npz"]) == 130
    assert capsys.readouterr().err == "bssl-ref: interrupted\n"

"""Atomic writes and the check of output directories."""

import pytest

from nextword_bench.errors import UsageError
from nextword_bench.system.filesystem import check_output_directory, replace_atomically, write_atomically


def test_target_is_unchanged_until_write_completes(tmp_path):
    path = tmp_path / "model.arpa.gz"
    write_atomically(path, b"old")
    with replace_atomically(path, sync=True) as temporary_path:
        temporary_path.write_bytes(b"new")
        assert temporary_path.name == path.name
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


def test_interrupted_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    def write_then_interrupt(path):
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(b"partial")
            raise KeyboardInterrupt

    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_then_interrupt(path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_writers_use_separate_temporary_files(tmp_path):
    path = tmp_path / "file"
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"slow writer")
        write_atomically(path, b"fast writer")
    assert path.read_bytes() == b"slow writer"


def test_exclusive_write_removes_files_of_killed_writer(tmp_path):
    path = tmp_path / "checkpoint"
    unfinished_write = replace_atomically(path, exclusive=True)
    unfinished_write.__enter__().write_bytes(b"partial")
    with replace_atomically(path, exclusive=True) as temporary_path:
        assert not temporary_path.exists()
        temporary_path.write_bytes(b"new")
    assert list(tmp_path.iterdir()) == [path]


def test_directory_replaces_only_empty_directory(tmp_path):
    def write_directory(path, file_name):
        with replace_atomically(path) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / file_name).touch()

    directory = tmp_path / "model"
    directory.mkdir()
    write_directory(directory, "first")
    with pytest.raises(OSError, match="not empty"):
        write_directory(directory, "second")
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "first"]


def test_conflicting_entry_is_rejected_unless_replaceable(tmp_path):
    (tmp_path / "chart.png").touch()
    conflicts = {"*.json": "unexpected match", "*.png": "{name} exists"}
    with pytest.raises(UsageError, match=r"^chart\.png exists$"):
        check_output_directory(tmp_path, conflicts)
    check_output_directory(tmp_path, conflicts, replaceable=["chart.png"])
    check_output_directory(tmp_path / "new" / "nested", conflicts)
    assert [path.name for path in tmp_path.iterdir()] == ["chart.png"]

import errno
from pathlib import Path

import pytest

from support import files
from support.errors import UsageError


def test_a_full_disk_names_the_path_and_leaves_things_as_they_were(tmp_path, monkeypatch):
    files.write_atomic(tmp_path / "table.csv", b"old")

    def raise_disk_full(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(UsageError, match="table.csv: No space left"):
        files.write_atomic(tmp_path / "table.csv", b"new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.csv": "old"}


def test_a_write_survives_another_run_removing_its_temp_file(tmp_path):
    removals = [lambda directory: None, files.remove_temp_files]

    def create_file(temp_path):
        temp_path.write_text("complete")
        removals.pop()(tmp_path)

    files.create_atomic(tmp_path / "file", create_file)
    assert (tmp_path / "file").read_text() == "complete" and not removals


def test_the_first_to_create_a_file_wins(tmp_path):
    for writer in "first", "second":
        files.write_if_absent(tmp_path / "config.json", files.serialize_json({"writer": writer}))
    assert files.read_json(tmp_path / "config.json") == {"writer": "first"}
    assert len(list(tmp_path.iterdir())) == 1


def test_a_backup_never_replaces_an_earlier_one(tmp_path):
    for text in "first", "second":
        (tmp_path / "notes.md").write_text(text)
        files.back_up_file(tmp_path / "notes.md")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"notes.backup-1.md": "first", "notes.backup-2.md": "second"}

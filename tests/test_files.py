"""Atomic writes and locks, while other processes write the same path or have it open."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from onert_train import WriteError
from onert_train.files import temporary_beside, try_lock, write_file

HOLD_LOCKS = f"""
import sys
from pathlib import Path
from onert_train.files import {try_lock.__name__} as lock, {temporary_beside.__name__} as stage

folder = Path(sys.argv[1])
with lock(folder), stage(folder / "model"):
    print("locked", flush=True)
    sys.stdin.read()
"""


def test_a_temporary_file_that_another_writer_deleted_is_created_again(tmp_path):
    created = []

    def create_while_another_writes(path):
        path.touch()
        created.append(path)
        if len(created) == 1:
            write_file(tmp_path / "model", [b"other"])

    with temporary_beside(tmp_path / "model", create_while_another_writes) as temporary:
        write_file(tmp_path / "model", [b"third"])
        assert temporary.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_that_cannot_replace_its_target_is_kept_under_another_name(tmp_path, monkeypatch):
    def refuse(self, target):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(WriteError, match="open in another program") as caught:
        write_file(tmp_path / "m.tflite", [b"learned"])
    (fallback,) = tmp_path.iterdir()
    assert fallback.read_bytes() == b"learned"
    assert fallback.name in str(caught.value)


def test_a_killed_process_leaves_no_lock_and_no_lock_file(tmp_path):
    folder = tmp_path / "output"
    folder.mkdir()
    command = [sys.executable, "-c", HOLD_LOCKS, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"locked"
        with try_lock(folder) as is_locked:
            assert is_locked is False
        process.kill()
    with try_lock(folder) as is_locked:
        assert is_locked is True
        write_file(folder / "model", [b"weights"])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "output"]


def test_writing_works_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.lock_descriptor", unsupported)
    with try_lock(tmp_path) as is_locked:
        assert is_locked is None
    write_file(tmp_path / "model", [b"weights"])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

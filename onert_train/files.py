"""Atomic writing: a file is either as it was or complete, whatever happens in between."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import WriteError

PathLike = str | os.PathLike[str]


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or device, such as /dev/stdout, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Writes beside the file and renames at the end, once the data is on the disk."""
    with _naming(path):
        if _is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = temporary_beside(target)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every system can; the rename is atomic all the same.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: PathLike, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    with replacing(path) as file:
        file.writelines(chunks)


def make_folder(path: PathLike) -> None:
    with _naming(path):
        Path(path).mkdir(parents=True, exist_ok=True)


def check_writable(path: PathLike, size: int = 0) -> None:
    """Fails now, rather than after hours, if `size` bytes could not be written there."""
    with _naming(path):
        if _is_stream(Path(path)):
            return
        target = Path(os.path.realpath(path))
        if target.is_dir():
            raise OSError("it is a folder")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder {Path(path).parent}")
        probe = temporary_beside(target)
        probe.touch(exist_ok=False)
        probe.unlink()
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise OSError(f"it needs {size:,} bytes, and the disk has {free:,}")

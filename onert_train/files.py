"""Atomic writing: a file is either as it was or complete, whatever happens in between."""

import glob
import mmap
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import WriteError

PathLike = str | os.PathLike[str]
_IGNORING_CASE = ("win32", "darwin")  # On their usual file systems.


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or device, such as /dev/stdout, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def claiming(path: Path) -> Iterator[bool | None]:
    """Locks a file or folder if nobody else has, and says so. None where there are no locks.

    The system unlocks it if the process dies.
    """
    with ExitStack() as stack:
        claimed = None
        with suppress(OSError):
            descriptor = _opened_for_locking(path)
            stack.callback(os.close, descriptor)
            try:
                _lock(descriptor)
                claimed = True
            except (BlockingIOError, PermissionError):
                claimed = False
        yield claimed


if sys.platform == "win32":
    import msvcrt

    def _opened_for_locking(path: Path) -> int:
        """A file beside it, since Windows opens no folder and renames nothing that is open."""
        return os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_TEMPORARY)

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _opened_for_locking(path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def staging(path: Path, make: Callable[[Path], object] = Path.touch) -> Iterator[Path]:
    """A file or folder beside `path`, to be filled and renamed. It clears what killed runs left."""
    prefix = f".{path.name[:100]}."
    for left in path.parent.glob(f"{glob.escape(prefix)}{'?' * 8}.partial"):
        with claiming(left) as is_abandoned:
            if is_abandoned:
                discard(left)
    while True:
        make(partial := path.with_name(f"{prefix}{uuid.uuid4().hex[:8]}.partial"))
        try:
            with claiming(partial) as is_ours:
                # Until it is locked, another writer of that path takes it for abandoned.
                if is_ours is not False and partial.exists():
                    yield partial
                    return
        finally:
            discard(partial)


def discard(path: Path) -> None:
    """If it can. Windows deletes nothing that a backup or a virus scanner has open."""
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _target(path: PathLike) -> Path:
    target = Path(os.path.realpath(path))
    # Renaming would get past the mode, and `os.access` lets root write anything.
    if target.is_file() and not target.stat().st_mode & 0o222:
        raise OSError("it is read-only")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Writes beside the file and renames at the end, once the data is on the disk."""
    with writing(path):
        if _is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
            return
        with staging(target := _target(path)) as partial:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, partial)
            _rename(partial, target)
        _sync_folder(target.parent)


def _rename(finished: Path, target: Path) -> None:
    """Windows refuses while another program has either file open, as scanners do for a moment."""
    for pause in 0.1, 0.3, 1, 0:
        try:
            finished.replace(target)
            return
        except PermissionError as error:
            reason = error.strerror
            time.sleep(pause)
    kept = finished.rename(target.with_stem(f"{target.stem}.{uuid.uuid4().hex[:4]}"))
    raise OSError(f"{reason}. Is it open in another program? The new file is {kept}")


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


def mapped_temporary(write: Callable[[BinaryIO], object]) -> mmap.mmap:
    """A file without a name, whose pages need not stay in memory."""
    with tempfile.TemporaryFile() as file:
        write(file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def make_folder(path: PathLike) -> None:
    with writing(path):
        Path(path).mkdir(parents=True, exist_ok=True)


def check_writable(path: PathLike, size: int = 0) -> None:
    """Fails now, rather than after hours, if `size` bytes could not be written there."""
    with writing(path):
        if _is_stream(Path(path)):
            return
        if (target := _target(path)).is_dir():
            raise OSError("it is a folder")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder {Path(path).parent}")
        if sys.platform == "win32" and target.is_file():
            try:
                target.replace(target)
            except PermissionError:
                raise OSError("another program has it open") from None
        with staging(target):
            free = shutil.disk_usage(target.parent).free
        if free < size:
            raise OSError(f"it needs {size:,} bytes, and the disk has {free:,}")


def require_apart(written: Iterable[PathLike], read: Iterable[PathLike]) -> None:
    """Refuses to write a file that is also read, by any of its names."""

    def identity(path: PathLike) -> tuple[int, int] | None:
        status = Path(path).stat() if Path(path).is_file() else None
        return status and (status.st_dev, status.st_ino)

    existing = {key: path for path in written if (key := identity(path))}
    for source in read if existing else ():
        if (key := identity(source)) in existing:
            raise WriteError(
                f"cannot write {os.fspath(existing[key])}: the run reads that file, which would "
                "be lost"
            )


def require_distinct(written: Iterable[tuple[str, PathLike]]) -> None:
    """Each path comes with the option that names it."""
    options: dict[str, str] = {}
    for option, path in written:
        real = os.path.realpath(path)
        if (real := real.casefold() if sys.platform in _IGNORING_CASE else real) in options:
            raise WriteError(
                f"{options[real]} and {option} have the same path, {os.fspath(path)}, so one of "
                "the files would be lost"
            )
        options[real] = option

"""Safe file output: atomic writes, locks, and checks that a path can be written.

Output goes to a temporary file that is then renamed, so after a crash a file is either unchanged or
complete.
"""

import glob
import mmap
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import WriteError

PathLike = str | os.PathLike[str]

_CASE_INSENSITIVE_PLATFORMS = ("win32", "darwin")  # With their usual file systems.
_MAX_NAME_CHARS = 100  # A temporary file's name includes only this much of the final name.
_RANDOM_CHARS = 8
_RENAME_RETRY_SECONDS = (0.1, 0.3, 1, 0)  # The pause after each failed attempt.


@contextmanager
def wrap_write_errors(path: PathLike) -> Iterator[None]:
    """Turn an `OSError` in the block into a `WriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or device (say /dev/stdout), which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def try_lock(path: Path) -> Iterator[bool | None]:
    """Try to lock an existing file or folder for the duration of the block, without waiting.

    Yields True if it is now locked, False if someone else holds the lock, and None if it cannot be
    locked, as on some network file systems. The system releases the lock if the process dies.
    """
    # `filelock.FileLock` would leave a lock file beside the output, so a descriptor is locked.
    from filelock import lock_descriptor

    with ExitStack() as stack:
        is_locked = None
        with suppress(OSError):
            descriptor = _open_for_locking(path)
            stack.callback(os.close, descriptor)  # Closing releases the lock.
            is_locked = lock_descriptor(descriptor, blocking=False)
        yield is_locked


def _open_for_locking(path: Path) -> int:
    """Return the file descriptor that carries the lock on `path`."""
    if sys.platform == "win32":
        # Windows cannot open a folder or rename an open file, so a file beside it is locked.
        # With O_TEMPORARY the system deletes that file on close, even after a crash.
        return os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_TEMPORARY)
    return os.open(path, os.O_RDONLY)


@contextmanager
def temporary_beside(path: Path, create: Callable[[Path], object] = Path.touch) -> Iterator[Path]:
    """Yield a locked temporary path beside `path`, for the caller to fill and rename.

    `create` makes the file or folder. It is deleted after the block unless it was renamed. Unlocked
    temporaries of the same path, which killed processes left behind, are deleted first.
    """
    prefix = f".{path.name[:_MAX_NAME_CHARS]}."
    for leftover in path.parent.glob(f"{glob.escape(prefix)}{'?' * _RANDOM_CHARS}.partial"):
        with try_lock(leftover) as is_abandoned:
            if is_abandoned:
                try_delete(leftover)
    while True:
        temporary = path.with_name(f"{prefix}{uuid.uuid4().hex[:_RANDOM_CHARS]}.partial")
        create(temporary)
        try:
            with try_lock(temporary) as is_locked:
                # Until it is locked, another writer may delete it as a leftover; then try again.
                if is_locked is not False and temporary.exists():
                    yield temporary
                    return
        finally:
            try_delete(temporary)


def try_delete(path: Path) -> None:
    """Delete a file or folder if possible. Windows refuses while, say, a scanner has it open."""
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _resolve_target(path: PathLike) -> Path:
    """Return `path` with symbolic links resolved. Raise `OSError` if it is a read-only file."""
    target = Path(os.path.realpath(path))
    # A rename would ignore the file's mode, and `os.access` lets root write anything.
    if target.is_file() and not target.stat().st_mode & 0o222:
        raise OSError("it is read-only")
    return target


@contextmanager
def open_atomic(path: PathLike) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces `path` once the block ends and the data is on disk.

    If the block raises, `path` is unchanged. A pipe or device is written to directly.
    """
    with wrap_write_errors(path):
        if _is_stream(Path(path)):
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = _resolve_target(path)
        with temporary_beside(target) as temporary:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.is_file():
                shutil.copymode(target, temporary)
            _rename_with_retries(temporary, target)
        _sync_folder(target.parent)


def _rename_with_retries(temporary: Path, target: Path) -> None:
    """Rename `temporary` to `target`; if all attempts fail, keep it under another name and raise.

    Windows refuses while another program has either file open, as virus scanners briefly do.
    """
    for pause in _RENAME_RETRY_SECONDS:
        try:
            temporary.replace(target)
            return
        except PermissionError as error:
            reason = error.strerror
            time.sleep(pause)
    fallback = temporary.rename(target.with_stem(f"{target.stem}.{uuid.uuid4().hex[:4]}"))
    raise OSError(f"{reason}. Is it open in another program? The new file is {fallback}")


def _sync_folder(folder: Path) -> None:
    """Flush a rename in `folder` to disk. Not every system can; it is atomic all the same."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: PathLike, chunks: Iterable[bytes | bytearray | memoryview]) -> None:
    """Write the concatenation of `chunks` to `path` atomically."""
    with open_atomic(path) as file:
        file.writelines(chunks)


def find_temporary_folder() -> str:
    """Return the folder for temporary files. Python takes the first candidate that has room."""
    try:
        return tempfile.gettempdir()
    except OSError as error:
        raise WriteError(f"{error.strerror}; point TMPDIR at a folder with free space") from None


def wrap_temporary_errors() -> AbstractContextManager[None]:
    """Return a context that turns errors in writing a temporary file into a `WriteError`."""
    return wrap_write_errors(f"to {find_temporary_folder()}, the temporary folder that TMPDIR sets")


def map_temporary_file(write: Callable[[BinaryIO], object]) -> mmap.mmap:
    """Return a read-only memory map of an anonymous temporary file that `write` fills.

    Unlike bytes on the heap, its pages need not stay in memory.
    """
    with wrap_temporary_errors(), tempfile.TemporaryFile() as file:
        write(file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def make_folder(path: PathLike) -> None:
    """Create a folder and its parents, unless they exist."""
    with wrap_write_errors(path):
        Path(path).mkdir(parents=True, exist_ok=True)


def check_writable(path: PathLike, size: int = 0) -> None:
    """Raise `WriteError` now, not after hours of training, if `size` bytes cannot be written."""
    with wrap_write_errors(path):
        if _is_stream(Path(path)):
            return
        target = _resolve_target(path)
        if target.is_dir():
            raise OSError("it is a folder")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder {Path(path).parent}")
        if sys.platform == "win32" and target.is_file():
            try:
                target.replace(target)  # Changes nothing, but fails if the file is open.
            except PermissionError:
                raise OSError("another program has it open") from None
        with temporary_beside(target):  # Shows that a file can be created there.
            free = shutil.disk_usage(target.parent).free
        if free < size:
            raise OSError(f"it needs {size:,} bytes, and the disk has {free:,}")


def _identify_file(path: PathLike) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, which all links to it share, or None."""
    if not Path(path).is_file():
        return None
    status = Path(path).stat()
    return status.st_dev, status.st_ino


def check_inputs_not_overwritten(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Raise `WriteError` if one of `outputs` is the same file as one of `inputs`, by any name."""
    outputs_by_id = {file_id: path for path in outputs if (file_id := _identify_file(path))}
    if not outputs_by_id:  # Then the inputs, which may be many, need not be looked at.
        return
    for path in inputs:
        file_id = _identify_file(path)
        if file_id in outputs_by_id:
            raise WriteError(
                f"cannot write {os.fspath(outputs_by_id[file_id])}: the run reads that file, "
                "which would be lost"
            )


def check_outputs_distinct(outputs: Iterable[tuple[str, PathLike]]) -> None:
    """Raise `WriteError` if two outputs, given as (option name, path), have the same path."""
    option_by_path: dict[str, str] = {}
    for option, path in outputs:
        real_path = os.path.realpath(path)
        if sys.platform in _CASE_INSENSITIVE_PLATFORMS:
            real_path = real_path.casefold()
        if real_path in option_by_path:
            raise WriteError(
                f"{option_by_path[real_path]} and {option} have the same path, {os.fspath(path)}, "
                "so one of the files would be lost"
            )
        option_by_path[real_path] = option

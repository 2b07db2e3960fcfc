"""A private copy of a model file's bytes, so that the file may change or vanish during a run."""

import mmap
import shutil
from functools import partial
from pathlib import Path

from ..errors import ModelError
from ..files import mapped_temporary
from .packages import Package, is_package, read_package

_KEEP_IN_MEMORY = 2 << 20


def read_source(source: Path | bytes) -> tuple[Package | None, memoryview]:
    """A large file is mapped from a temporary copy, whose pages need not stay in memory."""
    try:
        if is_package(source):
            return read_package(source)
        if isinstance(source, bytes):
            return None, memoryview(source)
        if source.stat().st_size > _KEEP_IN_MEMORY and (mapped := _mapped_copy(source)):
            return None, memoryview(mapped)
        if not (source.is_file() or source.is_fifo()):
            raise ModelError("it is not a file")
        return None, memoryview(source.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read it ({error.strerror})") from None


def _mapped_copy(path: Path) -> mmap.mmap | None:
    try:
        with path.open("rb") as original:
            return mapped_temporary(partial(shutil.copyfileobj, original))
    except OSError:  # No room for a copy: reading it into memory still works.
        return None

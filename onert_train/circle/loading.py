"""Loading of a private copy of a model's bytes, so that its file may change or vanish in a run.

An nnpackage is Samsung ONE's container: a folder or zip with a manifest and models.
"""

import mmap
import shutil
from functools import partial
from pathlib import Path

from ..errors import ModelError, WriteError
from ..files import map_temporary_file
from .c_arrays import is_c_source, read_c_array
from .packages import Package, is_package, read_package

_MAX_IN_MEMORY_BYTES = 2 << 20


def load_model_bytes(source: Path | bytes) -> tuple[Package | None, memoryview]:
    """Return the nnpackage, if `source` is one, and the bytes of the model.

    A large file is copied to a temporary file and memory-mapped, so it need not stay in memory.
    """
    try:
        if is_package(source):
            return read_package(source)
        if isinstance(source, bytes):
            return None, memoryview(source)
        if is_c_source(source):
            return None, memoryview(read_c_array(source)[1])
        if source.stat().st_size > _MAX_IN_MEMORY_BYTES and (mapping := _try_map_copy(source)):
            return None, memoryview(mapping)
        if not (source.is_file() or source.is_fifo()):
            raise ModelError("it is not a file")
        return None, memoryview(source.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read it ({error.strerror})") from None


def _try_map_copy(path: Path) -> mmap.mmap | None:
    """Return a memory-mapped temporary copy of a file, or None if there is no room for one."""
    try:
        with path.open("rb") as original:
            return map_temporary_file(partial(shutil.copyfileobj, original))
    except (OSError, WriteError):
        return None

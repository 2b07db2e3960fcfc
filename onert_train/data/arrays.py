"""Opens .npy and .npz files. Large arrays are mapped, and nothing is ever unpickled."""

import math
import mmap
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError
from .columns import ArrayColumn, Column

Opener = Callable[[], Column]


@contextmanager
def reading(origin: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {origin}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{origin} is damaged ({error})") from None


def _mapped(file: IO[bytes], origin: str) -> ArrayColumn:
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise DataError(f"{origin} is not a NumPy array file; write it with numpy.save") from None
    if dtype.hasobject:
        raise DataError(
            f"{origin} holds pickled Python objects, which are never loaded. Save an array of "
            "numbers or strings, with the same shape for every sample"
        )
    start, content = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or len(content) - start != needed:
        raise DataError(
            f"{origin} is cut short or damaged: {dtype} {list(shape)} needs {needed:,} bytes, "
            f"and it has {len(content) - start:,}"
        )
    return ArrayColumn(
        np.ndarray(shape, dtype, content, start, order="F" if fortran_order else "C"), origin
    )


def open_array(path: Path) -> Column:
    """An .npy file, or an .npz file with a single array."""
    with reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            return _mapped(file, str(path))
    members = list_archive(path)
    if len(members) != 1:
        raise DataError(f"{path} holds the arrays {', '.join(members)}; give it with --data")
    return next(iter(members.values()))()


def list_archive(path: Path) -> dict[str, Opener]:
    with reading(path), zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if is_array_name(Path(name))]
    return {Path(name).stem: partial(_open_member, path, name) for name in names}


def list_folder(path: Path) -> dict[str, Opener]:
    with reading(path):
        files = sorted(file for file in path.iterdir() if is_array_name(file))
    return {file.stem: partial(open_array, file) for file in files}


def is_array_name(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.name.startswith(".")


def _open_member(path: Path, name: str) -> Column:
    """Unpacks to a temporary file, which can be mapped and checks the archive's CRC on the way."""
    origin = f"{path} ({Path(name).stem})"
    with reading(origin), zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as file:
        with archive.open(name) as member:
            shutil.copyfileobj(member, file)
        file.seek(0)
        return _mapped(file, origin)

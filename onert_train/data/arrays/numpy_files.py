"""Opening .npy and .npz files. Large arrays stay on disk, and nothing is ever unpickled.

Each array is opened as a `Column`, which reads its rows (samples) on request.
"""

import math
import os
import shutil
import tempfile
import tokenize
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.lib import format as npy

from ...errors import DataError
from ...files import wrap_temporary_errors
from ..columns import ArrayColumn, Column, translate_read_errors
from ..splits import find_split
from .disk_array import DiskArray
from .file_column import FileColumn, load_if_small

ZIP_MAGIC = b"PK"

_Source = TypeVar("_Source")

ArrayOpener = Callable[[], Column]
"""A function that opens one array, so that only the arrays in use are read."""


def open_array(path: Path) -> Column:
    """Open an .npy file, or an .npz file that holds a single array."""
    with translate_read_errors(path), path.open("rb") as file:
        if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
            file.seek(0)
            column = _open_npy(file, str(path))
            column.paths = [path]
            return column
    arrays = list_archive_arrays(path)
    if len(arrays) != 1:
        raise DataError(f"{path} holds the arrays {', '.join(arrays)}; give it with --data")
    (opener,) = arrays.values()
    return opener()


def list_archive_arrays(path: Path) -> dict[str, ArrayOpener]:
    """Return the arrays in an .npz or .zip file, by their lower-case names."""
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if _is_npy_file(Path(name))]
    # In a zipped folder, every member's path begins with the folder's own name.
    root = os.path.commonpath([Path(member).parent for member in members] or [Path()])
    arrays: list[tuple[str, ArrayOpener]] = []
    for member in members:
        name = _derive_array_name(Path(member).relative_to(root))
        arrays.append((name, partial(_open_archive_member, path, member, name)))
    return _index_by_name(path, arrays)


def list_folder_arrays(folder: Path, files: Sequence[Path]) -> dict[str, Path]:
    """Return the .npy files in a folder and in its subfolders such as `train/`, by array name."""
    arrays = []
    for file in filter(_is_npy_file, files):
        relative = file.relative_to(folder)
        if len(relative.parts) == 1 or find_split(*relative.parts[:-1], whole_name=True):
            arrays.append((_derive_array_name(relative), file))
    return _index_by_name(folder, arrays)


def _is_npy_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.name.startswith(".")


def _derive_array_name(path: Path) -> str:
    """Return "train_x" for `train/x.npy`, and "x_train" for `train/x_train.npy`."""
    folders = [name for name in path.parent.parts if name.casefold() not in path.stem.casefold()]
    return "_".join([*folders, path.stem]).casefold()


def _index_by_name(path: Path, arrays: Sequence[tuple[str, _Source]]) -> dict[str, _Source]:
    """Return the arrays as a dictionary, refusing two with the same name."""
    arrays_by_name = dict(arrays)
    if len(arrays_by_name) < len(arrays):
        name, count = Counter(name for name, _ in arrays).most_common(1)[0]
        raise DataError(
            f"{path} has {count} arrays '{name}', which differ only in letter case or folder"
        )
    return arrays_by_name


def _open_archive_member(path: Path, member: str, name: str) -> Column:
    """Unpack an array to a temporary file, for random access. Unpacking also checks its CRC."""
    origin = f"{path} ({name})"
    with (
        translate_read_errors(origin),
        zipfile.ZipFile(path) as archive,
        wrap_temporary_errors(),
        tempfile.TemporaryFile() as file,
    ):
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, file)
            file.seek(0)
        column = _open_npy(file, origin)
    column.paths = [path]
    return column


def _open_npy(file: IO[bytes], origin: str) -> Column:
    """Check the header and size of an open .npy file, and return its array."""
    try:
        major_version, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise DataError(f"{origin} is not a NumPy array file; write it with numpy.save") from None
    if dtype.hasobject:
        raise DataError(
            f"{origin} holds pickled Python objects, which are never loaded. Save an array of "
            "numbers or strings, with the same shape for every sample"
        )
    start = file.tell()
    actual_bytes = os.fstat(file.fileno()).st_size - start
    expected_bytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or actual_bytes != expected_bytes:
        raise DataError(
            f"{origin} is cut short or damaged: {dtype} {list(shape)} needs {expected_bytes:,} "
            f"bytes, and it has {actual_bytes:,}"
        )
    column = FileColumn(file, start, shape, dtype, origin)
    if not (fortran_order and expected_bytes and len(shape) > 1):
        return load_if_small(column)
    # In Fortran order each sample is scattered over the whole file, so copy it to C order once.
    mapped = ArrayColumn(np.memmap(file, dtype, "r", start, shape, "F"), origin)
    reordered = DiskArray(shape, column.dtype, origin)
    for rows, chunk in mapped.chunks():
        reordered.write(int(rows[0]), chunk)
    return reordered.column

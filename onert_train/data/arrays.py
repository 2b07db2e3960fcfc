"""Opens .npy and .npz files. Large arrays stay on the disk, and nothing is ever unpickled."""

import math
import os
import shutil
import tempfile
import tokenize
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError
from .columns import ArrayColumn, Column, reading
from .spill import Store
from .stored import FileColumn, as_column

Opener = Callable[[], Column]


def _open_npy(file: IO[bytes], origin: str) -> Column:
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
    start, size = file.tell(), os.fstat(file.fileno()).st_size
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size - start != needed:
        raise DataError(
            f"{origin} is cut short or damaged: {dtype} {list(shape)} needs {needed:,} bytes, "
            f"and it has {size - start:,}"
        )
    stored = FileColumn(file, start, shape, dtype, origin)
    if not (fortran_order and needed and len(shape) > 1):
        return as_column(stored)
    store = Store(shape, stored.dtype, origin)
    for rows, chunk in ArrayColumn(np.memmap(file, dtype, "r", start, shape, "F"), origin).chunks():
        store.write(int(rows[0]), chunk)
    return store.column


def open_array(path: Path) -> Column:
    """An .npy file, or an .npz file with a single array."""
    with reading(path), path.open("rb") as file:
        if file.read(2) != b"PK":
            file.seek(0)
            column = _open_npy(file, str(path))
            column.paths = [path]
            return column
    members = list_archive(path)
    if len(members) != 1:
        raise DataError(f"{path} holds the arrays {', '.join(members)}; give it with --data")
    return next(iter(members.values()))()


def list_archive(path: Path) -> dict[str, Opener]:
    with reading(path), zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if _is_array_name(Path(name))]
    # A zipped folder puts its own name ahead of all.
    folder = os.path.commonpath([Path(member).parent for member in members] or [Path()])
    names = {member: _array_name(Path(member).relative_to(folder)) for member in members}
    return _by_name(path, [(n, partial(_open_member, path, m, n)) for m, n in names.items()])


def list_folder(path: Path, parts: Collection[str]) -> dict[str, Opener]:
    """Without arrays of its own, it gives those in the subfolders that have one of these names."""
    with reading(path):
        entries = sorted(path.iterdir())
        if not (files := list(filter(_is_array_name, entries))):
            folders = [entry for entry in entries if entry.name.casefold() in parts]
            files = [f for part in folders for f in sorted(part.glob("*")) if _is_array_name(f)]
    return _by_name(
        path, [(_array_name(f.relative_to(path)), partial(open_array, f)) for f in files]
    )


def _is_array_name(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not path.name.startswith(".")


def _array_name(path: Path) -> str:
    """`train/x.npy` is `train_x`, and `train/x_train.npy` is `x_train`."""
    folders = [name for name in path.parent.parts if name.casefold() not in path.stem.casefold()]
    return "_".join([*folders, path.stem]).casefold()


def _by_name(path: Path, arrays: Sequence[tuple[str, Opener]]) -> dict[str, Opener]:
    for name, count in Counter(name for name, _ in arrays).most_common(1):
        if count > 1:
            raise DataError(
                f"{path} has {count} arrays '{name}', which differ only in letter case or folder"
            )
    return dict(arrays)


def _open_member(path: Path, member: str, name: str) -> Column:
    """Unpacks to a temporary file, whose rows can be read in any order. That checks the CRC too."""
    origin = f"{path} ({name})"
    with reading(origin), zipfile.ZipFile(path) as archive, tempfile.TemporaryFile() as file:
        with archive.open(member) as packed:
            shutil.copyfileobj(packed, file)
        file.seek(0)
        column = _open_npy(file, origin)
    column.paths = [path]
    return column

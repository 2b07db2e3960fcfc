"""The files that `predict` writes, each in the format that its name says."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..errors import SettingsError
from ..files import replacing
from ..kernels.arrays import Array

_NOT_WRITTEN = (
    ".xlsx",
    ".xls",
    ".ods",
    ".parquet",
    ".h5",
    ".mat",
    ".pkl",
    ".pt",
    ".png",
    ".jpg",
    ".wav",
)


class Predicted(NamedTuple):
    name: str
    values: Array  # With the samples on axis 0.
    labels: Sequence[str]


def _archive(file: BinaryIO, outputs: Sequence[Predicted]) -> None:
    members: dict[str, Any] = {_member(output.name): output.values for output in outputs}
    np.savez(file, **members)


def _member(name: str) -> str:
    """A tensor's name must not become a path in the archive, or an argument of `savez`."""
    safe = re.sub(r"[^\w:.-]|\.\.", "_", name)
    return f"{safe}_" if safe in ("file", "allow_pickle") else safe


def _table(delimiter: str, file: BinaryIO, outputs: Sequence[Predicted]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(_as_text(title) for output in outputs for title in _titles(output))
    for sample in zip(*(output.values for output in outputs), strict=True):
        writer.writerow(str(value) for values in sample for value in np.ravel(values))
    text.detach()


def _titles(output: Predicted) -> Sequence[str]:
    count = output.values[0].size
    if len(output.labels) == count and not all(map(str.isdigit, output.labels)):
        return output.labels
    return [f"{output.name}_{i}" for i in range(count)] if count > 1 else [output.name]


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _json(file: BinaryIO, outputs: Sequence[Predicted]) -> None:
    """JSON has no number that is not finite, so those are null."""
    plain = {
        o.name: np.where(np.isfinite(o.values), o.values.astype(object), np.array(None)).tolist()
        for o in outputs
    }
    file.write(json.dumps(plain).encode() + b"\n")


_WRITERS: dict[str, Callable[[BinaryIO, Sequence[Predicted]], None]] = {
    ".npz": _archive,
    ".csv": partial(_table, ","),
    ".tsv": partial(_table, "\t"),
    ".txt": partial(_table, "\t"),
    ".json": _json,
}


def holds_several(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS


def require_writable_form(path: Path) -> None:
    if path.suffix.lower() in _NOT_WRITTEN:
        raise SettingsError(f"predict writes .npy, {', '.join(_WRITERS)}, but not {path}")


def write(path: Path, outputs: Sequence[Predicted]) -> None:
    with replacing(path) as file:
        if holds_several(path):
            _WRITERS[path.suffix.lower()](file, outputs)
        else:
            np.save(file, outputs[0].values)

"""Raw data files: no header, and a block of samples per tensor, in the model's order."""

import math
from collections.abc import Sequence
from pathlib import Path

from ..data.columns import Column, reading
from ..data.stored import FileColumn, as_column
from ..errors import DataError
from ..graph.ir import show
from ..state import ModelState


def read_raw(path: Path, state: ModelState, indices: Sequence[int]) -> list[Column]:
    graph = state.graph
    forms = [(state.survey.shapes[i][1:], graph.tensors[i].dtype) for i in indices]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    with reading(path), path.open("rb") as file:
        total = path.stat().st_size
        count, rest = divmod(total, max(1, sum(sizes)))
        if rest or not count:
            sample = " and ".join(f"{dtype} {show(shape)}" for shape, dtype in forms)
            raise DataError(
                f"{path} has {total} bytes, which is no whole number of samples: one sample "
                f"({sample}) takes {sum(sizes)} bytes, and {rest} are left over"
            )
        starts = [count * sum(sizes[:i]) for i in range(len(sizes))]
        stored = [
            FileColumn(file, start, (count, *shape), dtype, str(path))
            for start, (shape, dtype) in zip(starts, forms, strict=True)
        ]
    for column in (columns := list(map(as_column, stored))):
        column.paths = [path]
    return columns

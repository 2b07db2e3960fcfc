"""Raw data files: no header, and a block of samples per tensor, in the model's order."""

import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..data.arrays import reading
from ..data.columns import ArrayColumn, Column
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
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return [
        ArrayColumn(np.ndarray((count, *shape), dtype, content, count * sum(sizes[:i])), str(path))
        for i, (shape, dtype) in enumerate(forms)
    ]

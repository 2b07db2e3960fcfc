"""Reading of upstream's raw data files.

A raw file has no header. It holds all samples of the model's first tensor, then all of the second,
and so on, so the number of samples follows from the file's size.

"Upstream" is `onert_train`, the training tool of Samsung ONE.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from ..data.arrays.file_column import FileColumn, load_if_small
from ..data.columns import Column, translate_read_errors
from ..errors import DataError
from ..graph.ir import format_shape
from ..state import ModelState


def read_raw_file(path: Path, state: ModelState, tensor_indices: Sequence[int]) -> list[Column]:
    """Return one column of samples for each of the given inputs or outputs of the model."""
    shapes = [state.report.shapes[index][1:] for index in tensor_indices]  # Of one sample.
    dtypes = [state.graph.tensors[index].dtype for index in tensor_indices]
    specs = list(zip(shapes, dtypes, strict=True))
    sample_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)
    with translate_read_errors(path), path.open("rb") as file:
        file_bytes = path.stat().st_size
        num_samples, remainder = divmod(file_bytes, max(1, sample_bytes))
        if remainder or not num_samples:
            sample = " and ".join(f"{dtype} {format_shape(shape)}" for shape, dtype in specs)
            raise DataError(
                f"{path} has {file_bytes} bytes, which is no whole number of samples: one sample "
                f"({sample}) takes {sample_bytes} bytes, and {remainder} are left over"
            )
        blocks = []
        offset = 0
        for shape, dtype in specs:
            blocks.append(FileColumn(file, offset, (num_samples, *shape), dtype, str(path)))
            offset += num_samples * math.prod(shape) * dtype.itemsize
    columns = [load_if_small(block) for block in blocks]
    for column in columns:
        column.paths = [path]
    return columns

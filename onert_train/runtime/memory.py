"""The memory planner: predicts the memory that a run needs in addition to its arenas.

A worker runs micro-batches of `lanes` runs of the model file, on `team_size` threads, and its arena
holds their activations. A schedule is the list of forward and backward steps. A feed reads one
column of the dataset: an input or a target.
"""

from collections.abc import Collection, Iterable

from ..compiler.emitter import MAX_DECODED_WEIGHTS
from ..compiler.steps import Schedule
from ..data.feed import Feed
from ..graph.ir import Graph
from ..graph.ops.base import Op
from ..kernels.backend import Backend
from ..machine import MB, trim_heap
from ..state import ModelState

FLOAT_BYTES = 4
# Python with NumPy and the command line. It is not measured, so that plans are reproducible.
_INTERPRETER_BYTES = 60 * MB
_THREAD_BYTES = 2 * MB
_ROW_BYTES = 48  # A row's index in the source, in the epoch's order and in a split, and its weight.
STEP_BYTES = 8 << 10  # A step's Python objects, for all plans and micro-batch sizes of a run.
_CONVERSION_TEMPORARIES = 3  # Float copies of the tensor that is being quantized.


def estimate_process_bytes(threads: int, feeds: Collection[Feed], num_rows: int) -> int:
    """Return the memory of the interpreter, the threads and the data."""
    columns = {feed.column for feed in feeds}
    feed_bytes = sum(feed.resident_bytes for feed in feeds)
    column_bytes = sum(column.resident_bytes for column in columns)
    data_bytes = feed_bytes + column_bytes + num_rows * _ROW_BYTES
    return _INTERPRETER_BYTES + threads * _THREAD_BYTES + data_bytes


def estimate_prefetch_bytes(feeds: Iterable[Feed]) -> int:
    """Return the memory that one thread needs to decode a sample."""
    return max((feed.bytes_per_reader for feed in feeds), default=0)


def count_constant_bytes(schedule: Schedule) -> int:
    """Return the size of the constants and the packed weights that the schedule reads."""
    owners = {value.owner for step in schedule.steps for value in step.touched}
    array_bytes = sum(value.array.nbytes for value in owners if value.is_constant)
    return array_bytes + count_packed_weight_bytes(step.node.op for step in schedule.steps)


def count_packed_weight_bytes(ops: Iterable[Op]) -> int:
    """Return the size of the file's arrays that the operators read directly, each counted once."""
    sizes_by_address = {array.ctypes.data: array.nbytes for op in ops for array in op.stored}
    return sum(sizes_by_address.values())


def estimate_conversion_bytes(graph: Graph, trained: Collection[int]) -> int:
    """Return the memory for converting weights to the file's types and back to float32.

    The final evaluation does that, so that it measures the weights as they will be written.
    `trained` holds tensor indices.
    """
    compressed = {
        index: tensor
        for index, tensor in enumerate(graph.tensors)
        if tensor.data is not None and tensor.is_real and tensor.type_name != "float32"
    }
    num_frozen = sum(tensor.size for index, tensor in compressed.items() if index not in trained)
    if num_frozen > MAX_DECODED_WEIGHTS:  # The frozen weights then stay compressed.
        converted = [tensor for index, tensor in compressed.items() if index in trained]
    else:
        converted = list(compressed.values())
    copy_bytes = sum(t.size * (FLOAT_BYTES + 2 * t.dtype.itemsize) for t in converted)
    max_size = max((tensor.size for tensor in converted), default=0)
    return copy_bytes + _CONVERSION_TEMPORARIES * FLOAT_BYTES * max_size


def estimate_worker_bytes(schedule: Schedule, lanes: int, team_size: int, backend: Backend) -> int:
    """Return a worker's memory outside its arena: scratch space, samples and Python objects."""
    ops = [step.node.op for step in schedule.steps]
    if backend.has_compiled_kernels:
        kernel_scratch = team_size * max((op.thread_elements for op in ops), default=0)
        temporary_bytes = 0
    else:
        kernel_scratch = max(
            (op.numpy_elements + lanes * op.numpy_per_lane for op in ops), default=0
        )
        # NumPy's kernels make temporary copies, up to the size of the largest activation.
        activations = (value for step in schedule.steps for value in step.results if value.varies)
        temporary_bytes = max((value.nbytes(lanes) for value in activations), default=0)
    op_scratch = max((op.scratch_elements + lanes * op.scratch_per_lane for op in ops), default=0)
    scratch_bytes = FLOAT_BYTES * (kernel_scratch + op_scratch)
    sample_bytes = sum(value.nbytes(lanes) for value in schedule.inputs)
    return scratch_bytes + sample_bytes + temporary_bytes + len(schedule.steps) * STEP_BYTES


def release_unused_memory(state: ModelState) -> None:
    """Return freed memory and the model file's pages to the operating system.

    Call it between the stages of a run: the estimates assume that their peaks do not add up.
    """
    trim_heap()
    state.release_mapped_pages()

"""All accounting of memory: what a plan takes, and giving back what a stage has left."""

from collections.abc import Collection, Iterable

from ..compiler.emitting import MOST_DECODED
from ..compiler.steps import Schedule
from ..data.source import Feed
from ..graph.ir import Graph
from ..graph.ops.base import Op
from ..kernels.backend import Backend
from ..machine import MB, return_free_memory
from ..state import ModelState

_INTERPRETER_BYTES = 55 * MB  # With NumPy and the command line; fixed, so that plans repeat.
_THREAD_BYTES = 2 * MB
_ROW_BYTES = 48  # Its number in the source, in the epoch's order and in a split, and its weight.
_STEP_BYTES = 8 << 10  # A step's Python objects, for the plans and widths of a run.


def process_bytes(threads: int, feeds: Collection[Feed], rows: int) -> int:
    columns = {feed.column for feed in feeds}
    data = sum(feed.resident_bytes for feed in feeds) + sum(c.resident_bytes for c in columns)
    return _INTERPRETER_BYTES + threads * _THREAD_BYTES + data + rows * _ROW_BYTES


def reader_bytes(feeds: Iterable[Feed]) -> int:
    return max((feed.bytes_per_reader for feed in feeds), default=0)


def constant_bytes(schedule: Schedule) -> int:
    owners = {value.owner for step in schedule.steps for value in step.touched}
    arrays = (value.array for value in owners if value.is_constant)
    return sum(array.nbytes for array in arrays) + stored_bytes(s.node.op for s in schedule.steps)


def stored_bytes(ops: Iterable[Op]) -> int:
    return sum({array.ctypes.data: array.nbytes for op in ops for array in op.stored}.values())


def conversion_bytes(graph: Graph, trained: Collection[int]) -> int:
    """The final figures need the file's constants encoded and decoded again, with temporaries."""
    encoded = {
        index: tensor
        for index, tensor in enumerate(graph.tensors)
        if tensor.data is not None and tensor.is_real and tensor.type_name != "float32"
    }
    stay_packed = sum(t.size for i, t in encoded.items() if i not in trained) > MOST_DECODED
    stored = [tensor for index, tensor in encoded.items() if index in trained or not stay_packed]
    copies = sum(tensor.size * (4 + 2 * tensor.dtype.itemsize) for tensor in stored)
    return copies + 12 * max((tensor.size for tensor in stored), default=0)


def worker_bytes(schedule: Schedule, lanes: int, team: int, backend: Backend) -> int:
    """Beside its arena: the operators' temporaries, the samples as read, NumPy's image copies."""
    ops = [step.node.op for step in schedule.steps]
    if backend.name == "numpy":
        of_loops = max((op.numpy_elements + lanes * op.numpy_per_lane for op in ops), default=0)
    else:
        of_loops = team * max((op.thread_elements for op in ops), default=0)
    of_ops = max((op.scratch_elements + lanes * op.scratch_per_lane for op in ops), default=0)
    own = 4 * (of_loops + of_ops)
    samples = sum(value.nbytes(lanes) for value in schedule.inputs)
    results = (value for step in schedule.steps for value in step.results if value.varies)
    largest = max((value.nbytes(lanes) for value in results), default=0)
    copies = largest if backend.name == "numpy" else 0
    return own + samples + copies + len(schedule.steps) * _STEP_BYTES


def tidy(state: ModelState) -> None:
    """Between the stages of a run, so that their peaks do not add up."""
    return_free_memory()
    state.release_file()

"""The operator that stands for a part of a graph that another runtime computes."""

from collections.abc import Callable, Sequence

from ...kernels.arrays import Array
from .base import Call, Op, TensorSpec, op
from .site import Site

EXTERNAL = "EXTERNAL"  # No file contains it.


@op(EXTERNAL, "External", gradient=False)
class External(Op):
    """Calls the function in its option `run` on each sample. `shapes` are those of the results."""

    def __init__(self, site: Site) -> None:
        self._run: Callable[[Sequence[Array]], list[Array]] = site.options["run"]
        for slot in range(len(site.inputs)):
            site.value(slot)
        self.outputs = list(map(TensorSpec, site.options["shapes"], site.output_types))

    def forward(self, call: Call) -> None:
        for lane in range(len(call.y)):
            results = self._run([array[lane % len(array)] for array in call.inputs])
            for output, result in zip(call.outputs, results, strict=True):
                output[lane] = result.reshape(output.shape[1:])

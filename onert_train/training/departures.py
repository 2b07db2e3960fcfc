"""Where a file departs from its twin, layer by layer."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..data.columns import Notify, silent
from ..data.given import Data
from ..edits.twins import Layer, twin_layers
from ..errors import ModelError
from ..graph.ir import Operation, Tensor
from ..graph.ranges import quantized_bounds
from ..graph.storage import real_values
from ..kernels.arrays import Array
from ..runtime.executable import Executable
from ..settings import Settings
from ..state import ModelState
from ..tasks.expecting import read_for
from ..tasks.infer import smoke_samples
from ..tasks.inputs import infer_inputs
from ..tasks.task import source_of
from ..tasks.teaching.teacher import Teacher, are_twins, informed, shared_feeds
from .cluster import Cluster
from .evaluation import allowance_for

_SAMPLES, _AT_ONCE = 32, 2


class Departure(NamedTuple):
    """Errors are root mean squares, as a share of the twin's."""

    operation: Operation
    weights: float  # In the median filter.
    results: float
    clipped: float | None  # The share of the twin's results that its range cannot hold.
    codes: int | None  # That the twin's results span.


def departures(
    state: ModelState, teacher: Teacher, data: Data, settings: Settings, notify: Notify
) -> list[Departure]:
    if not are_twins(state, teacher):
        raise ModelError(
            f"{teacher.state.name} has other inputs or layers than {state.name}, so the two cannot "
            "be compared layer by layer; `eval --teacher` compares their outputs"
        )
    read_for(state, data, settings)
    state, drawn = (
        informed(state, teacher, data),
        _SAMPLES * bool(smoke_samples(state, data, settings)),
    )
    if drawn:
        notify("The samples are random. With --data, the figures are those of real use.")
    pairs = [p for p in twin_layers(state, teacher.state) if p[0].operation.within is None]
    places = [own.output for own, _ in pairs]
    _, ports, _, feeds = infer_inputs(state, places, data, notify, drawn, settings.seed)
    source = source_of(feeds, data).drawn(_SAMPLES, settings.seed)
    twin_source = replace(source, feeds=shared_feeds(state, teacher, feeds))
    twin_places = [twin.output for _, twin in pairs]
    twin_ports = infer_inputs(teacher.state, twin_places, data, silent, drawn)[1]
    allowance = allowance_for(replace(settings, batch_size=_AT_ONCE), Cluster())
    ours = Executable(state.graph, ports, source, allowance)
    theirs = Executable(teacher.state.graph, twin_ports, twin_source, allowance)

    tensors, sums = state.graph.tensors, list[list[list[float]]]()
    for pick in ours.picks(source, source.rows):
        results = zip(places, ours.run(source, pick), theirs.run(twin_source, pick), strict=True)
        sums.append([_compared(tensors[index], y, wanted) for index, y, wanted in results])
    found = []
    for (own, twin), rows in zip(pairs, np.swapaxes(sums, 0, 1), strict=True):
        errors, squares, clipped, count = rows[:, :4].sum(0).tolist()
        grid, span = tensors[own.output].quantization, rows[:, 5].max() - rows[:, 4].min()
        weights = tensors[own.weights], teacher.state.graph.tensors[twin.weights]
        found.append(
            Departure(
                own.operation,
                _of_weights(own, *map(real_values, weights)),
                (errors / squares) ** 0.5 if squares else 0,
                clipped / count if grid else None,
                1 + round(span / grid.scale[0]) if grid else None,
            )
        )
    return found


def _compared(tensor: Tensor, results: Array, wanted: Array) -> list[float]:
    low, high, step = quantized_bounds(tensor) if tensor.quantization else (-np.inf, np.inf, 0)
    held, errors = wanted.clip(low, high), (results - wanted).astype(np.float64)
    clipped = int(np.count_nonzero(np.abs(wanted - held) > step))
    squares = np.square(wanted, dtype=np.float64).sum()
    return [np.square(errors).sum(), squares, clipped, wanted.size, held.min(), held.max()]


def _of_weights(layer: Layer, values: Array, wanted: Array) -> float:
    errors, sizes = (np.sqrt(layer.per_filter(np.square(own))) for own in (values - wanted, wanted))
    return float(np.median(errors[sizes > 0] / sizes[sizes > 0])) if sizes.any() else 0

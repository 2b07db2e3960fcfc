"""How an input's data is scaled where the user has not said, and whether it then fits the model."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..circle.memo import InputScaling
from ..data.columns import Column, Notify
from ..data.images import ImageColumn
from ..data.inputs import ArrayFeed, Scaling, decoding, scaling_for
from ..data.ports import Port, squeezed
from ..data.source import Pick
from ..edits.detectors import find_detector
from ..errors import DataError, ModelError
from ..graph.ops import rule_of
from ..graph.ops.arithmetic import Broadcasting
from ..graph.ranges import quantized_bounds
from ..kernels.arrays import Array
from ..state import ModelState

FLAGS = "--input-range, or --input-mean and --input-std"
_MOST_VALUES, _FEWEST_ROWS, _MOST_ROWS = 1 << 18, 4, 256  # Of a look at the data.
_ANOTHER_SPREAD, _ANOTHER_CENTRE = 10, 1.5


class Expected(NamedTuple):
    """What a model says of one input."""

    remembered: InputScaling | None = None  # From a run of ours.
    stated: Scaling | None = None  # For pixels, by its TFLite metadata or its kind.
    authority: str | None = None  # In place of the metadata.


def expected_by(state: ModelState, port: Port) -> Expected:
    if remembered := state.scaling(port.index):
        return Expected(remembered)
    with suppress(ModelError, DataError):  # Metadata that cannot be used says nothing.
        if stated := state.description.normalizations.get(port.index):
            return Expected(None, scaling_for(port, *stated))
    return (
        Expected(None, scaling_for(port, 0, 255), "YOLO")
        if _is_bare_yolo(state, port)
        else Expected()
    )


def _is_bare_yolo(state: ModelState, port: Port) -> bool:
    """Those take 0 to 1 and do not say so, unless someone has put the scaling into the graph."""
    detector, readers = find_detector(state), state.graph.consumers[port.index]
    is_bare = not port.tensor.quantization and not any(
        rule_of(op).is_a(Broadcasting) for op, _ in readers
    )
    return is_bare and detector is not None and not detector.anchoring


def warn_of_damage(state: ModelState, notify: Notify) -> None:
    with suppress(ModelError):
        if damage := state.description.damage:
            notify(f"Warning: {damage}. The scaling and labels that it states are not used.")


def look_at(feed: ArrayFeed) -> Array:
    """Some samples from all over the column, as the model gets them."""
    wanted = np.clip(_MOST_VALUES // max(1, math.prod(feed.shape)), _FEWEST_ROWS, _MOST_ROWS)
    count = min(len(feed.column), 16 if feed.is_augmented else _MOST_ROWS, int(wanted))
    return feed.read(Pick(np.linspace(0, len(feed.column) - 1, count).astype(np.intp)))


def _in_words(scaling: Scaling) -> str:
    mean, std = ([f"{v:g}" for v in np.ravel(values)[:5]] for values in scaling)
    mean[4:], std[4:] = ["..."] * len(mean[4:]), ["..."] * len(std[4:])
    return f"mean {','.join(mean)}, std {','.join(std)}"


def _pixel_range(scaling: Scaling) -> tuple[float, float]:
    ends = [(pixel - scaling.mean) / scaling.std for pixel in (0, 255)]
    return float(np.min(ends)), float(np.max(ends))


def for_pictures(port: Port, expected: Expected, notify: Notify) -> Scaling | None:
    tensor, stated = port.tensor, expected.stated
    if remembered := expected.remembered:
        scaling = scaling_for(port, remembered.mean, remembered.std)
        notify(f"Pixels are scaled as the model was trained: {_in_words(scaling)}.")
        return scaling
    if tensor.quantization and tensor.dtype.itemsize == 1:
        spanning = decoding(port, np.iinfo(tensor.dtype).min)
        if not (stated and _is_quantized_after(stated, spanning, port)):
            notify(f"Pixels 0..255 span the {tensor.dtype} range of the input '{port.name}'.")
            return spanning
    if stated:
        why = f"{expected.authority} expects" if expected.authority else "the model's metadata says"
        notify(f"Pixels are normalised as {why}: {_in_words(stated)}.")
    elif tensor.is_real:
        notify(f"Pixels go in as 0..255. If the model expects another range, give {FLAGS}.")
    return stated


def _is_quantized_after(stated: Scaling, spanning: Scaling, port: Port) -> bool:
    """Metadata may also speak of a float twin, or give what the codes give anyway."""
    (low, high), (least, most, step) = _pixel_range(stated), quantized_bounds(port.tensor)
    shared = min(high, most) - max(low, least)
    ends = [(p - stated.mean) / stated.std - (p - spanning.mean) / spanning.std for p in (0, 255)]
    fits = shared > 0.8 * (high - low) and shared > 0.4 * (most - least)
    return fits and np.abs(ends).max() > 2 * step


def for_arrays(
    column: Column, port: Port, remembered: InputScaling | None, notify: Notify
) -> Scaling | None:
    """What the model remembers, unless the array has been through that already."""
    if not remembered or column.dtype.kind in "US":
        return None
    scaling = scaling_for(port, remembered.mean, remembered.std)
    is_coded = port.tensor.quantization and column.dtype == port.tensor.dtype
    plain = decoding(port) if is_coded else None

    def surprise(candidate: Scaling | None) -> float:
        """The values' negative log-likelihood, if the training data was normally distributed."""
        values = look_at(ArrayFeed(column, port.sample_shape, np.float32, candidate))
        distance = (values.astype(np.float64) - remembered.centre) / (remembered.spread or 1)
        stretch = np.log(np.abs(candidate.std)).mean() if candidate else 0
        return float(np.mean(distance**2) / 2 + stretch)

    may_be_scaled = (column.dtype.kind == "f" or is_coded) and column.shape and len(column)
    has_samples = squeezed(column.shape[1:]) == squeezed(port.sample_shape)
    # Blank samples, such as a camera's first frame, say nothing of their range.
    can_tell = (
        may_be_scaled and has_samples and np.ptp(look_at(ArrayFeed(column, port.sample_shape)))
    )
    if can_tell and surprise(plain) < surprise(scaling):
        notify(f"{column.origin} looks scaled already, and goes in as it is.")
        return None
    if scaling.mean.any() or (scaling.std != 1).any():
        notify(f"{column.origin} is scaled as the model was trained: {_in_words(scaling)}.")
    return scaling


def to_remember(feed: ArrayFeed, values: Array) -> InputScaling:
    mean, std = (tuple(np.ravel(part).tolist()) for part in feed.scaling or (0.0, 1.0))
    centre, spread = (float(f"{v:.4g}") for v in (values.mean(), values.std()))
    return InputScaling(mean, std, centre, spread, isinstance(feed.column, ImageColumn))


def replacement(port: Port, old: InputScaling | None, new: InputScaling) -> str | None:
    if not old or (old.mean, old.std) == (new.mean, new.std):
        return None
    before, now = (_in_words(scaling_for(port, each.mean, each.std)) for each in (old, new))
    return f"The model remembers {before}. This run uses {now}, and so will a file that it writes."


def misfit(feed: ArrayFeed, values: Array, port: Port, expected: Expected) -> str | None:
    """A warning, if these values of the feed's are plainly not what the input is made for."""
    low, high, origin = float(values.min()), float(values.max()), feed.column.origin
    found = f"Warning: {origin} goes in as {low:.3g} to {high:.3g}"
    if port.tensor.quantization:
        least, most, step = quantized_bounds(port.tensor)
        if (share := np.mean((values < least - step) | (values > most + step))) > 0.05:
            return (
                f"Warning: {share:.0%} of {origin} lies outside the range of the quantized input, "
                f"{least:.4g} to {most:.4g}, and is clipped. Only {port.tensor.dtype} data counts "
                f"as already quantized; scale other data with {FLAGS}."
            )
        if 0 < high - low < 4 * step:
            return f"{found}, but the quantized input has steps of {step:.3g}. Check {FLAGS}."
    elif expected.stated and feed.scaling is not expected.stated:
        least, most = _pixel_range(expected.stated)
        slack = (most - least) / 10
        is_unit = 0 <= low < high <= 1 and most - least > 1.5
        if is_unit or low < least - slack or high > most + slack:
            mean, std = (",".join(f"{v:g}" for v in np.ravel(part)) for part in expected.stated)
            authority = expected.authority or "the model's metadata"
            return (
                f"{found}, but {authority} expects {least:.3g} to {most:.3g}. For pixels "
                f"from 0 to 255, give --input-mean {mean} --input-std {std}."
            )
    if (known := expected.remembered) and known.spread and values.size > 32:
        size = math.sqrt(np.mean((values.astype(np.float64) - known.centre) ** 2))
        spread, shift = values.std(), abs(values.mean() - known.centre)
        is_off = known.spread > _ANOTHER_SPREAD * spread or (
            shift > _ANOTHER_CENTRE * min(spread, known.spread)
        )
        is_typical = len(values) >= _FEWEST_ROWS and spread > 0
        if size > _ANOTHER_SPREAD * known.spread or (is_typical and is_off):
            return (
                f"{found}, but the model was trained on values around {known.centre:.3g} with a "
                f"deviation of {known.spread:.3g}. Check {FLAGS}."
            )
    return None

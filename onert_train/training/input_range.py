"""Warns if an image model seems to expect another input range than the one that it is fed.

This applies only to files that do not state their range. There are two tests: whether a common
range gives clearly better results, and whether the first layer's outputs have a plausible size.

A `Port` describes the model's input tensor. A feed reads that input's samples and scales them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..analysis.parameters import classify_constants
from ..data.arrays.feed import ArrayFeed
from ..data.image.column import find_image_layout
from ..data.ports import Port
from ..data.sampler import Field, Sampler
from ..data.scaling import make_scaling
from ..graph.ops.base import ParameterRole
from ..graph.storage import real_values
from ..messages import Notifier
from ..runtime.executable import Executable
from ..settings import INPUT_RANGES
from ..state import ModelState
from ..tasks.bound_task import BoundTask
from ..tasks.inputs.normalization import SCALING_FLAGS, sample_values
from ..tasks.metrics.results import Evaluation
from .distributed import Cluster
from .measurement import sum_scores

_TRIAL_SAMPLES = 40
_FIRST_LAYER_SAMPLES = 4
_MIN_IMAGE_SIDE = 8
_GOOD_ACCURACY = 0.8  # A model that reaches this is not checked.
_SIMILAR_ACCURACY = 0.05  # Ranges within this of the best one are all suggested.
_MIN_Z_SCORE = 2.5  # Chance does not explain a gain in accuracy of this many standard errors.
# The plausible size of a first layer's outputs, with a wide margin on both sides.
_MIN_ACTIVATION_STD = 0.01
_MAX_ACTIVATION_STD = 12
_MAX_NORMALIZED_VALUE = 3  # Larger inputs are taken for pixel values in 0..255.


class _Trial(NamedTuple):
    """The model's results with one input range, and the flags that select that range."""

    evaluation: Evaluation
    flags: str


def check_input_range(
    state: ModelState,
    task: BoundTask,
    sampler: Sampler,
    evaluation: Evaluation,
    executable: Executable,
    cluster: Cluster,
    notifier: Notifier,
) -> None:
    """Warn if the input range looks wrong. `evaluation` has the results with the current range.

    The trials borrow the executable's threads and memory.
    """
    port = task.input_of_unknown_range
    if not port or not _is_image(port) or (evaluation.accuracy or 0) >= _GOOD_ACCURACY:
        return
    feed = sampler.feeds[Field("input", port.index)]
    if not isinstance(feed, ArrayFeed) or not (white_level := _find_white_level(feed)):
        return
    samples = sampler.random_subset(_TRIAL_SAMPLES, 0)
    scoring = task.make_scoring()
    get_executable = cache(partial(executable.make_forward_executable, state.graph))

    def evaluate(trial_samples: Sampler) -> Evaluation | None:
        sums = sum_scores(get_executable(), scoring, trial_samples, cluster)
        if not np.isfinite(sums).all():
            return None
        return scoring.make_evaluation(sums, len(trial_samples))

    warning = None
    if not state.new_head:  # An untrained head does badly with every range.
        current = evaluate(samples)
        trials = [
            _Trial(result, flags)
            for rescaled, flags in _iterate_other_ranges(samples, port, feed, white_level)
            if (result := evaluate(rescaled))
        ]
        if current and trials:
            warning = _describe_better_range(current, trials, len(samples))
    if not warning:
        first_samples = samples.subset(slice(_FIRST_LAYER_SAMPLES))
        warning = _check_first_layer(state, first_samples, feed, get_executable)
    if warning:
        notifier.warn(warning)


def _is_image(port: Port) -> bool:
    layout = find_image_layout(port.sample_shape)
    if not layout:
        return False
    image_shape = layout[0]
    return min(image_shape[:2]) >= _MIN_IMAGE_SIDE


def _find_white_level(feed: ArrayFeed) -> int | None:
    """Return the value of white in the unscaled data: 1 or 255, or None if it is not pixels."""
    if feed.is_augmented:  # Only image files are augmented.
        return 255
    # A new feed on the same column of data gives the values without scaling.
    values = sample_values(ArrayFeed(feed.column, feed.shape))
    for white_level in (1, 255):
        if 0 <= values.min() < values.max() <= white_level:
            return white_level
    return None


def _iterate_other_ranges(
    samples: Sampler, port: Port, feed: ArrayFeed, white_level: int
) -> Iterator[tuple[Sampler, str]]:
    """Yield the samples scaled to each common range but the current one, with its flags."""
    for name, (pixel_mean, pixel_std) in INPUT_RANGES.items():
        mean = [value * white_level / 255 for value in pixel_mean]
        std = [value * white_level / 255 for value in pixel_std]
        if len(mean) not in (1, port.sample_shape[0], port.sample_shape[-1]):
            continue  # The range is for another number of channels.
        rescaled = copy(feed)
        rescaled.scaling = make_scaling(port, mean, std)
        if np.array_equal(rescaled.scaling, feed.scaling or (0, 1)):
            continue
        if white_level == 255:
            flags = f"--input-range {name}"
        else:
            flags = f"--input-mean {_format_values(mean)} --input-std {_format_values(std)}"
        yield replace(samples, feeds={**samples.feeds, Field("input", port.index): rescaled}), flags


def _format_values(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def _describe_better_range(
    current: Evaluation, trials: Sequence[_Trial], num_samples: int
) -> str | None:
    """Return a warning if the best trial beats the current range by more than chance."""
    best, best_flags = min(trials, key=lambda trial: trial.evaluation.loss)
    if current.accuracy is None or best.accuracy is None:
        is_clear_gain = best.loss < current.loss / 2
        gain = f"a loss of {best.loss:.3g}, not {current.loss:.3g}"
    else:
        pooled = (current.accuracy + best.accuracy) / 2
        standard_error = math.sqrt(2 * pooled * (1 - pooled) / num_samples)
        is_significant = best.accuracy - current.accuracy > _MIN_Z_SCORE * standard_error
        is_clear_gain = is_significant and best.loss < current.loss
        gain = f"an accuracy of {best.accuracy:.0%}, not {current.accuracy:.0%}"
    if not is_clear_gain:
        return None
    # Larger inputs also make the model more confident, so the loss cannot rank the good ranges.
    min_accuracy = (best.accuracy or 0) - _SIMILAR_ACCURACY
    similar = [
        flags for result, flags in trials if result.accuracy and result.accuracy >= min_accuracy
    ]
    suggestion = " or ".join(similar) or best_flags
    return f"the model seems to expect other inputs. With {suggestion} it has {gain}."


def _check_first_layer(
    state: ModelState,
    samples: Sampler,
    feed: ArrayFeed,
    get_executable: Callable[[int], Executable],
) -> str | None:
    """Return a warning if the inputs are far too small or large for the first layer's filters.

    This test needs no trained head. `get_executable` compiles the model up to a tensor.
    """
    graph = state.graph
    parameters = classify_constants(graph).parameters
    first_filter = next((p for p in parameters if p.role is ParameterRole.FILTER), None)
    if not first_filter:
        return None
    layer_input = first_filter.uses[0].operation.inputs[0]
    batch = samples.make_batch(samples.rows)
    if layer_input in graph.inputs:
        values = feed.read(batch)
    else:  # The model preprocesses its input.
        values = get_executable(layer_input).run(samples, batch)[0]
    filters = real_values(graph.tensors[first_filter.tensor])
    filter_norm = np.median(np.linalg.norm(filters.reshape(len(filters), -1), axis=1))
    activation_std = filter_norm * values.std()

    is_unnormalized = np.abs(feed.read(batch)).max() > _MAX_NORMALIZED_VALUE
    if is_unnormalized and activation_std > _MAX_ACTIVATION_STD:
        size = "large"
        expected = "-1..1, 0..1 or imagenet"
    elif not is_unnormalized and 0 < activation_std < _MIN_ACTIVATION_STD:
        size = "small"
        expected = "0..255"
    else:
        return None
    return (
        f"the values of {feed.column.origin} are far too {size} for the model's first "
        f"layer. It seems to expect the range {expected}; give {SCALING_FLAGS}."
    )

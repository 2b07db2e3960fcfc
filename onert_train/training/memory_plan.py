"""Works out how much memory a run needs beside the executable's arenas.

The executable is the compiled model. An arena holds one worker's activations and gradients.
"""

from dataclasses import replace
from typing import Literal

from ..runtime.limits import ResourceLimits
from ..runtime.memory import estimate_conversion_bytes
from ..transforms.lora.merging import estimate_merge_bytes
from .config import RunConfig
from .setup import TrainingSetup
from .weights import Weights

_AUTO_RECIPE_BYTES = 2 << 20  # The learning rate finder's samples, and the compiled head stage.
_QUANTIZER_BYTES = 48 << 20  # The quantizer's libraries stay loaded.

SampleReuse = Literal["once", "repeated", "streamed"]
"""How often each sample is read. Streamed samples differ from step to step, and are not kept."""


def plan_memory(
    setup: TrainingSetup, config: RunConfig, weights: Weights, is_lossy: bool, reuse: SampleReuse
) -> ResourceLimits:
    """Return the executable's limits, with memory reserved for the weights and the optimizer.

    `is_lossy` says that saving can change the model's results, as it does by quantizing.
    """
    trainable = setup.trainable
    optimizer_arrays = config.recipe.state_array_count
    if config.may_scale_steps:  # `--step-scale` keeps a factor for each weight.
        optimizer_arrays += 1
    reserved = weights.nbytes + optimizer_arrays * weights.flat.nbytes
    # Stored weights of other types are converted to float32 through temporary arrays.
    reserved += estimate_conversion_bytes(trainable.graph, weights.materialized)
    if is_lossy:  # The model is then exported for evaluation while the arenas exist.
        reserved += weights.merged_bytes
    if setup.float_source:  # `--quantize` keeps the float model.
        reserved += _QUANTIZER_BYTES + 2 * len(setup.float_source.file.data)
    chooses_learning_rate = config.is_open("learning_rate") and not setup.task.is_synthetic
    if chooses_learning_rate:
        reserved += _AUTO_RECIPE_BYTES
    repeats_augmentation = config.views > 0 and setup.training.window_feed is None
    samples_vary = setup.training.fetch or (config.has_augmentation and not repeats_augmentation)
    low_resolution = setup.low_resolution.training if setup.low_resolution else None
    return replace(
        config.hardware.make_limits(config.batch_size),
        is_mixed_precision=config.precision == "mixed",
        reserved_bytes=reserved,
        export_bytes=weights.merged_bytes
        + estimate_merge_bytes(trainable.graph, trainable.deferred_merges),
        revisits_rows=reuse == "repeated",  # Then decoded samples are worth keeping.
        may_cache_features=reuse == "repeated" and not samples_vary,
        num_views=min(config.views, config.epochs),
        other_samplers=[sampler for sampler in (setup.validation, low_resolution) if sampler],
    )

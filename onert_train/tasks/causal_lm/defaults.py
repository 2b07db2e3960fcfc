"""Default settings for a language model: LoRA rank, batch size, epochs and learning rate.

Hu et al. 2021, "LoRA: Low-Rank Adaptation of Large Language Models".
"""

import math
from typing import Any

import numpy as np

from ...analysis.model_info import ModelInfo
from ...data.text.sequences import SequenceColumn
from ...graph.storage import can_slice_rows, real_values, slice_rows
from ...settings import Settings
from ...transforms.lora.targets import adapter_shape

_LORA_RANK = 8
_TOKENS_PER_STEP = 1024
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 8
_MIN_STEPS = 40  # A small dataset gets as many epochs as it takes to reach this.
_STEPS_FOR_ONE_EPOCH = 400  # With fewer steps per epoch, the data is seen twice.
_WARMUP_STEPS = 5
_LR_SCALE = 0.015  # The constant factor in `_estimate_lora_learning_rate`.
_MAX_LR = 5e-3
_FULL_FINE_TUNING_LR_FACTOR = 0.05
_SAMPLED_ROWS = 16  # The rows of each weight matrix from which their norm is estimated.


def choose_language_settings(
    model: ModelInfo, sequences: SequenceColumn | None, settings: Settings
) -> dict[str, Any]:
    """Return values for the settings that the user left open. A smoke run has no `sequences`."""
    chosen: dict[str, Any] = {}
    if settings.lora_rank is None and not settings.train_bias_only:
        chosen["lora_rank"] = _LORA_RANK
    if sequences is None:
        return chosen
    batch_size = settings.batch_size
    if batch_size is None:
        sequences_per_step = _TOKENS_PER_STEP // sequences.mean_length
        batch_size = int(np.clip(sequences_per_step, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
        chosen["batch_size"] = batch_size
    if settings.epochs is None:
        steps_per_epoch = math.ceil(len(sequences) / batch_size)
        min_epochs = 1 if steps_per_epoch >= _STEPS_FOR_ONE_EPOCH else 2
        chosen["epochs"] = max(min_epochs, math.ceil(_MIN_STEPS / steps_per_epoch))
    if settings.learning_rate is None and settings.epochs != 0:
        learning_rate = _estimate_lora_learning_rate(model)
        if rank := chosen.get("lora_rank", settings.lora_rank):
            learning_rate *= math.sqrt(_LORA_RANK / max(rank, _LORA_RANK))
        else:
            learning_rate *= _FULL_FINE_TUNING_LR_FACTOR
        recipe = {
            "learning_rate": float(f"{learning_rate:.0e}"),  # One significant digit.
            "schedule": "cosine",
            "warmup": _WARMUP_STEPS,
            "clip_norm": 1.0,
        }
        chosen |= {name: value for name, value in recipe.items() if getattr(settings, name) is None}
    return chosen


def _estimate_lora_learning_rate(model: ModelInfo) -> float:
    """Return a learning rate at which adapters change their layers by a fixed relative amount.

    Under Adam, an adapter's effect grows with the square of the learning rate and with the layer's
    width. That effect is set against the norm of the rows of the layer's weights. The result is
    the median over all layers.
    """
    learning_rates = []
    for parameter in model.parameters:
        tensor = model.state.graph.tensors[parameter.tensor]
        if adapter_shape(tensor.shape, parameter.role) and can_slice_rows(tensor):
            rows = real_values(slice_rows(tensor, slice(_SAMPLED_ROWS)))
            row_norm = np.linalg.norm(rows) / math.sqrt(len(rows))
            learning_rates.append(_LR_SCALE * math.sqrt(row_norm / rows[0].size))
    median = float(np.median(learning_rates)) if learning_rates else 0.0
    return min(_MAX_LR, median) if median else _MAX_LR

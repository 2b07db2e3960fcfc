"""The interrupted runs whose checkpoints are in `release_0_1/`. Paths are relative to it."""

from typing import NamedTuple


class StoredRun(NamedTuple):
    model: str
    data: str
    stop_after_step: int  # Counted over the head stage and the main stage.
    settings: dict


AUTO = {"epochs": 3, "batch_size": 4}  # Without a learning rate, the run chooses its recipe.
FIXED = {**AUTO, "learning_rate": 0.01}
RUNS = {
    # This weight decay makes the run diverge, so it has rolled back twice when it stops.
    "rollback": StoredRun("trained.tflite", "blobs.npz", 26, {**AUTO, "weight_decay": 60}),
    "early_stop": StoredRun(
        "mlp.tflite",
        "noise.npz",
        20,
        {**FIXED, "epochs": 30, "validation_split": 0.25, "early_stop": 3, "keep_best": True},
    ),
    "head_stage": StoredRun(
        "trained.tflite", "blobs.npz", 2, {**FIXED, "num_classes": 3, "head_first": 3}
    ),
    "quantized_ranges": StoredRun("int8.tflite", "blobs.npz", 26, {**FIXED, "learning_rate": 0.03}),
    "lora": StoredRun("mlp.tflite", "blobs.npz", 16, {**FIXED, "lora_rank": 2}),
    "teacher": StoredRun("mlp.tflite", "blobs.npz", 16, {**FIXED, "teacher": "trained.tflite"}),
    "language": StoredRun(
        "language.tflite", "tokens.npy", 3, {**FIXED, "task": "language", "lora_rank": 1}
    ),
}

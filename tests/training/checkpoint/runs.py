"""Short training runs that differ in the state that a checkpoint must save."""

from functools import partial
from typing import NamedTuple

from onert_train import Data, Settings
from tests.support import blobs, cnn, mlp
from tests.transforms import quantized_models


class RunSpec(NamedTuple):
    build_model: object
    arrays: tuple
    settings: dict


VECTORS = blobs()
IMAGES = blobs(40, (12, 12, 3))
RUNS = {
    "adam": RunSpec(mlp, VECTORS, {"learning_rate": 0.05, "schedule": "cosine", "warmup": 3}),
    "keep_best": RunSpec(
        mlp,
        VECTORS,
        {
            "learning_rate": 3,
            "optimizer": "sgd",
            "momentum": 0.5,
            "keep_best": True,
            "validation_split": 0.3,
        },
    ),
    "auto_recipe": RunSpec(cnn, IMAGES, {}),
    "head_stage": RunSpec(
        cnn, IMAGES, {"learning_rate": 0.01, "head_first": 2, "step_scale": "rms"}
    ),
    "centered": RunSpec(
        cnn,
        IMAGES,
        {"learning_rate": 0.03, "step_scale": "centered", "layer_decay": 0.8, "l2_sp": 0.1},
    ),
    "cached_backbone": RunSpec(
        cnn, IMAGES, {"learning_rate": 0.01, "train_last": 1, "lora_rank": 2}
    ),
    "quantized": RunSpec(
        partial(quantized_models.build_classifier, "int8"),
        (quantized_models.X[:40], quantized_models.Y[:40]),
        {"learning_rate": 0.05},
    ),
}


def train(name="adam", folder=None, observer=None, arrays=None, model=None, **overrides):
    """Make one of `RUNS` with checkpoints in `folder`. Return the model's bytes and its losses."""
    spec = RUNS[name]
    model = model or spec.build_model()
    options = {"epochs": 3, "batch_size": 8, **spec.settings, **overrides}
    settings = Settings(checkpoint_dir=str(folder) if folder else None, **options)
    history = model.fit(Data(*(arrays or spec.arrays)), settings, observer)
    return model.to_bytes(), [(epoch.loss, epoch.val_loss) for epoch in history.epochs]

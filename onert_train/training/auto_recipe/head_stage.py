"""The head stage: trains the last layer alone on the frozen backbone, before the main run.

This is linear probing and then fine-tuning: Kumar et al. 2022, "Fine-Tuning can Distort Pretrained
Features and Underperform Out-of-Distribution".
"""

import math
from dataclasses import replace

from ...data.sampler import Sampler
from ...errors import SettingsError
from ...tasks.metrics.results import Evaluation
from ...transforms.trainable import TrainableGraph
from ..callbacks.base import Callback, StepResult
from ..checkpoint.callback import Checkpoints
from ..config import RunConfig
from ..loop import run_epochs
from ..progress import Progress
from ..results import Epoch
from ..run import Run
from ..setup import TrainingSetup
from ..task_defaults import has_mixable_clips
from ..trainer import Trainer
from . import constants


def has_free_head(trainable: TrainableGraph) -> bool:
    """Return whether the last layer can train alone: without LoRA, and without tied weights."""
    head = trainable.restrict_to_head()
    is_tied = any(p.is_tied and p.tensor not in head.new_head for p in head.parameters)
    return bool(head.parameters) and not head.lora_ranks and not is_tied


def must_prepare_new_head(setup: TrainingSetup, is_centered: bool) -> bool:
    """Return whether a new or extended head needs a head stage, however long the run.

    A head that fits the training data leaves the backbone little to learn, so centred steps start
    without one. But a head must not start far from its targets, since the backbone would then be
    bent to make up for that. A new softmax starts well, and so do the heads for boxes. A wake
    word's score starts better than it would after fitting only the clean clips.
    """
    starts_well = setup.task.has_class_labels or setup.task.defaults.is_dense
    starts_well |= has_mixable_clips(setup.task, setup.training)
    is_extended = setup.kept_classes > 0
    return setup.state.has_untrained_head and (is_extended or not (starts_well and is_centered))


def count_head_epochs(steps_per_epoch: int) -> int:
    """Return the length of an automatic head stage."""
    return min(constants.MAX_HEAD_EPOCHS, math.ceil(constants.HEAD_STAGE_STEPS / steps_per_epoch))


class HeadStage:
    """Trains the head with Adam and a cosine schedule, on cached features."""

    def __init__(self, run: Run, checkpoints: Checkpoints, epochs: int) -> None:
        setup = run.setup
        if not has_free_head(setup.trainable):
            raise SettingsError(
                "--head-first needs a last layer that trains in full and is not tied"
            )
        self._run = run
        self._checkpoints = checkpoints
        self._config = _make_head_config(run.config, epochs)
        self._samples = setup.training.split_into_parts()  # A row per window of long audio.
        head = setup.trainable.restrict_to_head()
        # The main trainer is reused if it trains just the head, and caches the backbone's features.
        self.trainer = run.trainer
        if (
            head.parameters != setup.trainable.parameters
            or not run.trainer.executable.backbone_plan
        ):
            run.trainer.release_memory()
            if run.trainer.quantization:  # Keep the scales and zero points that it has changed.
                head = head._replace(graph=run.exporter.export().graph)
            head_setup = replace(setup, trainable=head, training=self._samples, low_resolution=None)
            self.trainer = Trainer(head_setup, self._config, "repeated")  # Samples are reread.
        self.trainer.start_recipe(self._config.recipe)

    def train(self, learning_rate: float) -> tuple[Epoch, float]:
        """Train the head, and return the last epoch and the learning rate that was used.

        After resuming, that is the checkpoint's. However the stage ends, the main trainer gets
        the head's weights.
        """
        main, trainer = self._run, self.trainer
        trainer.start_recipe(replace(trainer.recipe, learning_rate=learning_rate))
        stage = Run(trainer, self._config, main.observer, [_HeadProgress(), self._checkpoints])
        stage.progress = Progress(stage="head")
        self._checkpoints.resume(stage)

        def validate(samples: Sampler, is_last_epoch: bool) -> Evaluation | None:
            return stage.evaluator.evaluate(samples) if is_last_epoch else None

        try:
            run_epochs(stage, self._samples, validate)
        finally:
            main.is_resumable = stage.is_resumable
            trainer.release_memory()
            if trainer.step_count:
                main.trainer.assign_weights(trainer.copy_weights())
                main.use_trained_weights()
        return stage.progress.history[-1], trainer.recipe.learning_rate


class _HeadProgress(Callback):
    """Reports the head stage's steps to the observer."""

    def on_step_end(self, run: Run, step: StepResult) -> None:
        run.observer.on_progress("Training the head", step.number, step.total)


def _make_head_config(config: RunConfig, epochs: int) -> RunConfig:
    """Return the head stage's config. It has no augmentation, so that features can be cached."""
    recipe = replace(
        config.recipe,
        optimizer="adam",
        momentum=0,
        weight_decay=0.0 if config.is_open("weight_decay") else config.recipe.weight_decay,
        schedule="cosine",
        warmup=0,
        step_scale="none",
        layer_decay=1.0,
        l2_sp=0.0,
    )
    return replace(
        config,
        recipe=recipe,
        open_choices=config.open_choices | {"step_scale"},
        epochs=epochs,
        flip=False,
        crop=False,
        augment=False,
        views=0,
        low_res_epochs=0,
        profile=False,
    )

"""Single updates on batches that the caller brings, for `Stepper`."""

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import ArrayLike

from ..analysis.weight_names import names_by_tensor
from ..data.user_data import Data
from ..errors import DataError, SettingsError
from ..kernels.arrays import Array
from ..messages import SILENT, Notifier
from ..settings import DEFAULT_BATCH_SIZE, Settings, flag_for, list_non_default, require_number
from ..state import ModelState
from ..tasks.selection import make_context
from ..transforms.set_weights import validate_weights
from .config import resolve_config
from .exporter import ModelExporter
from .setup import prepare_run, require_same_on_all_ranks, validate_run
from .stages import DEVICE_SETTINGS
from .task_defaults import report_task_settings
from .trainer import Trainer

_WHOLE_RUN_SETTINGS = (
    "validation_split",
    "flip",
    "crop",
    "augment",
    "views",
    "low_res_epochs",
    "time_budget",
    "head_learning_rate",
    "early_stop",
    "keep_best",
    "checkpoint_dir",
    "checkpoint_every",
    "log",
    "profile",
    "quantize",
    *DEVICE_SETTINGS,
)
_LOOP_SETTINGS = ("epochs", "batch_size", "shuffle")


def validate_step_settings(settings: Settings, notifier: Notifier) -> None:
    """Refuse the settings that only a whole run can apply."""
    if settings.schedule not in (None, "constant") or settings.head_first:
        raise SettingsError(
            "single steps have no schedule or stages; give `step` each learning rate"
        )
    if settings.num_classes == "auto" or settings.add_classes:
        raise SettingsError("a stepper sees too few samples to count classes; give their number")
    if settings.class_weights == "balanced":
        notifier.warn("a stepper balances the classes by its first batch alone.")
    if unused := list_non_default(settings, _WHOLE_RUN_SETTINGS):
        names = ", ".join(f"{name} ({flag_for(name)})" for name in unused)
        raise SettingsError(f"a stepper would ignore {names}; use `fit`, or leave that out")
    if loop_settings := list_non_default(settings, _LOOP_SETTINGS):
        notifier.info(f"With a stepper, your own loop decides {' and '.join(loop_settings)}.")


class BatchTrainer:
    """A trainer whose task and memory plan follow from the first batch that it gets."""

    def __init__(
        self, state: ModelState, first_batch: Data, settings: Settings, notifier: Notifier
    ) -> None:
        # Set these two, so that the task does not choose them: the caller's loop decides both.
        one_step = replace(settings, epochs=1, batch_size=DEFAULT_BATCH_SIZE)
        setup = prepare_run(make_context(state, first_batch, one_step, notifier))
        if setup.task.is_synthetic:
            raise DataError("a step needs inputs and targets")
        unused = (*_WHOLE_RUN_SETTINGS, *_LOOP_SETTINGS, "schedule", "warmup")
        chosen = {name: value for name, value in setup.task_settings.items() if name not in unused}
        report_task_settings(chosen, notifier)
        settings = replace(settings, **chosen)
        require_same_on_all_ranks(setup, resolve_config(settings))
        validate_run(setup, resolve_config(settings), notifier)
        config = resolve_config(replace(settings, batch_size=len(setup.training)))
        self._trainer = Trainer(setup, config, "streamed")  # Each step has new samples.
        self._exporter = ModelExporter(self._trainer)
        self._first_batch: Data | None = first_batch  # Its samples are `setup.training`.
        self.export = self._exporter.export_without_data()

    def step(self, batch: Data, learning_rate: float | None) -> float:
        """Make one update, and return the batch's loss from before it."""
        require_number("learning_rate", learning_rate, lambda value: value >= 0, "0 or more")
        trainer, setup = self._trainer, self._trainer.setup
        if batch is self._first_batch:
            sampler = setup.training
            self._first_batch = None
        else:
            sampler = setup.task.bind_dataset(batch.load(setup.dataset.kind, setup.dataset.windows))
        sampler = setup.task.select_training_samples(sampler, SILENT)
        if learning_rate is None:
            # The total number of steps is unknown. With 0, only the warmup applies.
            learning_rate = trainer.recipe.get_learning_rate(trainer.step_count, 0)
        sums = trainer.step(sampler, sampler.rows, learning_rate)
        # A quantized model's output ranges are widened to hold this batch's extreme values.
        if trainer.range_extents and trainer.draft.observe_ranges(trainer.range_extents):
            # An output range is still growing, so it must also hold the results after this update.
            self._exporter.observe_ranges(sampler)
        return trainer.scoring.get_total_loss(sums)

    def copy_weights(self) -> dict[str, Array]:
        return {name: view.copy() for name, view in self._get_named_views().items()}

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace these of the trained weights. If one does not fit, none changes."""
        views = self._get_named_views()
        checked = {}
        for name, values in weights.items():
            if name not in views:
                raise DataError(f"'{name}' does not train here; `Stepper.weights` has the names")
            checked[name] = validate_weights(name, values, views[name].shape)
        for name, array in checked.items():
            views[name][...] = array
        self._trainer.mark_weights_changed()

    def _get_named_views(self) -> dict[str, Array]:
        trainer = self._trainer
        return trainer.weights.get_named_views(names_by_tensor(trainer.setup.trainable.graph))

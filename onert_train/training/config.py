"""`RunConfig`: the settings of a run, resolved once so that no choice is left to later stages."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path

from ..data.sampler import Sampler
from ..machine import count_usable_cores
from ..runtime.limits import ResourceLimits
from ..settings import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_EPOCHS,
    BackendName,
    ClassWeights,
    Precision,
    QuantizeMode,
    Reduction,
    Settings,
)
from .distributed import Cluster, get_cluster
from .recipe import Recipe


@dataclass(frozen=True)
class Hardware:
    """The processes, threads and memory that a run may use."""

    cluster: Cluster
    threads: int
    backend: BackendName
    memory_budget: int | None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Hardware":
        """Return the settings' hardware. By default, a host's ranks share its cores equally."""
        cluster = get_cluster(settings.distributed)
        threads = settings.threads or max(1, count_usable_cores() // cluster.local_size)
        return cls(cluster, threads, settings.backend, settings.memory_budget)

    def make_limits(self, batch_size: int | None) -> ResourceLimits:
        """Return the limits for an executable that runs this rank's share of each batch."""
        rows = math.ceil((batch_size or DEFAULT_BATCH_SIZE) / self.cluster.size)
        return ResourceLimits(rows, self.threads, self.backend, self.memory_budget)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that the trainer, the loop and the callbacks need to know of the user's options.

    A field without a comment is the setting of the same name.
    """

    settings: Settings  # With the defaults filled in, for reports, checkpoints and tasks.
    hardware: Hardware
    recipe: Recipe  # The optimizer and schedule, with common values where the user gave none.
    open_choices: frozenset[str]  # The fields of `recipe` that the user left to the run.

    epochs: int
    batch_size: int
    seed: int
    shuffle: bool
    validation_split: float
    flip: bool
    crop: bool
    augment: bool
    views: int
    low_res_epochs: int

    reduction: Reduction
    label_smoothing: float
    class_weights: ClassWeights

    precision: Precision
    quantize: QuantizeMode | None
    early_stop: int | None
    keep_best: bool
    allow_worse: bool
    checkpoint_dir: Path | None
    checkpoint_every: float
    profile: bool
    has_room_for_step_scale: bool = True  # Under the memory budget.

    def is_open(self, name: str) -> bool:
        """Return whether the run may choose this field of the recipe."""
        return name in self.open_choices

    @property
    def has_augmentation(self) -> bool:
        return self.flip or self.crop or self.augment

    @property
    def may_scale_steps(self) -> bool:
        """Whether to reserve memory for a step multiplier per weight (`--step-scale`).

        The automatic recipe turns that on by itself, unless the memory budget is too tight.
        """
        if self.recipe.scales_steps:
            return True
        is_automatic = self.is_open("learning_rate") and self.is_open("step_scale")
        return is_automatic and self.has_room_for_step_scale

    def count_steps(self, sampler: Sampler) -> int:
        """Return the number of steps in one epoch."""
        return math.ceil(len(sampler) / self.batch_size)


def resolve_config(settings: Settings) -> RunConfig:
    """Return the config for these settings, with defaults for those that are None."""
    hardware = Hardware.from_settings(settings)
    epochs = DEFAULT_EPOCHS if settings.epochs is None else settings.epochs
    batch_size = settings.batch_size or DEFAULT_BATCH_SIZE
    recipe_fields = [field.name for field in fields(Recipe)]
    return RunConfig(
        settings=replace(settings, epochs=epochs, batch_size=batch_size, threads=hardware.threads),
        hardware=hardware,
        recipe=Recipe.from_settings(settings),
        open_choices=frozenset(name for name in recipe_fields if getattr(settings, name) is None),
        epochs=epochs,
        batch_size=batch_size,
        seed=settings.seed,
        shuffle=settings.shuffle,
        validation_split=settings.validation_split,
        flip=settings.flip,
        crop=settings.crop,
        augment=bool(settings.augment),
        views=settings.views or 0,
        low_res_epochs=settings.low_res_epochs or 0,
        reduction=settings.reduction,
        label_smoothing=settings.label_smoothing or 0.0,
        class_weights=None if settings.class_weights == "none" else settings.class_weights,
        precision=settings.precision or "float32",
        quantize=settings.quantize,
        early_stop=settings.early_stop,
        keep_best=settings.keep_best,
        allow_worse=settings.allow_worse,
        checkpoint_dir=Path(settings.checkpoint_dir) if settings.checkpoint_dir else None,
        checkpoint_every=settings.checkpoint_every,
        profile=settings.profile,
    )

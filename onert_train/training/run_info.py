"""Describes a planned run for observers and reports."""

from dataclasses import replace
from typing import cast

from .results import RunInfo
from .trainer import Trainer


def describe_run(trainer: Trainer) -> RunInfo:
    """Return the run's sizes, and its settings with every automatic choice filled in."""
    setup, config, plan = trainer.setup, trainer.config, trainer.plan
    task, executable = setup.task, trainer.executable
    backbone_plan = executable.backbone_plan
    num_classes = config.settings.num_classes
    if num_classes:  # The setting may be "auto".
        num_classes = cast(int, setup.state.edits.get("num_classes"))
    settings = replace(
        trainer.recipe.fill_settings(config.settings),
        task=task.name,
        augment=config.augment,
        label_smoothing=config.label_smoothing,
        views=config.views,
        low_res_epochs=config.low_res_epochs,
        precision=config.precision if executable.backend.has_compiled_kernels else "float32",
        loss=task.loss_option,
        num_classes=num_classes,
        backend=executable.backend.name,
    )
    return RunInfo(
        settings=settings,
        losses=task.loss_names,
        samples=len(setup.training),
        validation_samples=len(setup.validation or ()),
        steps_per_epoch=config.count_steps(setup.training),
        trained_parameters=trainer.weights.parameter_count,
        backend=executable.backend.description,
        workers=plan.workers,
        # A lane is one inference of the model, at the file's own batch size.
        micro_batch=plan.lanes * task.ports.batch_size,
        # The segments are those of gradient checkpointing.
        recomputes=plan.segments > 1,
        caches_front=backbone_plan is not None,
        planned_bytes=max(plan.total_bytes, backbone_plan.total_bytes if backbone_plan else 0),
        ranks=config.hardware.cluster.size,
    )

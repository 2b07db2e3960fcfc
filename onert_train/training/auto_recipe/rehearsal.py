"""Lowers the learning rate of a detector whose training images lack its unlabelled old classes."""

from collections import Counter

from ...tasks.outputs.class_names import format_list
from ...tasks.scoring.scoring import LossInputsTail
from ..run import Run
from . import constants


def choose_added_classes_factor(run: Run) -> float:
    """Return the factor on the learning rate. Warn if nothing holds the old classes in place."""
    cautious, bold = constants.ADDED_CLASSES_LR_FACTORS
    if run.setup.task.objectives[0].trains_only_heads:
        return cautious
    unseen = run.config.hardware.cluster.broadcast_object(_list_unseen_classes(run))
    if not unseen:
        return bold
    run.notifier.warn(
        f"the training images hardly show the old classes {format_list(unseen)}, so the model may "
        "forget them. Add a few dozen images that do; those need only an empty label file."
    )
    return cautious


def _list_unseen_classes(run: Run) -> list[str]:
    """Return the old classes that the starting model finds in too few training images."""
    objective = run.setup.task.objectives[0]
    trainer = run.trainer
    samples = run.setup.training.random_subset(constants.PROBE_SAMPLES[1], run.config.seed)
    tail = LossInputsTail(trainer.scoring)
    counts = Counter[str]()
    for row in samples.rows.reshape(-1, 1):
        batch = samples.make_batch(row)
        (target,) = samples.feeds[objective.fields[0]].read(batch)
        results = trainer.executable.run(samples, batch, tail)
        outputs = [
            result.reshape(port.sample_shape)
            for result, port in zip(results, objective.ports, strict=False)
        ]
        for name, is_found in objective.detect_absent_classes(outputs, target).items():
            counts[name] += int(is_found)
    min_count = constants.MIN_REHEARSAL_SHARE * len(samples)
    return [name for name, count in counts.items() if count < min_count]

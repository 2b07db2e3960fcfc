"""Builds a distillation objective for each pair of outputs, and weights it against the others.

An objective is one term of the total loss, with its targets and metrics. A pair is an output of the
student with the teacher's output that it learns to match.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...analysis.detectors import find_head_and_decode_operators
from ...data.feed import BatchIndex
from ...data.ports import Port, match_columns_to_tensors
from ...data.sampler import Field, Sampler
from ...data.targets import ClassAxis, get_default_class_axis
from ...errors import DataError, SettingsError
from ...settings import OTHER_OUTPUTS, Settings, split_by_output
from ..base import TaskContext
from ..bound_task import BoundTask
from ..losses.builtin import BuiltInLoss, choose_activation
from ..losses.labels import LabelEncoding
from ..metrics.regression import make_regression_metrics
from ..objective import Objective
from ..outputs.activations import OutputActivation
from .loss import Agreement, DistillationLoss
from .pairing import OutputPair
from .teacher import LABELS, TEACHER, get_loss_weight, strip_teacher_weights

_SOFTMAX_TEMPERATURE = 2
_BASELINE_SAMPLES = 8  # The number of samples on which a loss's scale is estimated.


def make_distillation_objectives(
    context: TaskContext, pairs: Sequence[OutputPair], supervised: BoundTask | None
) -> list[Objective]:
    """Return one objective per pair, each with the weight 1."""
    detector = None if context.settings.loss_at else context.model.detector
    head_operators: Sequence[int] = []
    frozen_operators: Sequence[int] = []
    if detector:
        graph = context.state.graph
        head_operators, frozen_operators = find_head_and_decode_operators(graph, detector)

    objectives = []
    for pair in pairs:
        loss = _choose_loss(context, pair, supervised)
        port = pair.student.port
        discrete = pair.student.discrete
        num_classes = loss.encoding.classes.size
        has_class_scores = loss.activation or len(pair.student.class_names) == num_classes > 1
        objective = Objective(
            name=f"{TEACHER}: {port.name}" if len(pairs) > 1 else TEACHER,
            ports=[port],
            fields=[Field("target", port.index, TEACHER)],
            loss=loss,
            metrics=[Agreement(loss)] if has_class_scores and not detector else [],
            evaluation_metrics=[] if has_class_scores else make_regression_metrics(loss),
            head_operators=head_operators,
            frozen_operators=frozen_operators,
            score_tensors={port.index: discrete.score_tensors} if discrete else {},
        )
        objectives.append(objective)
    return objectives


def _choose_loss(
    context: TaskContext, pair: OutputPair, supervised: BoundTask | None
) -> DistillationLoss:
    """Return the KL divergence for class scores, and the mean squared error for other outputs.

    `--loss` overrides that only if there are no labels. Otherwise it names the supervised loss.
    """
    supervised_loss = _find_built_in_loss(supervised, pair.student.port) if supervised else None
    output_activation = _infer_activation(context, pair, supervised_loss)
    class_axis = _infer_class_axis(pair, supervised_loss)
    requested = None if supervised else split_by_output(context.settings.loss).get(OTHER_OUTPUTS)
    if callable(requested):
        raise SettingsError("a loss function needs targets; a teacher takes the built-in losses")
    name = requested or ("kl" if output_activation else "mse")
    if class_axis.size == 1:
        activation = choose_activation(name, "logistic")
    else:
        activation = choose_activation(name, output_activation or "softmax")
    is_exclusive = class_axis.size > 1 and (activation or output_activation) != "logistic"
    return DistillationLoss(
        name,
        LabelEncoding(class_axis, is_exclusive),
        activation,
        class_map=pair.class_map,
        temperature=_SOFTMAX_TEMPERATURE if activation == "softmax" else 1,
    )


def _find_built_in_loss(task: BoundTask, port: Port) -> BuiltInLoss | None:
    """Return the built-in loss that a task has on this output, if any."""
    for objective in task.objectives:
        if objective.ports[0].index == port.index and isinstance(objective.loss, BuiltInLoss):
            return objective.loss
    return None


def _infer_activation(
    context: TaskContext, pair: OutputPair, supervised_loss: BuiltInLoss | None
) -> OutputActivation | None:
    """Return the activation that gives class probabilities, or None if nothing suggests classes."""
    if activation := pair.student.head.activation or pair.teacher.head.activation:
        return activation
    if supervised_loss and supervised_loss.activation:
        return supervised_loss.activation
    task = context.named_task
    return "softmax" if task and task.predicts_classes else None


def _infer_class_axis(pair: OutputPair, supervised_loss: BuiltInLoss | None) -> ClassAxis:
    """Return the axis along which the loss compares the student with the teacher."""
    if pair.class_map:
        return ClassAxis(len(pair.class_map))
    if pair.student.head.class_axis:
        return pair.student.head.class_axis
    if supervised_loss:
        return supervised_loss.encoding.classes
    return get_default_class_axis(pair.student.port.step_shape)


def apply_teacher_weights(
    objectives: Sequence[Objective], settings: Settings, has_labels: bool
) -> list[Objective]:
    """Return the distillation objectives with the weights from `--loss-weight`.

    Weights by output name apply to them only if there are no labels. Otherwise they belong to the
    supervised losses.
    """
    by_name = {} if has_labels else split_by_output(strip_teacher_weights(settings).loss_weight)
    output_names = dict(enumerate(objective.ports[0].names for objective in objectives))
    try:
        positions = match_columns_to_tensors(output_names, list(by_name), "output")
    except DataError as error:
        raise SettingsError(f"--loss-weight: {error}; or give {TEACHER} or {LABELS}") from None
    by_position = dict(zip(positions, by_name.values(), strict=True))
    teacher_weight = get_loss_weight(TEACHER, settings)
    return [
        replace(objective, weight=teacher_weight * by_position.get(position, 1))
        for position, objective in enumerate(objectives)
    ]


def normalize_weight(objective: Objective, sampler: Sampler) -> Objective:
    """Divide an objective's weight by the loss of always predicting the teacher's mean.

    That brings losses in different units to one scale, so that they can be added. A loss over a
    softmax has that scale already.
    """
    loss = objective.loss
    assert isinstance(loss, DistillationLoss)
    if loss.activation == "softmax":
        return objective
    targets = sampler.feeds[objective.fields[0]].read(BatchIndex(sampler.rows[:_BASELINE_SAMPLES]))
    by_class = loss.encoding.classes.view(targets)
    mean = by_class.mean((0, 1), keepdims=True)
    predictions = np.broadcast_to(mean, by_class.shape).reshape(targets.shape)
    losses = replace(loss, class_map=()).compute([predictions], [targets], [np.empty_like(targets)])
    baseline = float(f"{losses.mean():.1e}")  # Rounded to two significant digits.
    return replace(objective, weight=objective.weight / (baseline or 1))

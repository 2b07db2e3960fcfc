"""Binds a student and its teacher to a dataset, so that the teacher's outputs become targets.

To bind a model is to match the dataset's columns to its inputs. That gives feeds, which read
batches for it, and ports: its inputs and outputs with concrete shapes. An `Objective` is one term
of the total loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...analysis.layers import iter_layers
from ...circle.metadata_reader import has_class_names
from ...data.dataset import Dataset
from ...data.image.feed import ImageFeed
from ...data.ports import Port, Ports
from ...data.sampler import Sampler
from ...errors import DataError, SettingsError
from ...graph.traversal import upstream_of
from ...machine import count_usable_cores
from ...messages import SILENT
from ...runtime.executable import Executable
from ...runtime.limits import ResourceLimits
from ...settings import DEFAULT_BATCH_SIZE, Settings
from ...state import ModelState
from ..base import TaskContext
from ..bound_task import BoundTask, make_sampler
from ..defaults import TaskDefaults
from ..inputs.binding import bind_inputs, rebind_outputs
from ..inputs.pipeline import InputPipeline
from ..objective import Feeds, Objective
from ..outputs.description import OutputInfo, describe_outputs
from ..scoring.scoring import LossInputsTail, Scoring
from .bound_task import DistilledTask, MakeFeeds
from .class_order import find_teacher_order
from .compatibility import (
    adapt_options_to_teacher,
    has_same_input_scaling,
    is_same_network,
    share_input_feeds,
)
from .objectives import apply_teacher_weights, make_distillation_objectives, normalize_weight
from .output_cache import TeacherOutputCache, TeacherTarget
from .pairing import OutputPair, find_distillation_tensors, find_feature_tensor, pair_outputs
from .teacher import LABELS, Teacher, get_loss_weight

_TEACHER_ROWS_PER_THREAD = 8
# The same network has a higher precision if its weights take more than this times the bytes.
_HIGHER_PRECISION_SIZE_RATIO = 1.2


class _BoundModel(NamedTuple):
    """The student or the teacher, with the dataset bound to its inputs."""

    pipeline: InputPipeline
    feeds: Feeds
    ports: Ports
    outputs: Sequence[OutputInfo]  # The outputs that may be distilled.


def bind_distillation(
    context: TaskContext,
    teacher: Teacher,
    supervised: BoundTask | None,
    labelled_sampler: Sampler | None,
) -> tuple[BoundTask, Sampler]:
    """Return the task with distillation losses, and the samples with the teacher's targets.

    `supervised` is the task without the teacher, if the training or validation data has labels.
    `labelled_sampler` has its samples if the student trains on those labels too.
    """
    trains_on_labels = bool(labelled_sampler)
    if teacher.is_self and not trains_on_labels:
        raise SettingsError("a model that is its own teacher has nothing to learn without labels")
    if supervised:
        context = context.with_state(supervised.annotate(context.state))
    label_objectives = supervised.objectives if supervised and trains_on_labels else ()
    same_network = is_same_network(context.state, teacher)
    distills_features = same_network and _has_new_classes(context.state, teacher, label_objectives)
    shares_inputs = same_network and has_same_input_scaling(context.state, teacher)

    student_tensors, teacher_tensors = _choose_tensors(context, teacher, distills_features)
    student = _bind_student(context, student_tensors, supervised, labelled_sampler)
    bound_teacher = _bind_teacher(context, teacher, teacher_tensors, student, shares_inputs)
    pairs = pair_outputs(student.outputs, bound_teacher.outputs, context.notifier)
    objectives = make_distillation_objectives(context, pairs, supervised)

    make_teacher_feeds = _compile_teacher(
        context, teacher, bound_teacher, student.feeds, pairs, objectives, shares_inputs
    )
    teacher_feeds = make_teacher_feeds(context.dataset, student.feeds)
    sampler = make_sampler({**student.feeds, **teacher_feeds}, context.dataset)

    objectives = apply_teacher_weights(objectives, context.settings, supervised is not None)
    if len(objectives) > 1 or distills_features:
        # Divide each weight by the loss of predicting the teacher's mean, so that losses in
        # different units can be added.
        objectives = [normalize_weight(objective, sampler) for objective in objectives]
    task = DistilledTask(
        ports=student.ports,
        pipeline=student.pipeline,
        objectives=_combine_objectives(label_objectives, objectives, context.settings),
        target_names=supervised.target_names if supervised else {},
        defaults=supervised.defaults if supervised and trains_on_labels else TaskDefaults(),
        recovers_precision=same_network and _has_higher_precision(teacher, context.state),
        make_teacher_feeds=make_teacher_feeds,
        supervised=replace(supervised, ports=student.ports) if supervised else None,
        trains_on_labels=trains_on_labels,
    )
    # Long recordings run in several windows. A label belongs to the whole recording, but the
    # teacher has a target for each window, so without labels each window becomes a sample.
    return task, sampler if trains_on_labels else sampler.split_into_parts()


def _has_new_classes(
    student: ModelState, teacher: Teacher, label_objectives: Sequence[Objective]
) -> bool:
    """Return whether the student trains a new head, for other classes than the teacher's."""
    if not (student.new_head and label_objectives) or student.has_added_classes:
        return False
    student_names = {name.casefold() for name in label_objectives[0].class_names}
    for output in teacher.state.graph.outputs:
        teacher_names = {name.casefold() for name in teacher.state.labels(output)}
        if has_class_names(list(teacher_names)) and teacher_names == student_names:
            return False
    return True


def _choose_tensors(
    context: TaskContext, teacher: Teacher, distills_features: bool
) -> tuple[list[int], list[int]]:
    """Return the student's and the teacher's tensors to distill: their outputs or features."""
    if distills_features:
        context.notifier.info(
            "The classes are new, so distillation holds the features before the head close to the "
            "teacher's."
        )
        return [find_feature_tensor(context.state)], [find_feature_tensor(teacher.state)]
    student_tensors = find_distillation_tensors(context.model, context.settings.loss_at)
    return student_tensors, find_distillation_tensors(teacher.model, ())


def _bind_student(
    context: TaskContext,
    tensors: Sequence[int],
    supervised: BoundTask | None,
    labelled_sampler: Sampler | None,
) -> _BoundModel:
    """Bind the student so that it computes `tensors`, after the supervised task's outputs.

    In a stateful model, tensors without labels are distilled at every time step.
    """
    state = context.state
    dataset = context.dataset
    label_outputs: Sequence[Port] = []
    if supervised and supervised.pipeline:
        pipeline = supervised.pipeline
        ports = supervised.ports
        label_outputs = ports.outputs
        feeds = labelled_sampler.feeds if labelled_sampler else pipeline.make_feeds(dataset)
        fed_inputs = {port.index for port in ports.inputs} | set(pipeline.shape_inputs)
        unfed_inputs = set(state.graph.inputs) - fed_inputs
        # Leave out the tensors that depend on an input for which the supervised task has no data.
        tensors = [i for i in tensors if unfed_inputs.isdisjoint(upstream_of(state.graph, [i]))]
    else:
        pipeline, ports, _, feeds = bind_inputs(context.model, tensors, dataset, context.notifier)

    has_time_axis = {port.index: port.has_time_axis for port in label_outputs}
    for index in tensors:
        has_time_axis.setdefault(index, True)
    indices = list(has_time_axis)
    per_step = [index for index in indices if has_time_axis[index]]
    ports, program = rebind_outputs(state, ports, make_sampler(feeds, dataset), indices, per_step)
    outputs = describe_outputs(context.model, ports.outputs, program, {})
    by_index = dict(zip(indices, outputs, strict=True))
    return _BoundModel(pipeline, feeds, ports, [by_index[index] for index in tensors])


def _bind_teacher(
    context: TaskContext,
    teacher: Teacher,
    tensors: Sequence[int],
    student: _BoundModel,
    shares_inputs: bool,
) -> _BoundModel:
    """Bind the teacher so that it computes `tensors`, at every time step if the student does."""
    dataset = adapt_options_to_teacher(context.dataset, teacher)
    notifier = context.notifier.about("the teacher")
    if shares_inputs:
        # The teacher gets the student's feeds, so its own only have to give the shapes.
        dataset = replace(dataset, options=replace(dataset.options, mean=0, std=1))
        notifier = SILENT
    for feed in student.feeds.values():
        if isinstance(feed, ImageFeed) and any(
            len(o.port.sample_shape) > 1 for o in student.outputs
        ):
            # Boxes and masks are positions in the input, so both models must see the same window.
            dataset = replace(dataset, options=replace(dataset.options, resize=feed.framing.mode))
    try:
        pipeline, ports, _, feeds = bind_inputs(
            teacher.model, tensors, dataset, notifier, is_strict=not shares_inputs
        )
    except DataError as error:
        raise DataError(f"for the teacher, {error}") from None
    per_step = tensors if all(output.port.has_time_axis for output in student.outputs) else ()
    sampler = make_sampler(feeds, context.dataset)
    ports, program = rebind_outputs(teacher.state, ports, sampler, tensors, per_step)
    outputs = describe_outputs(teacher.model, ports.outputs, program, {})
    return _BoundModel(pipeline, feeds, ports, outputs)


def _compile_teacher(
    context: TaskContext,
    teacher: Teacher,
    bound_teacher: _BoundModel,
    student_feeds: Feeds,
    pairs: Sequence[OutputPair],
    objectives: Sequence[Objective],
    shares_inputs: bool,
) -> MakeFeeds:
    """Compile the teacher once, and return a function that gives its targets for any dataset."""
    student = context.state
    targets = []
    teacher_objectives = []
    for objective, pair in zip(objectives, pairs, strict=True):
        output_shape = pair.teacher.port.sample_shape
        order = find_teacher_order(pair, context.model, teacher.model)
        targets.append(TeacherTarget(objective.fields[0], output_shape, pair.target_shape, order))
        teacher_objectives.append(_move_to_teacher(objective, pair.teacher))
    # This tail makes the compiled teacher return what the losses read, such as the logits before
    # a softmax, in place of its outputs.
    tail = LossInputsTail(Scoring(bound_teacher.ports, teacher_objectives))

    input_feeds = bound_teacher.feeds
    if shares_inputs:
        input_feeds = share_input_feeds(student, teacher, student_feeds)
    batch_size = context.settings.batch_size or DEFAULT_BATCH_SIZE
    executable = Executable(
        teacher.state.graph,
        bound_teacher.ports,
        make_sampler(input_feeds, context.dataset),
        _choose_teacher_limits(context.settings, batch_size),
    )

    def make_teacher_feeds(dataset: Dataset, feeds: Feeds) -> Feeds:
        if shares_inputs:
            inputs = share_input_feeds(student, teacher, feeds)
        else:
            inputs = bound_teacher.pipeline.make_feeds(dataset)
        sampler = make_sampler(inputs, dataset)
        cache = TeacherOutputCache(teacher.state, executable, tail, targets, sampler, batch_size)
        return cache.make_feeds()

    return make_teacher_feeds


def _move_to_teacher(objective: Objective, output: OutputInfo) -> Objective:
    """Return a copy of a student's objective that reads the teacher's output in the same way."""
    # The key alone makes `Scoring` read the scores before an ArgMax or a threshold. The tensors
    # that it maps to matter only for gradients, which the teacher does not need.
    score_tensors = {output.port.index: ()} if output.discrete else {}
    return replace(objective, ports=[output.port], score_tensors=score_tensors)


def _choose_teacher_limits(settings: Settings, batch_size: int) -> ResourceLimits:
    """Return the teacher's resources. Under a memory budget it runs one micro-batch at a time."""
    threads = settings.threads or count_usable_cores()
    return ResourceLimits(
        min(batch_size, _TEACHER_ROWS_PER_THREAD * threads),
        threads,
        settings.backend,
        max_workers=1 if settings.memory_budget else None,
        revisits_rows=True,  # Samples come again in each epoch, so keep them decoded.
    )


def _combine_objectives(
    label_objectives: Sequence[Objective],
    distillation_objectives: Sequence[Objective],
    settings: Settings,
) -> list[Objective]:
    """Return the supervised objectives times the labels' weight, and then the teacher's."""
    label_weight = get_loss_weight(LABELS, settings)
    objectives = [
        replace(objective, weight=objective.weight * label_weight) for objective in label_objectives
    ]
    objectives += distillation_objectives
    if not any(objective.weight for objective in objectives):
        raise SettingsError("--loss-weight: every loss has the weight 0")
    return objectives


def _has_higher_precision(teacher: Teacher, student: ModelState) -> bool:
    """Return whether a teacher that is the same network stores its weights with more bits."""
    if teacher.is_self:
        return False
    teacher_bytes = _count_weight_bytes(teacher.state)
    return teacher_bytes > _HIGHER_PRECISION_SIZE_RATIO * _count_weight_bytes(student)


def _count_weight_bytes(state: ModelState) -> int:
    arrays = (state.graph.tensors[layer.weights].data for layer in iter_layers(state.graph))
    return sum(array.nbytes for array in arrays if array is not None)

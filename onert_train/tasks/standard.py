"""`StandardTask`: a task that feeds the dataset's columns to the model's inputs as they are.

Binding applies a task to one model and dataset: it decides which outputs get a loss and which
targets belong to them. The subclass only builds the objectives, each a loss with its metrics. A
`FedObjective` is an objective paired with the feeds (batch readers) of its targets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import ClassVar, TypeVar, cast

from ..analysis.gradient_flow import find_output_decision
from ..data.columns import Column
from ..data.dataset import Dataset
from ..data.ports import get_tensor_names, match_columns_to_tensors
from ..data.sampler import Field, Sampler
from ..errors import DataError, SettingsError
from ..messages import Notifier
from ..settings import OTHER_OUTPUTS, LossChoice, Settings, flag_for, split_by_output
from .base import Task, TaskContext
from .bound_task import BoundTask, assign_names, assign_targets, make_sampler
from .custom_loss import make_custom_objectives
from .inputs.binding import bind_inputs
from .objective import FedObjective, Feeds, Objective
from .outputs.class_names import make_label_count_error
from .outputs.description import OutputInfo, describe_outputs, find_trainable_outputs
from .registry import iterate_tasks

_Value = TypeVar("_Value")
_NamesByTensor = Mapping[int, Sequence[str]]


class StandardTask(Task):
    """A task that uses the common input pipeline. Subclasses implement `make_objectives`."""

    # Whether each output has a target of its own. Such tasks can share a model with each other
    # and with the user's loss functions, and outputs without a target are left out.
    is_per_output: ClassVar[bool] = True
    takes_batch_loss: ClassVar[bool] = False  # Whether a user's `BatchLoss` can replace its own.

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        """Return the tensors that losses attach to. By default they are the model's outputs."""
        return find_trainable_outputs(
            context.model,
            context.settings.loss_at,
            context.dataset,
            bool(context.synthetic_samples),
            context.notifier,
        )

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        """Return objectives for the outputs that this task takes, each with its target feeds.

        Outputs that it leaves are offered to the next task that matches.
        """
        raise NotImplementedError

    def bind(self, context: TaskContext) -> tuple[BoundTask, Sampler]:
        self.check(context)
        state, dataset, settings = context.state, context.dataset, context.settings
        if callable(settings.loss) and not (self.is_per_output or self.takes_batch_loss):
            raise SettingsError("a loss function needs arrays as targets, and no --task")
        candidates = get_tensor_names(state.graph, self.find_loss_tensors(context))
        losses = split_by_output(settings.loss)
        named_losses = _key_by_tensor("loss", losses, candidates)

        target_names = {Field("target", index): names for index, names in candidates.items()}
        extra_targets = _name_extra_targets(candidates, dataset) if callable(settings.loss) else {}
        target_names |= extra_targets
        tensors = list(candidates)
        if self.is_per_output:
            tensors = _select_outputs_with_targets(context, candidates, target_names)

        def read_targets() -> dict[Field, Column]:
            return assign_targets(target_names, dataset, self.needs_targets)

        inputs = bind_inputs(
            context.model,
            tensors,
            dataset,
            context.notifier,
            context.synthetic_samples,
            settings.seed,
            read_targets,
        )
        targets = read_targets()
        outputs = [
            output._replace(loss=named_losses.get(output.port.index, losses.get(OTHER_OUTPUTS)))
            for output in describe_outputs(
                context.model, inputs.ports.outputs, inputs.program, targets
            )
        ]
        extra_columns = {field: targets[field] for field in extra_targets}
        fed_objectives = self._collect_objectives(context, outputs, inputs.feeds, extra_columns)
        objectives = _finish_objectives([objective for objective, _ in fed_objectives], outputs)
        objectives = _apply_loss_weights(objectives, settings, candidates)
        _require_options_used(context, objectives, named_losses, candidates)

        used_names = {Field("target", index): candidates[index] for index in tensors}
        task = BoundTask(
            ports=inputs.ports,
            pipeline=inputs.pipeline,
            objectives=objectives,
            target_names=used_names | extra_targets,
            defaults=self.defaults,
            needs_targets=self.needs_targets,
            is_synthetic=bool(context.synthetic_samples),
        )
        feeds = dict(inputs.feeds)
        for _, target_feeds in fed_objectives:
            feeds.update(target_feeds)
        sampler = make_sampler(feeds, dataset)
        if context.synthetic_samples and context.settings.epochs != 0:
            announce_smoke_run(context.synthetic_samples, context.notifier)
        return task, sampler

    def _collect_objectives(
        self,
        context: TaskContext,
        outputs: Sequence[OutputInfo],
        inputs: Feeds,
        extra_targets: Mapping[Field, Column],
    ) -> list[FedObjective]:
        """Offer the outputs to the user's loss functions, this task, and then the other tasks."""
        collected: list[FedObjective] = []
        if self.is_per_output:
            collected += make_custom_objectives(context, outputs, extra_targets)
        for task in chain([self], self._iterate_partners(context)):
            taken = {port.index for objective, _ in collected for port in objective.ports}
            remaining = [output for output in outputs if output.port.index not in taken]
            if not remaining:
                break
            for objective, feeds in task.make_objectives(context, remaining, inputs):
                collected.append((replace(objective, task_name=task.name), feeds))
        order = [output.port.index for output in outputs]
        return sorted(collected, key=lambda entry: order.index(entry[0].ports[0].index))

    def _iterate_partners(self, context: TaskContext) -> Iterator["StandardTask"]:
        """Yield the other tasks that may take outputs of the same model."""
        for task in iterate_tasks():
            can_share = isinstance(task, StandardTask) and task.is_per_output
            if can_share and task is not self and task.matches(context):
                yield cast(StandardTask, task)


def announce_smoke_run(sample_count: int, notifier: Notifier) -> None:
    notifier.info(f"No data was given: this is a smoke run on {sample_count} synthetic samples.")


def _name_extra_targets(outputs: _NamesByTensor, dataset: Dataset) -> dict[Field, Sequence[str]]:
    """Name the targets that belong to no output. A loss function may take such targets."""
    output_names = {name.casefold() for names in outputs.values() for name in names}
    extras = [name for name in dataset.target_names if name and name.casefold() not in output_names]
    # Further unnamed targets are named by their position.
    extras += map(str, range(len(outputs) + len(extras), len(dataset.target_names)))
    first_output = next(iter(outputs))
    return {Field("target", first_output, name): [name] for name in extras}


def _select_outputs_with_targets(
    context: TaskContext, outputs: _NamesByTensor, target_names: Mapping[Field, Sequence[str]]
) -> list[int]:
    """Return the outputs that the dataset has targets for, and report the others."""
    graph, dataset = context.state.graph, context.dataset
    assigned = zip(
        assign_names(target_names, dataset.target_names), dataset.target_names, strict=True
    )
    # A field with a name of its own is an extra target, and belongs to no output.
    names_given = {field.tensor: name for field, name in assigned if not field.name}
    selected = list(names_given)
    has_function = callable(context.settings.loss)
    if context.synthetic_samples or (has_function and not any(names_given.values())):
        trainable = [
            i for i in outputs if graph.tensors[i].is_real or find_output_decision(graph, i)
        ]
        selected = trainable or list(outputs)

    hints = (task.hint_for_missing_targets(context, list(outputs)) for task in iterate_tasks())
    hint = "".join(f". {sentence}" for sentence in hints if sentence)
    if not selected:
        raise DataError(f"there are no targets; give --target or --data, or a --teacher{hint}")
    context.state.require_runnable(selected)
    if hint and not context.synthetic_samples and dataset.no_targets_reason:
        raise DataError(f"{dataset.no_targets_reason}{hint}")
    for index, names in outputs.items():
        if index not in selected:
            context.notifier.info(f"The output '{names[0]}' has no target and is left out.")
    return [index for index in outputs if index in selected]


def _finish_objectives(
    objectives: Sequence[Objective], outputs: Sequence[OutputInfo]
) -> list[Objective]:
    """Give each objective a unique name, and the score tensors of its discrete outputs."""
    scores = {
        output.port.index: output.discrete.score_tensors for output in outputs if output.discrete
    }
    names = [objective.name for objective in objectives]
    finished = []
    for objective in objectives:
        indices = [port.index for port in objective.ports]
        # An ambiguous name gives way to the tensor's index, written as in `%12`.
        name = objective.name if names.count(objective.name) == 1 else f"%{indices[0]}"
        score_tensors = {index: scores[index] for index in indices if index in scores}
        finished.append(replace(objective, name=name, score_tensors=score_tensors))
    return finished


def _key_by_tensor(
    setting: str, values: Mapping[str, _Value], outputs: _NamesByTensor
) -> dict[int, _Value]:
    """Turn a setting's values by output name into values by tensor index."""
    names = [name for name in values if name != OTHER_OUTPUTS]
    try:
        indices = match_columns_to_tensors(outputs, names, "output")
    except DataError as error:
        raise SettingsError(f"{flag_for(setting)}: {error}") from None
    return {index: values[name] for index, name in zip(indices, names, strict=True)}


def _apply_loss_weights(
    objectives: Sequence[Objective], settings: Settings, outputs: _NamesByTensor
) -> list[Objective]:
    """Return the objectives with their weights from `--loss-weight`. The default is 1."""
    weights = _key_by_tensor("loss_weight", split_by_output(settings.loss_weight), outputs)
    with_own_loss = {o.ports[0].index for o in objectives if len(o.ports) == 1}
    if unusable := weights.keys() - with_own_loss:
        name = outputs[min(unusable)][0]
        raise SettingsError(f"--loss-weight: the output '{name}' has no loss of its own")
    weighted = [replace(o, weight=weights.get(o.ports[0].index, 1.0)) for o in objectives]
    if not any(objective.weight for objective in weighted):
        raise SettingsError("--loss-weight: every loss has the weight 0")
    return weighted


def _require_options_used(
    context: TaskContext,
    objectives: Sequence[Objective],
    named_losses: Mapping[int, LossChoice],
    outputs: _NamesByTensor,
) -> None:
    """Refuse options that none of the objectives has used, instead of ignoring them."""
    settings = context.settings
    with_loss = {port.index for objective in objectives for port in objective.ports}
    if unused := named_losses.keys() - with_loss:
        raise SettingsError(f"--loss: the output '{outputs[min(unused)][0]}' has no target")
    for objective in objectives:
        if settings.task and objective.task_name != settings.task:
            actual = objective.task_name or "a function"
            raise SettingsError(f"--task is {settings.task}, but the targets are for {actual}")
    if settings.ignore_label is not None and not any(o.loss.ignores_targets for o in objectives):
        raise SettingsError("--ignore-label needs a built-in loss over classes or single values")
    labels = context.class_names
    if labels and not any(list(objective.class_names) == labels for objective in objectives):
        counts = [objective.class_count for objective in objectives if objective.class_count]
        raise make_label_count_error(labels, counts)

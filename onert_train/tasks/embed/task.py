"""The embedding task."""

from collections.abc import Sequence

from ...analysis.heads import ends_in_features, find_classifier_features
from ...data.columns import Column
from ...data.labels import find_class_names
from ...data.ports import squeeze_shape
from ...data.tabular.pairs import LinkedPairColumn, ScoredPairColumn
from ...errors import DataError, ModelError, SettingsError
from ...graph.ir import format_shape
from ...settings import SELF_TEACHER, BatchLoss
from ...transforms.head.remove import remove_head
from ..base import HeadChange, TaskContext
from ..defaults import TaskDefaults
from ..losses.base import Loss
from ..losses.custom import BatchFunctionLoss
from ..objective import FedObjective, Feeds, Objective, target_field
from ..outputs.description import OutputInfo
from ..prediction import Postprocessor, PredictionIO
from ..standard import StandardTask
from .losses import CosentLoss, SimilarityLoss, SupervisedContrastiveLoss
from .metrics import EqualErrorRate, PairCorrelation, RecallAt1
from .objectives import IdentityObjective, PairObjective, list_identities

_MIN_BATCH_SIZE = 6  # A smaller batch holds little more than one identity.


class EmbedTask(StandardTask):
    """Trains a vector whose cosine similarity says whether two samples belong together."""

    name = "embed"
    defaults = TaskDefaults(batch_size=64)
    is_per_output = False
    takes_batch_loss = True
    unsupported_options = ("num_classes", "add_classes", "ignore_label", "head_first")
    unsupported_reason = "does not go with --task embed, which has no classes"

    def matches(self, context: TaskContext) -> bool:
        """Match pairs too, and an evaluation of labelled samples by a model without a head."""
        settings = context.settings
        if settings.task or not context.may_open_data:
            return super().matches(context)
        targets = context.dataset.first_target
        if isinstance(targets, LinkedPairColumn | ScoredPairColumn):
            return True
        if context.purpose == "train" or settings.loss or settings.loss_at or targets is None:
            return False
        output, *others = context.state.graph.outputs
        has_names = targets.has_values and bool(find_class_names(targets))
        return has_names and not others and ends_in_features(context.state, output)

    def check(self, context: TaskContext) -> None:
        super().check(context)
        settings = context.settings
        if settings.loss and not isinstance(settings.loss, BatchLoss):
            raise SettingsError("an embedding has its own loss; only a BatchLoss can replace it")
        if context.purpose != "train":
            return
        if settings.teacher == SELF_TEACHER and self.removes_head(context):
            raise SettingsError(
                "--teacher self needs a model without a head. Remove that first, with --task embed "
                "--epochs 0"
            )
        if not settings.shuffle:
            raise SettingsError("--no-shuffle does not go with batches that balance the identities")
        if (settings.batch_size or _MIN_BATCH_SIZE) < _MIN_BATCH_SIZE:
            raise SettingsError(f"an embedding needs a --batch-size of {_MIN_BATCH_SIZE} or more")

    def removes_head(self, context: TaskContext) -> bool:
        return not context.settings.loss_at and bool(find_classifier_features(context.state))

    def adapt_head(self, context: TaskContext) -> HeadChange:
        """Remove a classifier's head, so that the features before it are the output."""
        self.check(context)
        features = find_classifier_features(context.state)
        if features is None or context.settings.loss_at:
            return HeadChange(context.state)
        state = remove_head(context.state, features)
        size = state.report.shapes[state.graph.outputs[0]][-1]
        context.notifier.info(
            f"The classifier's head is removed. Its {size:,} inputs are the output."
        )
        return HeadChange(state)

    def find_loss_tensors(self, context: TaskContext) -> Sequence[int]:
        """Return the model's one vector. A classifier is evaluated by the input of its head."""
        state = context.state
        if not context.settings.loss_at and (features := find_classifier_features(state)):
            return [features]
        tensors = state.find_loss_tensors(context.settings.loss_at)
        state.require_runnable(tensors)
        shapes = [state.report.shapes[index] for index in tensors]
        vectors = [
            index
            for index, shape in zip(tensors, shapes, strict=True)
            if len(squeeze_shape(shape[1:] or shape)) == 1
        ]
        if len(vectors) != 1:
            raise ModelError(
                f"an embedding is one vector for each sample, but {state.name} outputs "
                f"{' and '.join(map(format_shape, shapes))}; name a vector with --loss-at"
            )
        return vectors

    def make_objectives(
        self, context: TaskContext, outputs: Sequence[OutputInfo], inputs: Feeds
    ) -> Sequence[FedObjective]:
        (output,) = outputs
        if output.targets is None:
            raise DataError("--task embed needs --data with identities or pairs")
        objective = _make_objective(context, output, output.targets)
        return [(objective, {objective.fields[0]: objective.make_feed(output.targets, inputs)})]

    def make_postprocessor(self, context: TaskContext, io: PredictionIO) -> Postprocessor | None:
        """Leave the vectors as they are, after making sure that they are not class scores."""
        if self.removes_head(context):
            raise SettingsError(
                f"{context.state.name} is a classifier. Train it with --task embed first; with "
                "--epochs 0, that only removes its head"
            )
        return None


def _make_objective(context: TaskContext, output: OutputInfo, targets: Column) -> Objective:
    port = output.port
    if isinstance(targets, ScoredPairColumn):
        return PairObjective(
            name=port.name,
            ports=[port],
            fields=[target_field(port)],
            loss=_choose_loss(output, CosentLoss()),
            evaluation_metrics=[PairCorrelation()],
        )
    return IdentityObjective(
        name=port.name,
        ports=[port],
        fields=[target_field(port)],
        loss=_choose_loss(output, SupervisedContrastiveLoss()),
        evaluation_metrics=[RecallAt1(), EqualErrorRate()],
        identity_names=_collect_identities(context, targets),
    )


def _choose_loss(output: OutputInfo, default: SimilarityLoss) -> Loss:
    if isinstance(output.loss, BatchLoss):
        return BatchFunctionLoss(output.loss, default.evaluation_batch_size)
    return default


def _collect_identities(context: TaskContext, targets: Column) -> list[str]:
    """Return the identities of both splits. Say so if a run will measure none that is new."""
    names = list_identities(targets)
    validation = context.dataset.validation_for(context.settings)
    held_out: list[str] = []
    labels = validation.first_target if validation else None
    if labels is not None and not isinstance(labels, ScoredPairColumn):
        held_out = list_identities(labels)
    is_training = context.purpose == "train" and context.settings.epochs != 0
    if is_training and not context.settings.validation_split and set(held_out) <= set(names):
        context.notifier.info(
            "The metrics are for identities that the model trains on. To measure it on new ones, "
            "give --validation-split 0.2."
        )
    return list(dict.fromkeys([*names, *held_out]))


TASK = EmbedTask()

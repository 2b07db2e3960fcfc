"""Binds the language modelling task to a model and a dataset.

Binding tokenizes the dataset and sets up the loss. A `Sampler` holds the sequences, with a feed (a
batch reader) for each of the model's inputs and targets.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from ...analysis.model_info import ModelInfo
from ...data.dataset import Dataset
from ...data.sampler import Sampler, count_samples
from ...data.text.chat_format import ChatFormat, read_chat_format
from ...data.text.sequences import SequenceColumn
from ...errors import DataError
from ...graph.ops.base import get_op_def
from ...graph.ops.lm_head import TokenLossWeights
from ...graph.traversal import operations_for
from ...settings import Settings, split_by_output
from ...state import ModelState
from ..base import TaskContext
from ..bound_task import BoundTask
from ..distillation.teacher import LABELS, TEACHER, Teacher, get_loss_weight
from ..generation import CheckedAnswer, GenerationExample
from ..objective import Objective, target_field
from ..scoring.scoring import Scoring
from ..standard import announce_smoke_run
from .answers import check_answers
from .defaults import choose_language_settings
from .examples import compare_answers
from .lm_head import NextTokenLoss, Perplexity, TokenScoring, get_sequences
from .runner import require_causal
from .sequences import make_random_sequences, tokenize_dataset
from .signature import LanguageSignature, find_language_signature
from .teacher_logits import TopKTeacherLogits

_MAX_SMOKE_SEQUENCES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class BoundLanguageTask(BoundTask):
    """A bound task that feeds the model token sequences in place of the dataset's columns."""

    model: ModelInfo
    signature: LanguageSignature
    tokenize: Callable[[Dataset], SequenceColumn]
    teacher_logits: TopKTeacherLogits | None = None
    # This task without its teacher, if the loss includes the next-token cross-entropy too.
    supervised: "BoundLanguageTask | None" = None

    defers_lora_merge: ClassVar[bool] = True

    @property
    def evaluation_task(self) -> BoundTask:
        return self.supervised or self

    def bind_dataset(self, dataset: Dataset) -> Sampler:
        return self.make_sampler(self.tokenize(dataset), dataset)

    def make_sampler(self, sequences: SequenceColumn, dataset: Dataset) -> Sampler:
        """Return the sequences of a dataset as the model's inputs and next-token targets."""
        feeds = self.signature.make_feeds(sequences)
        if self.teacher_logits:
            target_shape = feeds[target_field(self.signature.logits)].shape
            feeds |= self.teacher_logits.make_feeds(sequences, target_shape)
        weights = None
        if dataset.sample_weights is not None:
            if sequences.sample_rows is None:
                raise DataError("--sample-weights is for chats, since plain texts are joined")
            # This raises an error unless there is one weight per sample.
            count_samples([dataset.inputs[0].column, dataset.sample_weights])
            weights = dataset.sample_weights.read(sequences.sample_rows)
            weights = weights.reshape(-1).astype(np.float64)
        return Sampler(feeds, np.arange(len(sequences)), weights)

    def with_teacher(
        self, teacher: Teacher, has_answers: bool, settings: Settings
    ) -> "BoundLanguageTask":
        """Return this task with the KL divergence from a teacher added to its loss.

        The answers in chats are learned as well. Plain text is only input for both models, unless
        `--loss-weight` names the labels or the model is its own teacher.
        """
        uses_labels = (
            has_answers or teacher.is_self or LABELS in split_by_output(settings.loss_weight)
        )
        label_weight = get_loss_weight(LABELS, settings) if uses_labels else 0.0
        loss = NextTokenLoss(TokenLossWeights(label_weight, get_loss_weight(TEACHER, settings)))
        logits = TopKTeacherLogits(teacher.model, self.signature, settings)
        (objective,) = self.objectives
        return replace(
            self,
            objectives=[replace(objective, fields=[*objective.fields, *logits.fields], loss=loss)],
            teacher_logits=logits,
            supervised=self if label_weight else None,
        )

    def count_runs_per_sample(self, sampler: Sampler) -> float:
        """Return the mean sequence length for a KV-cache decoder, which runs per token, or 1."""
        return get_sequences(sampler).mean_length if self.ports.decoder else 1

    def count_predictions_per_sample(self, sampler: Sampler) -> float:
        return float(get_sequences(sampler).target_counts.mean())

    def make_scoring(self, top_k: int | None = None, **options: bool) -> Scoring:
        return TokenScoring(self.ports, self.objectives[0], top_k, **options)

    def choose_settings(self, sampler: Sampler, settings: Settings) -> dict[str, Any]:
        sequences = None if self.is_synthetic else get_sequences(sampler)
        return choose_language_settings(self.model, sequences, settings)

    def iterate_answers(
        self, dataset: Dataset, sampler: Sampler, settings: Settings, in_full: bool
    ) -> Iterator[CheckedAnswer]:
        return check_answers(self.model, dataset, sampler, settings, in_full)

    def generate_examples(
        self,
        before: ModelState,
        after: ModelState,
        dataset: Dataset,
        sampler: Sampler,
        settings: Settings,
    ) -> list[GenerationExample]:
        return compare_answers(before, after, dataset, sampler, settings)


def bind_language_model(context: TaskContext) -> tuple[BoundLanguageTask, SequenceColumn]:
    """Return the task without a teacher, and the dataset's token sequences."""
    state = context.state
    settings = context.settings
    options = context.dataset.options
    signature = find_language_signature(context.model)
    if options.labels is not None or options.has_scaling:
        raise DataError("a language model takes neither --labels nor an input range")
    notifier = context.notifier

    @cache
    def load_chat_format() -> ChatFormat:
        chat_format = read_chat_format(
            state.name, state.bundle, options.tokenizer, signature.vocab_size
        )
        chat_format.inspect(notifier)
        return chat_format

    tokenize = partial(
        tokenize_dataset,
        signature=signature,
        load_chat_format=load_chat_format,
        sequence_length=options.sequence_length,
        ignore_label=settings.ignore_label,
    )
    if count := context.synthetic_samples:
        if settings.batch_size is None:
            count = min(count, _MAX_SMOKE_SEQUENCES)
        announce_smoke_run(count, notifier)
        sequences = make_random_sequences(signature, count, settings.seed, options.sequence_length)
    else:
        sequences = tokenize(context.dataset)
    load_chat_format.cache_clear()  # A tokenizer takes much memory, and training needs none.
    require_causal(state, signature, settings)

    ports = signature.make_ports(sequences.max_length)
    uses_lora = settings.lora_rank != 0 and not settings.train_bias_only
    objective = Objective(
        name=signature.logits.name,
        task_name="language",
        ports=ports.outputs,
        fields=[target_field(signature.logits)],
        loss=NextTokenLoss(TokenLossWeights()),
        metrics=[Perplexity()],
        # An adapter on the LM head would be larger than any other, and slow to merge.
        frozen_operators=_find_lm_head(state, signature) if uses_lora else (),
    )
    task = BoundLanguageTask(
        ports=ports,
        objectives=[objective],
        is_synthetic=bool(count),
        model=context.model,
        signature=signature,
        tokenize=tokenize,
    )
    return task, sequences


def _find_lm_head(state: ModelState, signature: LanguageSignature) -> list[int]:
    """Return the last operator with weights before the logits, or nothing if there is none."""
    operations = operations_for(state.graph, [signature.logits.index])
    layers = [operation.index for operation in operations if get_op_def(operation).has_weights]
    return layers[-1:]

"""The language modelling task, which `--task language` selects."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...analysis.model_info import ModelInfo
from ...data.base import DataKind
from ...data.sampler import Sampler
from ...errors import SettingsError
from ...graph.decoder import has_kv_cache
from ...settings import Settings
from ..base import HeadChange, Task, TaskContext
from ..bound_task import BoundTask
from ..distillation.teacher import Teacher, strip_teacher_weights
from ..generation import TextGenerator
from ..prediction import PredictionBatch, Predictions
from .answers import answer_prompts, find_prompts
from .binding import bind_language_model
from .generator import Generator
from .lm_head import NextTokenLoss
from .runner import LogitsRunner
from .sequences import find_corpus, read_token_ids
from .signature import find_language_signature


class CausalLMTask(Task):
    """Next-token prediction. With a teacher, the loss also matches the teacher's top tokens."""

    name = "language"
    loss_unit = "token"
    prediction_data_kind = "prompts"
    unsupported_options = (
        "loss_weight",
        "loss_at",
        "num_classes",
        "add_classes",
        "class_weights",
        "label_smoothing",
        "state",
    )
    unsupported_reason = "is not for a language model, which learns the next token"

    def __init__(self, teacher: Teacher | None = None) -> None:
        self._teacher = teacher

    def choose_data_kind(
        self, model: ModelInfo, settings: Settings, input_kind: DataKind
    ) -> DataKind:
        """Return "corpus" (texts and chats), unless the model is to become a classifier.

        For any model but a language model, or under another `--task`, it is None.
        """
        if settings.task:
            return "corpus" if settings.task == self.name else None
        gets_classifier_head = settings.num_classes or model.state.new_head
        return "corpus" if not gets_classifier_head and model.is_language_model else None

    def matches(self, context: TaskContext) -> bool:
        """Match a model with a KV cache, or a language model without one that is given text.

        With arrays of targets, a model without a cache is a classifier of each position.
        """
        state = context.state
        settings = context.settings
        if settings.task:
            return settings.task == self.name
        if has_kv_cache(state.graph):
            return context.dataset.input_count <= 1
        if settings.num_classes or state.new_head:
            return False
        if state.report.list_unsupported(state.graph, state.graph.outputs):
            return False
        return context.model.is_language_model and find_corpus(context.dataset) is not None

    def check(self, context: TaskContext) -> None:
        settings = strip_teacher_weights(context.settings) if self._teacher else context.settings
        super().check(replace(context, settings=settings))
        if settings.head_first:
            raise SettingsError(f"--head-first {self.unsupported_reason}")
        if settings.loss not in (None, NextTokenLoss.name):
            raise SettingsError(f"--loss {self.unsupported_reason}")

    def adapt_head(self, context: TaskContext) -> HeadChange:
        return HeadChange(context.state)

    def distilled_by(self, teacher: Teacher) -> Task:
        """Use only the teacher's top tokens, since its full logits would not fit in memory."""
        return CausalLMTask(teacher)

    def bind(self, context: TaskContext) -> tuple[BoundTask, Sampler]:
        self.check(context)
        task, sequences = bind_language_model(context)
        if self._teacher:
            task = task.with_teacher(self._teacher, sequences.has_answers, context.settings)
        return task, task.make_sampler(sequences, context.dataset)

    def matches_prediction(self, context: TaskContext) -> bool:
        return self.matches(context)

    def predict_batches(self, context: TaskContext) -> Iterator[PredictionBatch] | None:
        """Yield the answer to each prompt or, for a row of token ids, its logits by position."""
        if (prompts := find_prompts(context.dataset)) is not None:
            return answer_prompts(context, prompts)
        signature = find_language_signature(context.model)
        runner = LogitsRunner(context.state, signature, context.settings)
        rows = read_token_ids(context.dataset, signature)
        return (
            PredictionBatch(Predictions([runner.compute_all_logits(ids)[None]]), row, len(rows))
            for row, ids in enumerate(rows)
        )

    def make_generator(
        self, model: ModelInfo, tokenizer: Path | None, settings: Settings
    ) -> TextGenerator:
        return Generator(model, tokenizer, settings)


TASK = CausalLMTask()

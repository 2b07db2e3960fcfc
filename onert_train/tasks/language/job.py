"""The task of a language model, and how it trains where the user has not said."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np

from ...data.columns import Notify
from ...data.dialect import Dialect, read_dialect
from ...data.given import Data, contents_of, request_of
from ...data.ports import Port
from ...data.sequences import Sequences
from ...data.source import Source, count_samples
from ...edits.parameters import take_census
from ...edits.trainable import adapter_shape
from ...errors import DataError, SettingsError
from ...graph.decoder import has_caches
from ...graph.ops import rule_of
from ...graph.ops.next_tokens import Mix
from ...graph.storage import has_whole_rows, real_values, rows_of
from ...graph.structure import operations_for
from ...settings import Settings, TaskName, Usual, by_output, flag
from ...state import ModelState
from ..objective import Objective, target_field
from ..scoring import Scoring
from ..task import Task
from ..teaching.teacher import LABELS, TEACHER, Teacher, for_labels, weight_of
from .form import Form, form_of, is_language_model
from .reading import require_causal
from .samples import corpus_in, drawn_sequences, sequences_of
from .tails import NextTokenLoss, Perplexity, TokenScoring, sequences_of_source
from .tutoring import FIELDS, Tutor

_RANK, _TOKENS_A_STEP, _BATCHES = 8, 1024, (4, 8)
_FEWEST_STEPS, _STEPS_FOR_ONE_EPOCH, _MOST_EPOCHS = 40, 400, 2
_RATE, _HIGHEST_RATE, _WHOLE_WEIGHTS_SHARE, _WARMUP = 0.015, 5e-3, 0.05, 5
_NOT_FOR_THIS_JOB = (
    "loss_weight",
    "loss_at",
    "num_classes",
    "add_classes",
    "class_weights",
    "label_smoothing",
    "state",
    "head_first",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class NextTokens(Objective):
    job: ClassVar[TaskName] = "language"


@dataclass(frozen=True, eq=False)
class LanguageTask(Task):
    form: Form = field(kw_only=True)
    read: Callable[[Data], Sequences] = field(kw_only=True)
    adapter_rate: Callable[[], float] = field(kw_only=True)

    tutor: Tutor | None = field(kw_only=True, default=None)
    labelled: "LanguageTask | None" = field(kw_only=True, default=None)

    merges_late: ClassVar[bool] = True

    @property
    def judging(self) -> Task:
        return self.labelled or self

    @property
    def scaling(self) -> dict[str, object]:
        return {}

    @property
    def unexplained_input(self) -> Port | None:
        return None

    def remembered_by(self, state: ModelState) -> ModelState:
        return state

    def bind(self, data: Data) -> Source:
        return self.source_of(self.read(data), data)

    def source_of(self, sequences: Sequences, data: Data) -> Source:
        feeds, weights = self.form.feeds(sequences), None
        if self.tutor:
            feeds |= self.tutor.feeds(sequences, feeds[self.objectives[0].fields[0]].shape)
        if (given := contents_of(data).sample_weights) is not None:
            if sequences.owners is None:
                raise DataError("--sample-weights is for chats, since plain texts are joined")
            count_samples([contents_of(data).inputs[0].column, given])
            weights = given.read(sequences.owners).reshape(-1).astype(np.float64)
        return Source(feeds, np.arange(len(sequences)), weights)

    def taught_by(self, teacher: Teacher, has_answers: bool, settings: Settings) -> "LanguageTask":
        """Plain text has no answers of its own, unless the teacher is only against forgetting."""
        stated = LABELS in by_output(settings.loss_weight)
        own = weight_of(LABELS, settings) * (has_answers or teacher.is_self or stated)
        loss, (plain,) = NextTokenLoss(Mix(own, weight_of(TEACHER, settings))), self.objectives
        return replace(
            self,
            objectives=[replace(plain, fields=[*plain.fields, *FIELDS], loss=loss)],
            tutor=Tutor(teacher.state, self.form.vocabulary, settings),
            labelled=self if own else None,
        )

    def runs_of(self, source: Source) -> float:
        return sequences_of_source(source).mean_length if self.ports.decoder else 1

    def figures_per_sample(self, source: Source) -> float:
        return float(sequences_of_source(source).counts.mean())

    def scoring(self, top_k: int | None = None, **more: bool) -> Scoring:
        if more.get("reviews"):
            raise SettingsError(
                "--mistakes is not for a language model; `generate` shows its answers"
            )
        return TokenScoring(self.ports, self.objectives[0], top_k, **more)

    def own_settings(self, source: Source, settings: Settings) -> dict[str, Any]:
        chosen = dict[str, Any]()
        if settings.lora_rank is None and not settings.train_bias_only:
            chosen["lora_rank"] = _RANK
        if self.is_synthetic:
            return chosen
        if isinstance(settings.batch_size, Usual):
            chosen["batch_size"] = int(
                np.clip(_TOKENS_A_STEP // sequences_of_source(source).mean_length, *_BATCHES)
            )
        steps = math.ceil(len(source) / chosen.get("batch_size", settings.batch_size))
        if isinstance(settings.epochs, Usual):
            usual = 1 if steps >= _STEPS_FOR_ONE_EPOCH else _MOST_EPOCHS
            chosen["epochs"] = max(usual, math.ceil(_FEWEST_STEPS / steps))
        if settings.learning_rate is None and settings.epochs:
            rate = self.adapter_rate()
            rank = chosen.get("lora_rank", settings.lora_rank)
            rate *= math.sqrt(_RANK / max(rank, _RANK)) if rank else _WHOLE_WEIGHTS_SHARE
            recipe = {
                "learning_rate": float(f"{rate:.0e}"),
                "schedule": "cosine",
                "warmup": _WARMUP,
                "clip_norm": 1.0,
            }
            chosen |= {
                name: value for name, value in recipe.items() if getattr(settings, name) is None
            }
        return chosen


def claims(state: ModelState, data: Data, settings: Settings) -> bool:
    """A whole-sequence model with arrays of targets is a classifier of each position."""
    if settings.task:
        return settings.task == "language"
    if has_caches(state.graph):
        return request_of(data).input_count <= 1
    is_open = not (
        settings.num_classes
        or state.new_head
        or state.survey.blocking(state.graph, state.graph.outputs)
    )
    return is_open and is_language_model(state) and corpus_in(data) is not None


def task_of(
    state: ModelState,
    data: Data,
    settings: Settings,
    notify: Notify,
    synthetic_samples: int,
    teacher: Teacher | None,
) -> tuple[Task, Source]:
    own = for_labels(settings) if teacher else settings
    given = [flag(name) for name in _NOT_FOR_THIS_JOB if getattr(own, name)]
    given += ["--loss"] * (settings.loss not in (None, NextTokenLoss.name))
    if given:
        raise SettingsError(f"{given[0]} is not for a language model, which learns the next token")
    form, request = form_of(state), request_of(data)
    if request.labels is not None or request.mean is not None or request.std is not None:
        raise DataError("a language model takes neither --labels nor an input range")

    @cache
    def dialect() -> Dialect:
        found = read_dialect(state.name, state.bundle, request.tokenizer, form.vocabulary)
        found.inspect(notify)
        return found

    read = partial(
        sequences_of,
        form=form,
        dialect=dialect,
        wanted=request.sequence_length,
        ignored=settings.ignore_label,
    )
    if (
        count := min(synthetic_samples, 2 * _BATCHES[0])
        if isinstance(settings.batch_size, Usual)
        else synthetic_samples
    ):
        notify(f"No data was given: this is a smoke run on {count} synthetic samples.")
    sequences = (
        drawn_sequences(form, count, settings.seed, request.sequence_length)
        if count
        else read(data)
    )
    dialect.cache_clear()  # A tokenizer is large.
    require_causal(state, form, settings)
    ports = form.fitted_to(sequences.longest).ports
    objective = NextTokens(
        name=form.logits.name,
        ports=ports.outputs,
        fields=[target_field(form.logits)],
        loss=NextTokenLoss(Mix()),
        metrics=[Perplexity()],
        fixed=()
        if settings.lora_rank == 0 or settings.train_bias_only
        else _output_layer(state, form),
    )
    task = LanguageTask(
        ports,
        None,
        [objective],
        {},
        bool(count),
        form=form,
        read=read,
        adapter_rate=partial(_adapter_rate, state),
    )
    if teacher:
        task = task.taught_by(teacher, sequences.has_answers, settings)
    return task, task.source_of(sequences, data)


def _output_layer(state: ModelState, form: Form) -> list[int]:
    """It gets no adapter, which would be larger than any other and slow to merge."""
    operations = operations_for(state.graph, [form.logits.index])
    return [operation.index for operation in operations if rule_of(operation).has_weights][-1:]


def _adapter_rate(state: ModelState) -> float:
    """Under Adam, an adapter's effect grows with the rate squared and with the layer's width.

    That is to be seen against the length of the rows of weights beside it.
    """
    tensors, rates = state.graph.tensors, []
    for parameter in take_census(state.graph).parameters:
        tensor = tensors[parameter.tensor]
        if adapter_shape(tensor.shape, parameter.role) and has_whole_rows(tensor):
            rows = real_values(rows_of(tensor, slice(16)))
            length = np.linalg.norm(rows) / math.sqrt(len(rows))
            rates.append(_RATE * math.sqrt(length / rows[0].size))
    return min(_HIGHEST_RATE, float(np.median(rates or [0]))) or _HIGHEST_RATE

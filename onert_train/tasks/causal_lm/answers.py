"""Generates a language model's answers to a dataset, for `predict` and for the exact match."""

from collections.abc import Iterator, Sequence

from ...analysis.model_info import ModelInfo
from ...data.dataset import Dataset
from ...data.sampler import Sampler
from ...data.text.chats import Chat, get_tools, parse_prompt
from ...data.text.corpus import Corpus, make_corpus
from ...data.text.labelled_texts import TextColumn
from ...errors import DataError, SettingsError
from ...settings import Settings
from ..base import TaskContext
from ..generation import CheckedAnswer, Sampling
from ..prediction import Prediction, PredictionBatch, PredictionFormat, Predictions
from .generator import Generator
from .lm_head import get_sequences
from .sequences import find_corpus

_SHOWN_CHARACTERS = 80  # How much of a wrong answer is generated after it has gone wrong.
_SPARE_TOKENS = 32


def check_answers(
    model: ModelInfo, dataset: Dataset, sampler: Sampler, settings: Settings, in_full: bool
) -> Iterator[CheckedAnswer]:
    """Yield the greedy answer to each chat, up to its last reply. Tool calls are left out."""
    corpus = find_corpus(dataset)
    sequences = get_sequences(sampler)
    if corpus is None or not sequences.has_answers:
        return
    generator = Generator(model, dataset.options.tokenizer, settings)
    document_by_location = {location: row for row, location in enumerate(corpus.locations)}
    # A chat may be several sequences. The last one has its last reply.
    positions = {sampler.locate(row): position for position, row in enumerate(sampler.rows)}
    for location, position in positions.items():
        if location not in document_by_location:  # Packed plain text.
            continue
        chat = corpus.documents[document_by_location[location]]
        assert not isinstance(chat, str)
        reply = max(i for i, message in enumerate(chat) if message["role"] == "assistant")
        if chat[reply].get("tool_calls"):
            continue
        expected = chat[reply]["content"]
        # A token has at least one byte.
        sampling = Sampling(len(expected.encode(errors="ignore")) + _SPARE_TOKENS)
        pieces = generator.generate(Chat(chat[:reply], get_tools(chat)), sampling)
        found = _read_until_wrong(pieces, expected, _SHOWN_CHARACTERS if in_full else 0)
        yield CheckedAnswer(position, chat[reply - 1]["content"], expected, found)


def _read_until_wrong(pieces: Iterator[str], expected: str, extra_characters: int) -> str:
    """Join an answer's pieces. A wrong one is cut off that far after its first difference."""
    text = ""
    right_length = 0
    for piece in pieces:
        text += piece
        if expected.strip().startswith(text.strip()):
            right_length = len(text)
        elif len(text) > right_length + extra_characters:
            return f"{text} ..."
    return text


class AnswerFormat(PredictionFormat):
    """Shows a generated answer, which is the label of a sample's only prediction."""

    task_name = "language"
    screen_columns = ("Answer",)
    file_columns = ("answer",)

    def make_screen_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[str | float]]:
        return [[line] for line in predictions[0].label.split("\n")]

    def make_file_rows(self, predictions: Sequence[Prediction]) -> list[Sequence[object]]:
        return [[predictions[0].label]]


def find_prompts(dataset: Dataset) -> Corpus | None:
    """Return the dataset's prompts, or None if it has token ids."""
    column = dataset.inputs[0].column if dataset.inputs else None
    if isinstance(column, TextColumn):
        return make_corpus(column.texts, column.origin, are_prompts=True)
    if isinstance(column, Corpus):
        return column
    return None


def answer_prompts(context: TaskContext, prompts: Corpus) -> Iterator[PredictionBatch]:
    """Yield the greedy answer to each prompt."""
    if context.min_score is not None:
        raise SettingsError("--min-score is not for a language model")
    sampling = Sampling() if context.max_tokens is None else Sampling(context.max_tokens)
    generator = Generator(context.model, context.dataset.options.tokenizer, context.settings)
    generator.warn_of_tokenizer(context.notifier)
    context.dataset.report_left_out(context.notifier)
    cut_count = 0
    for row, document in enumerate(prompts.documents):
        chat = parse_prompt(document, None)
        try:
            answer = "".join(generator.generate(Chat(chat, get_tools(document)), sampling))
        except DataError as error:
            raise DataError(f"{prompts.locate(row)}: {error}") from None
        cut_count += bool(generator.cutoff_reason)
        predictions = Predictions()
        predictions.samples = [chat[-1]["content"]]
        predictions.answers = [[Prediction(answer, None)]]
        predictions.format = AnswerFormat()
        yield PredictionBatch(predictions, row, len(prompts))
    if cut_count:
        context.notifier.warn(
            f"{cut_count:,} of {len(prompts):,} answers are cut off by --max-tokens or by the "
            "model's context."
        )

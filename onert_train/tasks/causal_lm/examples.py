"""Generates a few answers with the model before and after training, to show when a run ends."""

from typing import NamedTuple

from ...analysis.model_info import ModelInfo
from ...data.dataset import Dataset
from ...data.sampler import Sampler
from ...data.text.chat_format import read_chat_format
from ...data.text.chats import Chat, get_tools
from ...runtime.memory import release_unused_memory
from ...settings import Settings
from ...state import ModelState
from ..generation import GenerationExample, Prompt, Sampling
from ..prediction import spread_positions
from .generator import Generator
from .sequences import find_corpus
from .signature import find_language_signature

_EXAMPLE_COUNT = 3
_MAX_ANSWER_TOKENS = 32
# The model continues a plain text from its first words, within these limits.
_MAX_PROMPT_WORDS = 8
_MAX_PROMPT_CHARACTERS = 200


class _Question(NamedTuple):
    """A prompt from the dataset, with the answer that the dataset has for it."""

    prompt: Prompt
    shown_prompt: str  # For a chat, only the last message.
    target: str  # Empty for plain text.


def compare_answers(
    before: ModelState, after: ModelState, dataset: Dataset, sampler: Sampler, settings: Settings
) -> list[GenerationExample]:
    """Return both models' answers to prompts from `sampler`: the validation data, if any."""
    questions = _choose_questions(dataset.validation_for(settings) or dataset, sampler)
    if not questions:
        return []
    release_unused_memory(after)
    vocab_size = find_language_signature(ModelInfo(after)).vocab_size
    chat_format = read_chat_format(after.name, after.bundle, dataset.options.tokenizer, vocab_size)

    def answer_all(state: ModelState) -> list[str]:
        generator = Generator(ModelInfo(state), chat_format, settings)
        answers = []
        for question in questions:
            is_raw = isinstance(question.prompt, str)
            text = "".join(
                generator.generate(question.prompt, Sampling(_MAX_ANSWER_TOKENS), is_raw)
            )
            answers.append(f"{text} ..." if generator.cutoff_reason else text)
        release_unused_memory(state)
        return answers

    rows = zip(questions, answer_all(before), answer_all(after), strict=True)
    return [
        GenerationExample(question.shown_prompt, question.target, answer_before, answer_after)
        for question, answer_before, answer_after in rows
    ]


def _choose_questions(dataset: Dataset, sampler: Sampler) -> list[_Question]:
    """Return questions from a few documents, spread evenly over the sampler."""
    corpus = find_corpus(dataset)
    if corpus is None:
        return []
    rows = sampler.rows[spread_positions(len(sampler), _EXAMPLE_COUNT)]
    locations = set(map(sampler.locate, rows))
    documents = [corpus.documents[i] for i, key in enumerate(corpus.locations) if key in locations]
    if not documents:  # Packed plain text cannot be traced back to its documents.
        documents = list(corpus.documents[:_EXAMPLE_COUNT])
    return [_make_question(document) for document in documents]


def _make_question(document: Prompt) -> _Question:
    """Return a text's first words, or a chat up to the assistant's first reply."""
    if isinstance(document, str):
        beginning = " ".join(document[:_MAX_PROMPT_CHARACTERS].split(" ")[:_MAX_PROMPT_WORDS])
        return _Question(beginning, beginning, "")
    reply = next(i for i in range(1, len(document)) if document[i]["role"] == "assistant")
    prompt = Chat(document[:reply], get_tools(document))
    return _Question(prompt, document[reply - 1]["content"], document[reply]["content"])

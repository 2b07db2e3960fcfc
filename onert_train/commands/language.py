"""The `generate` and `merge` commands, and the answers that a run ends with."""

import sys
from dataclasses import fields
from pathlib import Path

import click

from ..console.chat_view import Shown, show_answers, stream
from ..console.screen import Screen
from ..data.dialect import read_dialect
from ..data.given import Data, held_out_part, request_of
from ..data.source import Source
from ..edits.export import check_savable
from ..errors import SettingsError
from ..files import require_apart
from ..model import state_of
from ..runtime.memory import tidy
from ..settings import Settings
from ..state import ModelState
from ..tasks.answers import spread
from ..tasks.language.form import form_of
from ..tasks.language.generating import Sampling, Speaker
from ..tasks.language.samples import corpus_in
from ..training.problem import Problem
from .arguments import Options, make_settings, open_model

_SHOWN, _SHOWN_TOKENS, _LEADING_WORDS = 3, 32, 8


def generate(options: Options) -> None:
    try:
        sampling = Sampling(
            **{f.name: options[f.name] for f in fields(Sampling) if f.name in options}
        )
    except SettingsError as error:
        raise click.UsageError(str(error)) from None
    if "prompt" not in options and sys.stdin.isatty():
        raise click.UsageError("Give the text with --prompt, or on standard input.")
    if options.get("raw") and "system" in options:
        raise click.UsageError("--raw and --system exclude each other.")
    model, screen = open_model(options), Screen(stderr=True)
    tokenizer = Path(options["tokenizer"]) if "tokenizer" in options else None
    speaker = Speaker(state_of(model), tokenizer, make_settings(model, options))
    speaker.dialect.inspect(screen.note)
    prompt = options["prompt"] if "prompt" in options else sys.stdin.read().removesuffix("\n")
    if not (prompt or options.get("raw")):
        raise click.UsageError("The prompt is empty.")
    if "system" in options:
        prompt = [
            {"role": "system", "content": options["system"]},
            {"role": "user", "content": prompt},
        ]
    stream(speaker.answer(prompt, sampling, bool(options.get("raw"))))
    if speaker.ending:
        screen.note(f"The answer is cut off: {speaker.ending}.")


def merge(options: Options) -> None:
    if "output" not in options:
        raise click.UsageError("Give the file to write with -o.")
    model = open_model({"model": options["model"]})
    require_apart([options["output"]], [options["adapter"]])
    check_savable(state_of(model), options["output"])
    model.apply_adapter(options["adapter"])
    model.save(options["output"])
    Screen().line(f"Wrote {options['output']}", "green")


def _prompts(data: Data, source: Source) -> list[Shown]:
    """Of chats in the source, or else the first words of texts."""
    corpus = corpus_in(data)
    items = corpus.items if corpus else {}
    places = dict.fromkeys(map(source.locate, source.rows[spread(len(source), _SHOWN)]))
    found = []
    for item in [items[place] for place in places if place in items] or list(items.values())[
        :_SHOWN
    ]:
        if isinstance(item, str):
            text = " ".join(item[:200].split(" ")[:_LEADING_WORDS])
            found.append(Shown(text, text, ""))
        else:
            turn = next(n for n, message in enumerate(item) if n and message["role"] == "assistant")
            found.append(Shown(item[:turn], item[turn - 1]["content"], item[turn]["content"]))
    return found


def show_before_and_after(
    screen: Screen, problem: Problem, after: ModelState, data: Data, settings: Settings
) -> None:
    held_out = held_out_part(data, settings)
    prompts = _prompts(held_out or data, problem.validation or problem.training)
    if not prompts:
        return
    tidy(after)
    form, sampling = form_of(after), Sampling(_SHOWN_TOKENS)
    dialect = read_dialect(after.name, after.bundle, request_of(data).tokenizer, form.vocabulary)

    def answers_of(state: ModelState) -> list[str]:
        speaker = Speaker(state, dialect, settings)
        texts = (
            "".join(speaker.answer(p.prompt, sampling, isinstance(p.prompt, str))) for p in prompts
        )
        try:
            return [text + " ..." * bool(speaker.ending) for text in texts]
        finally:
            tidy(state)

    show_answers(screen, prompts, answers_of(problem.state), answers_of(after))

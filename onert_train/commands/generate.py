"""The commands for language models: `generate` and `merge`."""

import sys
from dataclasses import fields
from pathlib import Path

import click

from ..console.chat_view import print_stream
from ..console.screen import Screen
from ..data.tabular.json_records import parse_json
from ..data.text.chats import make_prompt
from ..data.text_files import read_text
from ..errors import SettingsError, WriteError
from ..files import check_inputs_not_overwritten
from ..messages import Notifier
from ..tasks.generation import Sampling
from ..tasks.selection import make_generator
from ..transforms import export
from ..transforms.lora.adapter_file import with_adapter
from .arguments import Options, make_settings, open_model


def run_generate(options: Options) -> None:
    """Print the model's answer to a prompt. Messages go to standard error."""
    sampling = _make_sampling(options)
    if sys.stdout is None:
        raise click.UsageError("Standard output is closed, so the answer has nowhere to go.")
    if "prompt" not in options and (sys.stdin is None or sys.stdin.isatty()):
        raise click.UsageError("Give the text with --prompt, or on standard input.")
    if options.get("raw") and options.keys() & {"system", "tools"}:
        raise click.UsageError("--raw takes neither --system nor --tools.")
    model = open_model(options)
    screen = Screen(stderr=True)
    tokenizer = Path(options["tokenizer"]) if "tokenizer" in options else None
    generator = make_generator(model.state, tokenizer, make_settings(model, options))
    generator.warn_of_tokenizer(Notifier(screen.note))
    prompt = options["prompt"] if "prompt" in options else _read_prompt()
    if not (prompt or options.get("raw")):
        raise click.UsageError("The prompt is empty.")
    if "system" in options:
        prompt = [
            {"role": "system", "content": options["system"]},
            {"role": "user", "content": prompt},
        ]
    if "tools" in options:
        path = Path(options["tools"])
        prompt = make_prompt(prompt, parse_json(read_text(path), path))
    try:
        print_stream(generator.generate(prompt, sampling, bool(options.get("raw"))))
    except BrokenPipeError:  # The reader has seen enough, which the command line handles.
        raise
    except OSError as error:
        raise WriteError(f"cannot write to standard output: {error.strerror}") from None
    if generator.cutoff_reason:
        screen.line(f"The answer is cut off: {generator.cutoff_reason}.")


def _read_prompt() -> str:
    try:
        return sys.stdin.read().removesuffix("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise click.UsageError(f"Cannot read the prompt from standard input ({error}).") from None


def _make_sampling(options: Options) -> Sampling:
    names = [field.name for field in fields(Sampling)]
    try:
        return Sampling(**{name: options[name] for name in names if name in options})
    except SettingsError as error:
        raise click.UsageError(str(error)) from None


def run_merge(options: Options) -> None:
    """Write the model with a saved LoRA adapter merged into its weights."""
    if "output" not in options:
        raise click.UsageError("Give the file to write with -o.")
    model = open_model({"model": options["model"]})
    check_inputs_not_overwritten([options["output"]], [options["adapter"]])
    export.check_savable(model.state, options["output"])
    export.save(with_adapter(model.state, options["adapter"]), options["output"])
    Screen().line(f"Wrote {options['output']}", "green")

"""The `new` command."""

from pathlib import Path

import click

from ..console.screen import Screen
from ..files import check_writable
from ..starters.registry import STARTERS, format_input_size, new
from .arguments import Options


def run_new(options: Options) -> None:
    """Write a starter model or, without a name, list them."""
    screen = Screen()
    if "name" not in options:
        _list_starters(screen)
        return
    if "output" not in options:
        raise click.UsageError("Give the file to write with -o, such as -o start.tflite.")
    path = options["output"]
    is_circle = Path(path).suffix.lower() in (".circle", ".zip") or path.endswith("/")
    if not path.endswith("/"):
        check_writable(path)
    model = new(
        options["name"],
        format="circle" if is_circle else "tflite",
        input_size=options.get("input_size"),
        weights=options.get("weights"),
    )
    model.save(path)
    screen.line(f"Wrote {path}", "green")
    screen.lines([f"To train it: onert-train {path} --data DATA --num-classes auto -o FILE"])


def _list_starters(screen: Screen) -> None:
    rows = [
        (
            name,
            starter.purpose,
            format_input_size(starter.input_size),
            f"{starter.megabytes:g} MB",
            starter.licence,
            starter.repository or "untrained",
        )
        for name, starter in STARTERS.items()
    ]
    screen.table(
        ["Name", "For", "Input size", ">File size", "Licence", "Source on Hugging Face"], rows
    )
    screen.line()
    screen.line("To write one: onert-train new NAME -o FILE")

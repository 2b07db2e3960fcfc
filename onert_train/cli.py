"""Private. The command line: parse, call the command, turn errors into exit codes.

Commands are imported when they run, so that `--help` does not wait for NumPy.
"""

import difflib
import gc
import importlib
import io
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import click

from . import __version__
from .commands import options as o
from .commands.parsing import GroupedCommand
from .errors import Error

_EXAMPLES = """\b
Examples:
  onert-train model.circle --epochs 3
  onert-train model.tflite --data arrays.npz -o trained.tflite
  onert-train model.tflite --data photos/ --num-classes auto -o mine.tflite
  onert-train ssd.tflite --data boxes/ --num-classes auto -o mine.tflite
  onert-train predict mine.tflite photo.jpg more_photos/
  onert-train model.tflite --data photos/ --quantize int8 -o small.tflite
  onert-train smollm2.litertlm --data chats.jsonl -o mine.litertlm
  onert-train generate mine.litertlm --prompt "How do I freeze my card?"
  onert-train check model.tflite

\b
Shell completion (for zsh or fish, replace bash):
  eval "$(_ONERT_TRAIN_COMPLETE=bash_source onert-train)"
"""


_ALIASES = {"evaluate": "eval", "help": "--help"}
_FIRST = ("data", "output", "num_classes", "epochs", "validation_split", "input_range", "quantize")


class _TrainByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = _ALIASES.get(args[0], args[0]) if args else "--help"
        if first in (*self.commands, "-h", "--help", "--version"):
            return super().parse_args(ctx, [first, *args[1:]] if args else [])
        if first.isalpha() and not Path(first).exists():
            close = difflib.get_close_matches(first, self.commands, 1, 0.7)
            listed = f"The commands are {', '.join(self.commands)}; a model alone is trained."
            hint = f"Did you mean '{close[0]}'?" if close else listed
            ctx.fail(f"No such command or file '{first}'. {hint}")
        return super().parse_args(ctx, ["train", *args])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {option.name: option for option in self.commands["train"].params}
        with formatter.section("What most runs need"):
            records = (options[name].get_help_record(ctx) for name in _FIRST)
            formatter.write_dl(list(filter(None, records)), col_max=24)
        formatter.write_paragraph()
        formatter.write_text("All options: onert-train train --help")
        self.format_commands(ctx, formatter)


cli = _TrainByDefault(
    "onert-train",
    help="Train the circle or TFLite file that you deploy. Without a command it trains.",
    epilog=_EXAMPLES,
    subcommand_metavar="[COMMAND] MODEL [OPTIONS]",
    options_metavar="",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_with_version = click.version_option(__version__, message="onert-train %(version)s")
_with_version(cli)


def _command(name: str, target: str, help: str, params: list[click.Parameter]) -> None:
    def callback(**options: Any) -> None:
        module, function = target.split(":")
        given = {key: value for key, value in options.items() if value is not None and value != ()}
        action = getattr(importlib.import_module(f".commands.{module}", __package__), function)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        action(given)

    epilog = _EXAMPLES if name == "train" else None
    command = GroupedCommand(
        name,
        callback=callback,
        params=[*params, *o.ENTRY * (name not in ("generate", "merge"))],
        help=help,
        epilog=epilog,
    )
    cli.add_command(_with_version(command))


_TRAINING = [*o.DATA, *o.WEIGHTING, *o.VALIDATION, *o.SAVING, *o.RESULTS, *o.TRAINING, *o.SELECTION]
_TRAINING += [
    *o.CLASSES,
    *o.TEACHING,
    *o.QUANTIZING,
    *o.OPTIMIZER,
    *o.LOSS,
    *o.LOSS_IN_TRAINING,
    *o.MACHINE,
    *o.SCALING,
    *o.UPSTREAM,
]
_PLANNING = [*o.SELECTION, *o.PLANNING, *o.LOSS, *o.SHAPE_INPUTS, *o.MACHINE]
_EVALUATING = [*o.DATA, *o.WEIGHTING, *o.LOSS, *o.TOP_K, *o.RESULTS, *o.BATCHING, *o.MACHINE]
_COMPARING = [p for p in o.DATA if p.name not in ("inputs", "targets", "labels")]
_PREDICTING = [*(p for p in o.DATA if p.name != "targets"), *o.PREDICTIONS, *o.BATCHING, *o.MACHINE]

_command(
    "train",
    "train:run",
    "Train. Without data, only test that it can.",
    [o.OPTIONAL_MODEL, *_TRAINING],
)
_command("dump", "inspect:dump", "List the graph.", [o.MODEL, *o.DUMP, *_PLANNING])
_command(
    "check",
    "inspect:check",
    "Say what trains, and check the gradients. With --teacher, compare two twins.",
    [o.MODEL, *_PLANNING, *o.TEACHING, *_COMPARING],
)
_command(
    "eval",
    "infer:evaluate",
    "Measure loss and metrics on data.",
    [o.MODEL, *_EVALUATING, *o.ADAPTING, *o.TEACHING],
)
_command(
    "predict",
    "infer:predict",
    "Say what the model finds in pictures, sounds or texts.",
    [o.MODEL, o.SAMPLES, *_PREDICTING],
)
_command(
    "generate",
    "language:generate",
    "Let a language model answer.",
    [o.MODEL, *o.GENERATING, *o.ADAPTING, *o.MACHINE],
)
_command(
    "merge",
    "language:merge",
    "Put a saved adapter into its language model.",
    [o.MODEL, o.ADAPTER, *o.MERGED],
)


def run(arguments: list[str] | None = None) -> int:
    """Returns the exit status."""
    try:
        # On Windows, click would take the pattern in --train 'block*' for one of files.
        status = cli.main(
            arguments, "onert-train", standalone_mode=False, windows_expand_args=False
        )
        return int(status or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return _fail("Interrupted.", 130)
    except (Error, OSError) as error:
        return _fail(f"Error: {error}", 1)
    except MemoryError:
        return _fail("Error: out of memory. Try --memory-budget, or train fewer layers.", 1)


def _fail(message: str, status: int) -> int:
    from .console.screen import inert

    # Ranks often fail alike; a moment's wait lets the first speak for all.
    if status == 1 and (cluster := _joined_cluster()) and cluster.rank:
        time.sleep(1)
        message = f"Rank {cluster.rank}: {message}"
    click.echo("\n".join(map(inert, message.split("\n"))), err=True)
    return status


def _joined_cluster() -> Any:
    if "mpi4py.MPI" not in sys.modules:
        return None
    return importlib.import_module(".training.cluster", __package__).get_cluster(True)


def main() -> None:
    gc.disable()  # Until the command is imported. Searching modules for garbage takes 0.1 s.
    warnings.filterwarnings("ignore", module="PIL")  # Of odd tags and large sizes, which we handle.
    # Apple's Accelerate reads this once. threadpoolctl cannot keep it from crowding the workers.
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in sys.stdin, sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            # On Windows, a pipe would have the code page of the locale.
            is_local = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
            stream.reconfigure(encoding="utf-8" if is_local else None, errors="backslashreplace")
    status = 1
    try:
        status = run()
    except Exception as error:  # A bug of ours. It must still end the other ranks.
        sys.excepthook(type(error), error, error.__traceback__)
    if status and (cluster := _joined_cluster()):
        time.sleep(0.3)  # mpiexec drops what it has not passed on by then.
        cluster.abort(status)
    sys.exit(status)

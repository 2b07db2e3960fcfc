"""The `onert-train` command: parses the arguments, runs a subcommand and sets the exit status.

A subcommand's module is imported only when it runs, so that `--help` does not wait for NumPy.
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
from typing import TYPE_CHECKING, Any

import click

from . import __version__
from .commands import options
from .commands.config_file import apply_config
from .commands.parsing import GroupedCommand
from .errors import Error, FailedCheckError

if TYPE_CHECKING:
    from .training.distributed import Cluster

_EXAMPLES = """\b
Examples:
  onert-train new mobilenetv2 -o model.tflite
  onert-train model.tflite --data photos/ --num-classes auto -o mine.tflite
  onert-train predict mine.tflite photo.jpg more_photos/
  onert-train model.tflite --data photos/ --quantize int8 -o small.tflite
  onert-train smollm2.litertlm --data chats.jsonl -o mine.litertlm
  onert-train compare old.tflite new.tflite --data test/

\b
Shell completion (for zsh or fish, replace bash):
  eval "$(_ONERT_TRAIN_COMPLETE=bash_source onert-train)"
"""

_ALIASES = {"evaluate": "eval", "help": "--help"}
# The training options that the top-level `--help` shows.
_COMMON_OPTIONS = (
    "data",
    "output",
    "num_classes",
    "epochs",
    "validation_split",
    "input_range",
    "quantize",
)
_EXIT_FAILURE = 1
_EXIT_CHECK_FAILED = 3
_EXIT_INTERRUPTED = 130


class _TrainByDefaultGroup(click.Group):
    """A command group that runs `train` if the first argument names no subcommand."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args:
            return super().parse_args(ctx, [])
        first = _ALIASES.get(args[0], args[0])
        if first in (*self.commands, "-h", "--help", "--version"):
            return super().parse_args(ctx, [first, *args[1:]])
        if first.isalpha() and not Path(first).exists():
            ctx.fail(f"No such command or file '{first}'. {self._suggest_command(first)}")
        return super().parse_args(ctx, ["train", *args])

    def _suggest_command(self, word: str) -> str:
        if matches := difflib.get_close_matches(word, self.commands, n=1, cutoff=0.7):
            return f"Did you mean '{matches[0]}'?"
        return f"The commands are {', '.join(self.commands)}; a model alone is trained."

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = {parameter.name: parameter for parameter in self.commands["train"].params}
        records = [parameters[name].get_help_record(ctx) for name in _COMMON_OPTIONS]
        with formatter.section("Common training options"):
            formatter.write_dl([record for record in records if record], col_max=24)
        formatter.write_paragraph()
        formatter.write_text("All options: onert-train train --help")
        self.format_commands(ctx, formatter)


cli = _TrainByDefaultGroup(
    "onert-train",
    help="Train the circle or TFLite file that you deploy. The default command is train.",
    epilog=_EXAMPLES,
    subcommand_metavar="[COMMAND] MODEL [OPTIONS]",
    options_metavar="",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_add_version_option = click.version_option(__version__, message="onert-train %(version)s")
_add_version_option(cli)


def _add_command(
    name: str, module: str, params: list[click.Parameter], help: str, epilog: str | None = None
) -> None:
    """Register a subcommand that calls `run_<name>` in `commands/<module>.py`.

    That function receives a dictionary with only the options that the user set.
    """

    def callback(**values: Any) -> None:
        implementation = importlib.import_module(f".commands.{module}", __package__)
        if not gc.isenabled():  # `main` has turned it off for the imports.
            gc.freeze()
            gc.enable()
        run_command = getattr(implementation, f"run_{name}")
        given = {key: value for key, value in values.items() if value not in (None, ())}
        run_command(
            apply_config(click.get_current_context(), given) if "config" in given else given
        )

    command = GroupedCommand(name, callback=callback, params=params, help=help, epilog=epilog)
    cli.add_command(_add_version_option(command))


_add_command(
    "train",
    "train",
    options.TRAIN_PARAMETERS,
    "Train a model or, without data, only test that it can train.",
    _EXAMPLES,
)
_add_command("new", "new", options.NEW_PARAMETERS, "Write a starter model, or list them.")
_add_command(
    "audit",
    "audit",
    options.AUDIT_PARAMETERS,
    "Find duplicates, leaks between splits and wrong labels in data.",
)
_add_command(
    "compare",
    "compare",
    options.COMPARE_PARAMETERS,
    "Compare two models on data, and fail if the new one is worse.",
)
_add_command("dump", "inspect", options.DUMP_PARAMETERS, "List the model's graph.")
_add_command(
    "check",
    "inspect",
    options.CHECK_PARAMETERS,
    "Show what can be trained, and verify the gradients.\n\n"
    "With --teacher, compare a quantized model with its float model, layer by layer. "
    "With --target, measure the model in a runtime.",
)
_add_command("eval", "evaluate", options.EVAL_PARAMETERS, "Measure the loss and metrics on data.")
_add_command(
    "predict",
    "predict",
    options.PREDICT_PARAMETERS,
    "Run the model on new images, audio, texts or arrays.",
)
_add_command(
    "generate", "generate", options.GENERATE_PARAMETERS, "Generate text with a language model."
)
_add_command(
    "merge",
    "generate",
    options.MERGE_PARAMETERS,
    "Merge a saved LoRA adapter into its language model.",
)


def run(arguments: list[str] | None = None) -> int:
    """Run a command line, by default that of `sys.argv`, and return the exit status."""
    try:
        # On Windows, click would expand the operator pattern in --train 'block*' to file names.
        status = cli.main(
            arguments, "onert-train", standalone_mode=False, windows_expand_args=False
        )
        return int(status or 0)
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        _print_to_stderr("Interrupted.")
        return _EXIT_INTERRUPTED
    except FailedCheckError as error:
        _report_error(str(error))
        return _EXIT_CHECK_FAILED
    except (Error, OSError) as error:
        _report_error(str(error))
    except MemoryError:
        _report_error("out of memory. Try --memory-budget, or train fewer layers.")
    return _EXIT_FAILURE


def _report_error(cause: str) -> None:
    message = f"Error: {cause}"
    cluster = _get_active_cluster()
    if cluster and cluster.rank > 0:
        # MPI ranks often fail alike. Waiting lets rank 0 report the error once and end the others.
        time.sleep(1)
        message = f"Rank {cluster.rank}: {message}"
    _print_to_stderr(message)


def _print_to_stderr(message: str) -> None:
    from .console.screen import escape_controls

    click.echo("\n".join(map(escape_controls, message.split("\n"))), err=True)


def _get_active_cluster() -> "Cluster | None":
    """Return the MPI cluster if this process has joined one. This never starts MPI."""
    if "mpi4py.MPI" not in sys.modules:
        return None
    from .training.distributed import get_cluster

    return get_cluster(True)  # The one for `--distributed`, which is cached.


def _configure_streams() -> None:
    """Make sure that no text fails to encode on the standard streams."""
    # On Windows, a pipe would use the locale's code page.
    force_utf8 = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
    for stream in sys.stdin, sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if force_utf8 else None, errors="backslashreplace")


def main() -> None:
    """Set up the process, run the command line and exit. This is the console script."""
    # Garbage collection during the imports takes 0.1 s, so it is off until they are done.
    gc.disable()
    # Pillow warns about odd tags and very large images, both of which the image reader handles.
    warnings.filterwarnings("ignore", module="PIL")
    # Apple's Accelerate reads this once, and threadpoolctl cannot limit its threads later. They
    # would compete with the worker threads.
    os.environ.setdefault("VECLIB_MAXIMUM_THREADS", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _configure_streams()
    try:
        status = run()
    except Exception as error:  # A bug. It must still end the other MPI ranks.
        sys.excepthook(type(error), error, error.__traceback__)
        status = _EXIT_FAILURE
    if status and (cluster := _get_active_cluster()):
        time.sleep(0.3)  # mpiexec drops any output that it has not forwarded before the abort.
        cluster.abort(status)
    sys.exit(status)

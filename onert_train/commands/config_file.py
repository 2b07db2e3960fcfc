"""`--config`: reads a command's options from a TOML file, or from the report of an earlier run.

The values are converted to the text of flags, so that they are parsed and checked as flags are.
"""

import difflib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..files import check_inputs_not_overwritten

OUTPUT_OPTIONS = (
    "output",
    "report",
    "plot",
    "log",
    "save_adapter",
    "checkpoint_dir",
    "export_checkpoint",
    "export_circle",
    "export_circleplus",
)
"""The options that are never taken from a report, so that its run's files are not overwritten."""

# A flag on the command line also replaces the file's options that it does not go with.
_RIVALS = (
    ({"model"}, {"modelfile"}),
    ({"epochs", "upstream_epochs"}, {"time_budget"}),
    ({"augment"}, {"no_augment"}),
    ({"num_classes"}, {"add_classes"}),
    ({"validation_data"}, {"validation_split"}),
    ({"input_range"}, {"input_mean", "input_std"}),
    ({"train"}, {"train_last"}),
)
_NEGATED = {"shuffle": "no_shuffle", "augment": "no_augment"}


def apply_config(ctx: click.Context, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the file that `--config` names, overridden by the `given` flags.

    The key "config" then holds the report, or nothing for a TOML file.
    """
    path = Path(given["config"])
    document = _read_document(path)
    parameters = _index_parameters(ctx.command)
    is_report = "format" in document and "settings" in document
    values = _get_report_options(path, document, parameters) if is_report else document
    if not is_report:
        outputs = [Path(given[name]) for name in OUTPUT_OPTIONS if name in given]
        check_inputs_not_overwritten(outputs, [path])
    options = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if value is False and name in _NEGATED:
            name = _NEGATED[name]
            value = True
        elif value is True and name == "shuffle":
            continue
        if name not in parameters or name == "config":
            raise click.UsageError(_describe_unknown_key(path, key, parameters))
        parameter = parameters[name]
        options[str(parameter.name)] = _convert(ctx, parameter, value, f"{path}: {key}")
    for first, second in _RIVALS:
        for ours, theirs in (first, second), (second, first):
            if ours & given.keys():
                options = {name: value for name, value in options.items() if name not in theirs}
    options = {name: value for name, value in options.items() if value is not False and value != ()}
    return {**options, **given, "config": document if is_report else {}}


def _read_document(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise click.UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{path} is neither TOML nor a .json report: {error}.") from None
    if not isinstance(document, dict):
        raise click.UsageError(f"{path} is not the report of a run.")
    return document


def _index_parameters(command: click.Command) -> dict[str, click.Parameter]:
    """Return a command's parameters by key and by each flag. The project's own flags come first."""
    parameters: dict[str, click.Parameter] = {}
    for parameter in command.params:
        for name in (str(parameter.name), *parameter.opts):
            parameters.setdefault(name.lstrip("-").replace("-", "_"), parameter)
    return parameters


def _get_report_options(
    path: Path, report: Mapping[str, Any], parameters: Mapping[str, click.Parameter]
) -> dict[str, Any]:
    """Return the options that a report records. One without them has its resolved settings."""
    values = report.get("options", report["settings"])
    if report["format"] != 1 or "run" not in report or not isinstance(values, dict):
        raise click.UsageError(f"{path} is not the report of a training run of this release.")
    if "options" not in report:
        values = {name: value for name, value in values.items() if name in parameters}
        values.pop("loss", None)  # It is a description there, such as "focal+giou".
    return {name: value for name, value in values.items() if name not in OUTPUT_OPTIONS}


def _convert(ctx: click.Context, parameter: click.Parameter, value: Any, location: str) -> Any:
    """Return an option's value as click would parse it from the command line."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        if not isinstance(value, bool):
            raise click.UsageError(f"{location} must be true or false, not {value!r}.")
        return value
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    words = list(map(_format_word, value if isinstance(value, list) else [value]))
    name = str(parameter.name)
    if name in ("memory_budget", "max_size", "max_arena") and isinstance(value, int):
        words = [f"{value}B"]  # As a report stores a size.
    try:
        if parameter.multiple:
            return parameter.process_value(ctx, words)
        return parameter.process_value(ctx, ("x" if name == "input_size" else ",").join(words))
    except click.BadParameter as error:
        raise click.UsageError(f"{location}: {error.message}") from None


def _format_word(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe_unknown_key(path: Path, key: str, parameters: Mapping[str, click.Parameter]) -> str:
    message = f"{path} has '{key}', which is no option of this command."
    if matches := difflib.get_close_matches(key.replace("-", "_"), parameters, n=1):
        return f"{message} Did you mean '{matches[0]}'?"
    return f"{message} Write each as NAME = VALUE, in no [table]."

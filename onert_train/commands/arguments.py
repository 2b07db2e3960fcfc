"""Turns parsed command-line options into the library's objects: a model, `Settings` and `Data`.

"Upstream" is `onert_train`, the training tool of Samsung ONE. A circle+ file is a circle model that
also stores training settings.
"""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from ..analysis.model_info import ModelInfo
from ..data.dataset import Dataset
from ..data.tabular.records import JSON_SUFFIXES, TABLE_SUFFIXES
from ..data.text.labelled_texts import TextColumn
from ..data.user_data import Data
from ..errors import SettingsError
from ..files import check_inputs_not_overwritten, check_outputs_distinct, check_writable
from ..settings import Settings
from ..state import ModelState
from ..training.live_model import LiveModel
from ..transforms.changes import with_new_head
from ..transforms.entry_point import select_entry_point
from ..transforms.lora.adapter_file import with_adapter
from ..upstream.circle_plus import read_stored_settings, select_last_operators

# The options that the user set, by name. An option that was not set has no key.
Options = Mapping[str, Any]

# The keyword arguments of `Data` that apply to any kind of data.
DATA_OPTIONS = ("input_mean", "input_std", "input_range", "sample_weights", "labels")
_TEXT_OPTIONS = ("tokenizer", "sequence_length")
# Only `Data.open` takes these.
FILE_OPTIONS = (
    "label_column",
    "text_column",
    "ignore_column",
    "exclude",
    "sample_rate",
    "frontend",
    "noise",
    "resize",
    "interpolation",
)
_LAYER_SELECTION_OPTIONS = ("train", "train_last", "num_of_trainable_ops")
_DATA_FILE_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".npz")
# An argument of `predict` may be a long text, so only its last characters are parsed as a path.
_SUFFIX_SEARCH_LENGTH = 9


def select_options(options: Options, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of these options, with None for any that the user did not set."""
    return {name: options.get(name) for name in names}


def open_model(options: Options) -> LiveModel:
    """Load MODEL, and apply `--adapter`, `--signature` and `--state`."""
    paths = {options[name] for name in ("model", "modelfile") if name in options}
    if len(paths) != 1:
        raise click.UsageError(
            "Give one MODEL: a .circle file, a .tflite file, a .litertlm bundle or an nnpackage."
        )
    path = os.fspath(paths.pop())
    state = ModelState.open(path, Path(path))
    if "adapter" in options:
        state = with_adapter(state, options["adapter"])
    return LiveModel(select_entry_point(state, options.get("signature"), options.get("state", ())))


def find_auxiliary_files(options: Options) -> dict[str, Path]:
    """Return the teacher and adapter files by option name, except any that is MODEL itself."""
    files = {name: Path(options[name]) for name in ("teacher", "adapter") if name in options}
    model = Path(options.get("model") or options.get("modelfile", "")).resolve()
    return {name: path for name, path in files.items() if path.resolve() != model}


def check_output_paths(
    outputs: Sequence[tuple[str, Path]], options: Options, dataset: Dataset
) -> None:
    """Refuse (flag, path) outputs that repeat a path, overwrite an input or cannot be written."""
    paths = [path for _, path in outputs]
    check_outputs_distinct(outputs)
    check_inputs_not_overwritten(paths, [options["model"], *find_auxiliary_files(options).values()])
    check_inputs_not_overwritten(paths, dataset.list_files())
    check_inputs_not_overwritten(paths, dataset.list_test_files())
    for path in paths:
        check_writable(path)


def apply_num_classes(model: LiveModel, settings: Settings) -> Settings:
    """Replace the head now, for callers that need its shape before a task is chosen.

    Return the settings that remain to be applied. `--num-classes auto` remains: it needs the data.
    """
    if not isinstance(settings.num_classes, int):
        return settings
    loss_at = settings.loss_at[0] if settings.loss_at else None
    model.update(with_new_head(model.state, loss_at, settings.num_classes, settings.seed))
    return replace(settings, num_classes=None)


def make_settings(model: LiveModel, options: Options) -> Settings:
    """Return the settings from the options, on top of any that a circle+ model file stores."""
    field_names = {field.name for field in fields(Settings)}
    overrides = {}
    for key, value in options.items():
        name = key.removeprefix("upstream_")  # `--epoch` has the key `upstream_epochs`.
        if name in field_names:
            overrides[name] = value
    if options.get("no_augment"):
        overrides["augment"] = False
    if options.get("no_shuffle"):
        overrides["shuffle"] = False

    stored = read_stored_settings(model.state)
    # A run with `--load_input:raw` behaves as upstream does, which ignores the stored epochs.
    if "raw_inputs" in options or "time_budget" in options:
        stored.pop("epochs", None)
    if any(name in options for name in _LAYER_SELECTION_OPTIONS):
        stored.pop("train", None)
    if "num_of_trainable_ops" in options:
        overrides = select_last_operators(model.state, options["num_of_trainable_ops"]) | overrides
    try:
        return Settings(**(stored | overrides))
    except SettingsError as error:
        raise click.UsageError(str(error)) from None


def split_named_paths(arguments: Iterable[str]) -> list[tuple[str | None, str]]:
    """Split `[NAME=]FILE` arguments into (name, path). An existing file's path is never split."""
    pairs: list[tuple[str | None, str]] = []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if equals and not Path(argument).exists():
            pairs.append((name, path))
        else:
            pairs.append((None, argument))
    return pairs


def _collect_data_keywords(options: Options) -> dict[str, Any]:
    """Return the keyword arguments that both `Data` and `Data.open` take."""
    if "input_range" in options and options.keys() & {"input_mean", "input_std"}:
        raise click.UsageError("--input-range is short for --input-mean and --input-std.")
    return select_options(options, (*DATA_OPTIONS, *_TEXT_OPTIONS))


def require_data(options: Options) -> None:
    if "data" not in options and "inputs" not in options:
        raise click.UsageError("Give the data with --data or --input.")


def make_data(options: Options) -> Data:
    """Return the data of `--data`, `--input` and `--target`, with any validation data.

    No file is opened yet, so that a model that cannot run is refused first.
    """
    keywords = _collect_data_keywords(options)
    file_keywords = select_options(options, FILE_OPTIONS)
    inputs = split_named_paths(options.get("inputs", ()))
    targets = split_named_paths(options.get("targets", ()))
    if path := options.get("validation_data"):
        keywords["validation"] = Data.open(path, tokenizer=keywords["tokenizer"], **file_keywords)
    if "data" in options:
        return Data.open(
            options["data"], inputs=inputs, targets=targets, **file_keywords, **keywords
        )
    if targets and not inputs:
        raise click.UsageError("--target needs --input.")
    return Data(inputs, targets, **keywords)


def make_data_from_arguments(state: ModelState, options: Options) -> Data:
    """Return the data of `predict`'s arguments: files, folders or, for a text model, texts."""
    if options.keys() & {"data", "inputs"}:
        raise click.UsageError("Give the samples either as arguments or with --data or --input.")
    arguments = options["samples"]
    keywords = _collect_data_keywords(options)
    file_keywords = select_options(options, FILE_OPTIONS)
    suffix = Path(arguments[0][-_SUFFIX_SEARCH_LENGTH:]).suffix.lower()
    if len(arguments) == 1 and _is_data_file(arguments[0]):
        return Data.open(arguments[0], **file_keywords, **keywords)
    if all(_is_data_file(argument) for argument in arguments):
        return Data.open(arguments, **file_keywords, **keywords)
    if suffix == ".npy":
        return Data(list(arguments), **keywords)
    if "tokenizer" in options or ModelInfo(state).takes_tokens:
        if folders := list(filter(os.path.isdir, arguments)):
            raise click.UsageError(
                f"{folders[0]} is a folder. Give texts, or a CSV, JSON or .txt file that has them."
            )
        if files := [argument for argument in arguments if _is_data_file(argument)]:
            raise click.UsageError(f"{files[0]} names a file. Give either files or texts.")
        return Data(TextColumn(arguments, "the arguments"), **keywords)
    paths = [path for argument in arguments for path in _expand_wildcards(argument)]
    return Data.open(paths, **file_keywords, **keywords)


def _is_data_file(argument: str) -> bool:
    """Return whether an argument names a table or an archive. A text has spaces, or no suffix."""
    suffix = Path(argument[-_SUFFIX_SEARCH_LENGTH:]).suffix.lower()
    is_path = " " not in argument or os.path.exists(argument)  # noqa: PTH110 - Path raises on long words
    return suffix in _DATA_FILE_SUFFIXES and is_path


def _expand_wildcards(argument: str) -> list[str]:
    """Expand `*` and `?`, which Windows shells leave to the program. Keep what matches nothing."""
    if Path(argument).exists():
        return [argument]
    pattern = argument.replace("[", "[[]")  # On Windows, brackets are not wildcards.
    return sorted(glob.glob(pattern)) or [argument]  # noqa: PTH207

"""From the options that were given to the library's own objects."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click

from ..data.given import Data
from ..data.tables import TABLE_SUFFIXES
from ..data.texts import JSON_SUFFIXES, TextColumn
from ..edits.entering import entered
from ..errors import SettingsError
from ..model import Model, load, state_of
from ..settings import Settings
from ..state import ModelState
from ..tasks.expecting import takes_tokens
from ..upstream.circle_plus import last_operators, stored_settings

Options = Mapping[str, Any]
DATA_OPTIONS = ("input_mean", "input_std", "input_range", "sample_weights", "labels")
_SELECTING = ("train", "train_last", "num_of_trainable_ops")


def open_model(options: Options) -> Model:
    paths = {options[name] for name in ("model", "modelfile") if name in options}
    if len(paths) != 1:
        raise click.UsageError(
            "Give one MODEL: a .circle file, a .tflite file, a .litertlm bundle or an nnpackage."
        )
    model = load(paths.pop())
    if "adapter" in options:
        model.apply_adapter(options["adapter"])
    return Model(entered(state_of(model), options.get("signature"), options.get("state", ())))


def side_files(options: Options) -> dict[str, Path]:
    """What a command reads beside its model and data, by option."""
    files = {name: Path(options[name]) for name in ("teacher", "adapter") if name in options}
    model = Path(options.get("model") or options.get("modelfile", "")).resolve()
    return {name: path for name, path in files.items() if path.resolve() != model}


def with_head_replaced(model: Model, settings: Settings) -> Settings:
    """For what must see the new head before any job does. Returns what is then left to do."""
    if not isinstance(settings.num_classes, int):  # `auto` needs the data.
        return settings
    loss_at = next(iter(settings.loss_at), None)
    model.replace_head(settings.num_classes, seed=settings.seed, loss_at=loss_at)
    return replace(settings, num_classes=None)


def make_settings(model: Model, options: Options) -> Settings:
    """What a circle+ file stores, overridden by the options."""
    names = {field.name for field in fields(Settings)}
    given = {name.removeprefix("upstream_"): value for name, value in options.items()}
    given = {name: value for name, value in given.items() if name in names}
    if options.get("no_augment"):
        given["augment"] = False
    if options.get("no_shuffle"):
        given["shuffle"] = False
    stored = stored_settings(state_of(model))
    if "raw_inputs" in options:  # Upstream never takes the epochs from the model.
        stored.pop("epochs", None)
    if any(name in options for name in _SELECTING):
        stored.pop("train", None)
    if "num_of_trainable_ops" in options:
        given = last_operators(state_of(model), options["num_of_trainable_ops"]) | given
    try:
        return Settings(**stored | given)
    except SettingsError as error:
        raise click.UsageError(str(error)) from None


def named_paths(arguments: Iterable[str]) -> list[tuple[str | None, str]]:
    """Splits NAME=FILE. A file whose own path holds an equals sign is taken whole."""
    pairs: list[tuple[str | None, str]] = []
    for argument in arguments:
        name, equals, path = argument.partition("=")
        pairs.append((name, path) if equals and not Path(argument).exists() else (None, argument))
    return pairs


def _data_arguments(options: Options) -> dict[str, Any]:
    if "input_range" in options and options.keys() & {"input_mean", "input_std"}:
        raise click.UsageError("--input-range is short for --input-mean and --input-std.")
    return {name: options.get(name) for name in (*DATA_OPTIONS, "tokenizer", "sequence_length")}


def _of_files(options: Options) -> dict[str, Any]:
    return {name: options.get(name) for name in ("label_column", "text_column", "sample_rate")}


def make_data(options: Options) -> Data:
    """No file is opened yet, so a model that cannot run is refused first."""
    common, of_files = _data_arguments(options), _of_files(options)
    inputs, targets = (named_paths(options.get(side, ())) for side in ("inputs", "targets"))
    if path := options.get("validation_data"):
        common["validation"] = Data.open(path, tokenizer=common["tokenizer"], **of_files)
    if "data" not in options:
        if targets and not inputs:
            raise click.UsageError("--target needs --input.")
        return Data(inputs, targets, **common)
    return Data.open(options["data"], inputs=inputs, targets=targets, **of_files, **common)


def loose_samples(state: ModelState, options: Options) -> Data:
    """`predict`'s own arguments: files and folders or, for a model that takes them, texts."""
    if options.keys() & {"data", "inputs"}:
        raise click.UsageError("Give the samples either as arguments or with --data or --input.")
    given, common = options["samples"], _data_arguments(options)
    suffix = Path(given[0][-9:]).suffix.lower()
    if not given[1:] and suffix in (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".npz"):
        return Data.open(given[0], **_of_files(options), **common)
    if suffix == ".npy":
        return Data(list(given), **common)
    if "tokenizer" in options or takes_tokens(state):
        return Data(TextColumn(given, "the arguments"), **common)
    # Windows's shells leave patterns to the program.
    given = [own for name in given for own in _matching(name)]
    return Data.open(given, **_of_files(options), **common)


def _matching(name: str) -> list[str]:
    pattern = name.replace("[", "[[]")  # There, brackets are letters like any other.
    return [name] if Path(name).exists() else sorted(glob.glob(pattern)) or [name]  # noqa: PTH207


def require_data(options: Options) -> None:
    if "data" not in options and "inputs" not in options:
        raise click.UsageError("Give the data with --data or --input.")

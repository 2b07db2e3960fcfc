"""Writes the JSON file of `--report`. docs/reference/file-formats.md describes its keys."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from .. import __version__
from ..files import write_file
from ..settings import settings_to_dict
from ..tasks.metrics.results import Evaluation, OutputMetrics
from ..training.results import History

FORMAT_VERSION = 1

Report = dict[str, Any]


def write_report(path: Path, report: Report) -> None:
    write_file(path, [format_report(report).encode()])


def format_report(report: Report) -> str:
    return json.dumps(report, indent=1) + "\n"


def make_report(**sections: Any) -> Report:
    """Return a report of any command, with those of its sections that are not None."""
    return {"format": FORMAT_VERSION, "version": __version__, **_drop_none(sections)}


def make_run_report(history: History, command_options: Mapping[str, Any]) -> Report:
    """Return a training run's report. `command_options` are recorded along with its settings."""
    info = history.info
    settings = {
        **command_options,
        **_drop_none(settings_to_dict(info.settings)),
        "loss": "+".join(dict.fromkeys(info.losses.values())),
    }
    return make_report(
        settings=_drop_none(settings),
        epochs=[_drop_none(asdict(epoch)) for epoch in history.epochs],
        run=_get_fields(info, exclude=["settings"]),
        before=_evaluation_to_dict(history.before),
        head=_drop_none(asdict(history.head)) if history.head else None,
        after=_evaluation_to_dict(history.after),
        final=_evaluation_to_dict(history.final),
        is_worse=history.is_worse,
        costs_before=asdict(history.costs_before) if history.costs_before else None,
        costs_after=asdict(history.costs_after) if history.costs_after else None,
        unpruned=_evaluation_to_dict(history.unpruned),
        misses_budget=history.misses_budget if history.costs_after else None,
        profile=[asdict(entry) for entry in history.profile] or None,
    )


def make_evaluation_report(
    settings: Mapping[str, Any], evaluation: Evaluation, validation: Evaluation | None
) -> Report:
    """Return the report of `eval`. It has the form of a run's, with a single epoch numbered 0."""
    epoch: dict[str, Any] = {
        "epoch": 0,
        "loss": evaluation.loss,
        "accuracy": evaluation.accuracy,
        "metrics": evaluation.metrics,
    }
    if validation:
        epoch["val_loss"] = validation.loss
        epoch["val_accuracy"] = validation.accuracy
        epoch["val_metrics"] = validation.metrics
    return make_report(
        settings=_drop_none(settings),
        epochs=[_drop_none(epoch)],
        final=_evaluation_to_dict(evaluation),
        validation=_evaluation_to_dict(validation),
    )


def _drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _get_fields(record: Any, exclude: Sequence[str]) -> dict[str, Any]:
    """Return a dataclass's fields by name. Unlike `asdict`, this does not copy their values."""
    names = [field.name for field in fields(record) if field.name not in exclude]
    return {name: getattr(record, name) for name in names}


def _evaluation_to_dict(evaluation: Evaluation | None) -> dict[str, Any] | None:
    if evaluation is None:
        return None
    entry = _get_fields(evaluation, exclude=["mistakes"])
    entry["outputs"] = [_output_to_dict(output) for output in evaluation.outputs]
    entry["metrics"] = evaluation.metrics
    entry["false_accepts"] = list(map(asdict, evaluation.false_accepts or ())) or None
    return _drop_none(entry)


def _output_to_dict(output: OutputMetrics) -> dict[str, Any]:
    """Return an output's metrics, with a record for each class that occurs in the data."""
    entry = _get_fields(output, exclude=["confusion", "class_names", "class_metrics"])
    by_class = output.group_by_class()
    entry["classes"] = [
        {"index": index, "name": output.get_class_name(index), **metrics}
        for index, metrics in by_class.items()
    ] or None
    if output.confusion is not None:
        classes = output.list_confused_classes()
        entry["confusion"] = output.confusion[classes][:, classes].tolist()
    if output.thresholds:
        entry["thresholds"] = [_drop_none(asdict(row)) for row in output.thresholds]
    return _drop_none(entry)

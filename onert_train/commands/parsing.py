"""Value types for click, and help with its options in groups."""

import json
import re
from collections import defaultdict
from typing import Any

import click


class GroupedOption(click.Option):
    group = "Options"


class GroupedCommand(click.Command):
    allow_extra_args = True  # To refuse them with a hint.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (extra := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            hint = "; data goes behind --data" * any(p.name == "data" for p in self.params)
            ctx.fail(f"Got unexpected extra argument ({' '.join(extra)}){hint}")
        return extra

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        others: list[tuple[str, str]] = []
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                (
                    groups[parameter.group] if isinstance(parameter, GroupedOption) else others
                ).append(record)
        groups["Other"] = others
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def group(title: str, *options: GroupedOption) -> list[click.Parameter]:
    for member in options:
        member.group = title
    return list(options)


def option(
    names: str, kind: Any, help: str, metavar: str | None = None, **more: Any
) -> GroupedOption:
    """No option has a default here, so that a model's stored settings can fill the gaps."""
    if kind is bool:
        return GroupedOption(names.split(), is_flag=True, default=None, help=help, **more)
    if isinstance(kind, tuple):
        kind, metavar = click.Choice(kind), metavar or "|".join(kind)
    metavar = metavar or {int: "N", float: "F"}.get(kind)
    return GroupedOption(names.split(), type=kind, help=help, metavar=metavar, **more)


def numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.replace(",", " ").split() or [""])
    except ValueError:
        raise ValueError(f"'{text}' is not a number, or numbers between commas") from None


def class_weights(text: str) -> tuple[float, ...] | str:
    return "balanced" if text in ("balanced", "auto") else numbers(text)


def class_count(text: str) -> int | str:
    if text.lower() != "auto" and not re.fullmatch(r"[+-]?\d+", text.strip()):
        raise ValueError(f"'{text}' is neither a whole number nor auto")
    return "auto" if text.lower() == "auto" else int(text)


def byte_size(text: str) -> int:
    """MB and MiB both mean 2**20 bytes, as tools that report memory count them."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*([KMG])(I?B)?", text.strip().upper())
    if not match:
        raise ValueError(f"'{text}' is not a size such as 128MB or 1.5GB")
    return int(float(match[1]) * (1 << 10 * (1 + "KMG".index(match[2]))))


def output_sizes(text: str) -> str:
    sizes = json.loads(text)
    if (
        not isinstance(sizes, list)
        or len(sizes) % 2
        or not all(type(n) is int and n >= 0 for n in sizes)
    ):
        raise ValueError("it must be a JSON list of index, size, index, size ...")
    return text


class Coded(click.Choice[str]):
    """Names, or upstream's numbers for some of them."""

    def __init__(self, names: tuple[str, ...], codes: dict[str, str]) -> None:
        super().__init__(names)
        self.codes = codes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self.codes.get(value, value), param, ctx)


class ForOutput(Coded):
    """One of the names behind an optional `OUTPUT=`, or one of upstream's numbers."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        output, equals, name = str(value).rpartition("=")
        return value if value in self.codes else output + equals + super().convert(name, param, ctx)

    def settle(self, ctx: object, param: object, values: tuple[str, ...]) -> tuple[str, ...]:
        """Of upstream's numbers the last wins, as it does there."""
        numbered = [self.codes[value] for value in values if value in self.codes]
        return *numbered[-1:], *(value for value in values if value not in self.codes)

"""Extensions of click: options in titled `--help` sections, and parsers for option values.

"Upstream" is `onert_train`, the training tool of Samsung ONE. It takes numbers for some choices,
such as `--loss 2` for cce.
"""

import json
import re
from collections import defaultdict
from typing import Any

import click

_BYTES_PER_UNIT = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_METAVAR_BY_TYPE = {int: "N", float: "F"}
_OTHER_SECTION = "Other"  # For click's own options, such as `--help`.


class GroupedOption(click.Option):
    """An option that `--help` lists in the section whose title is `group`."""

    group = _OTHER_SECTION


class GroupedCommand(click.Command):
    """A command whose `--help` lists its options in sections."""

    allow_extra_args = True  # So that `parse_args` can refuse them with a hint.

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        extra = super().parse_args(ctx, args)
        if extra and not ctx.resilient_parsing:
            message = f"Got unexpected extra argument ({' '.join(extra)})"
            if any(parameter.name == "data" for parameter in self.params):
                message += "; give the data with --data"
            ctx.fail(message)
        return extra

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                title = parameter.group if isinstance(parameter, GroupedOption) else _OTHER_SECTION
                sections[title].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def group(title: str, *options: GroupedOption) -> list[click.Parameter]:
    """Put options into the `--help` section with this title, and return them."""
    for member in options:
        member.group = title
    return list(options)


def option(
    names: str, value_type: Any, help: str, metavar: str | None = None, **click_arguments: Any
) -> GroupedOption:
    """Return an option. It has no default, so that settings stored in a model can fill it in.

    `names` holds its flags, and optionally its key in the parsed options, separated by spaces.
    `value_type` is `bool` for a switch, a tuple of choices, or any type that click accepts.
    """
    if value_type is bool:
        return GroupedOption(
            names.split(), is_flag=True, default=None, help=help, **click_arguments
        )
    if isinstance(value_type, tuple):
        metavar = metavar or "|".join(value_type)
        value_type = click.Choice(value_type)
    metavar = metavar or _METAVAR_BY_TYPE.get(value_type)
    return GroupedOption(
        names.split(), type=value_type, help=help, metavar=metavar, **click_arguments
    )


def parse_numbers(text: str) -> tuple[float, ...]:
    """Parse one or more numbers that are separated by commas or spaces."""
    try:
        numbers = tuple(float(part) for part in text.replace(",", " ").split())
    except ValueError:
        numbers = ()
    if not numbers:
        raise ValueError(f"'{text}' is not a number, or numbers between commas")
    return numbers


def parse_class_weights(text: str) -> tuple[float, ...] | str:
    if text == "none":
        return text
    return "balanced" if text in ("balanced", "auto") else parse_numbers(text)


def parse_class_count(text: str) -> int | str:
    if text.lower() == "auto":
        return "auto"
    if not re.fullmatch(r"[+-]?\d+", text.strip()):
        raise ValueError(f"'{text}' is neither a whole number nor auto")
    return int(text)


def parse_byte_size(text: str) -> int:
    """Parse a size such as "128MB". MB and MiB both mean 2**20 bytes, as in memory monitors."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(?:([KMG])(?:I?B)?|B)", text.strip().upper())
    if not match:
        raise ValueError(f"'{text}' is not a size with a unit, such as 9000B, 256KB or 1.5GB")
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2] or ""])


def parse_duration(text: str) -> float:
    """Parse a time such as "90s", "10m" or "1.5h", and return its seconds."""
    match = re.fullmatch(r"(\d+\.?\d*)\s*(s|m|min|h)", text.strip().lower())
    if not match:
        raise ValueError(f"'{text}' is not a positive time with one unit, such as 90s, 10m or 1.5h")
    return float(match[1]) * {"s": 1, "m": 60, "min": 60, "h": 3600}[match[2]]


def parse_input_size(text: str) -> tuple[int, ...]:
    """Parse a side such as "96", or a height and width such as "96x128"."""
    match = re.fullmatch(r"(\d+)(?:\s*[xX]\s*(\d+))?", text.strip())
    if not match:
        raise ValueError(f"'{text}' is not a size such as 96 or 96x128")
    return tuple(int(number) for number in match.groups() if number)


def validate_output_sizes(text: str) -> str:
    """Check the syntax of upstream's `--output_sizes`, and return the text unchanged."""
    sizes = json.loads(text)
    is_pairs = isinstance(sizes, list) and len(sizes) % 2 == 0
    if not (is_pairs and all(type(size) is int and size >= 0 for size in sizes)):
        raise ValueError("it must be a JSON list of index, size, index, size ...")
    return text


class NumberedChoice(click.Choice[str]):
    """A choice of names that also accepts the numbers by which upstream's CLI knows some."""

    def __init__(self, names: tuple[str, ...], name_by_number: dict[str, str]) -> None:
        super().__init__(names)
        self.name_by_number = name_by_number

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self.name_by_number.get(value, value), param, ctx)


class PerOutputChoice(NumberedChoice):
    """The type of a repeatable option whose values are `[OUTPUT=]NAME` or upstream's numbers."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value in self.name_by_number:
            return str(value)  # It is left for `resolve_numbers`, which sees all the values.
        output, equals, name = str(value).rpartition("=")
        return output + equals + super().convert(name, param, ctx)

    def resolve_numbers(
        self, ctx: object, param: object, values: tuple[str, ...]
    ) -> tuple[str, ...]:
        """Replace upstream's numbers with one name. As in upstream, the last number wins."""
        numbers = [value for value in values if value in self.name_by_number]
        if not numbers:
            return values
        named = [value for value in values if value not in self.name_by_number]
        return self.name_by_number[numbers[-1]], *named

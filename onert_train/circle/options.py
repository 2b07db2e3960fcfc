"""Conversion of a builtin operator's options between their FlatBuffers table and a dictionary.

The dictionary has snake_case keys, and names in place of enum values. `kind` is an operator's name,
such as "CONV_2D". A *type code* identifies an options table (see `schema.OPTIONS_NAMES`).
"""

import re
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from ..errors import ModelError
from . import schema
from .flatbuffer import Table, parse
from .schema import OperatorField

_NO_OPTIONS = 0  # The type code of an operator without options.
_SHORT_NAMES = {
    "fused_activation_function": "activation",
    "dilation_d_factor": "dilation_d",
    "dilation_h_factor": "dilation_h",
    "dilation_w_factor": "dilation_w",
    "filter_height": "filter_h",
    "filter_width": "filter_w",
}
# The schema's enum for each option that has one, by "option" or by "table.option".
_ENUMS = {
    "activation": "ActivationFunctionType",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
}
# The options tables that are not simply named after their operator, and the operators of each.
_IRREGULAR_TABLES = {
    "Pool2DOptions": ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"),
    "ReducerOptions": (
        "MEAN",
        "SUM",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "REDUCE_PROD",
        "REDUCE_ANY",
        "REDUCE_ALL",
    ),
    "L2NormOptions": ("L2_NORMALIZATION",),
    "SequenceRNNOptions": ("UNIDIRECTIONAL_SEQUENCE_RNN",),
    "Conv3DOptions": ("CONV_3D_TRANSPOSE",),
    "MaximumMinimumOptions": ("MAXIMUM", "MINIMUM"),
}
# Defaults for the options whose default in the schema is 0, which is of no use.
_DEFAULTS = {"stride_d": 1, "stride_h": 1, "stride_w": 1, "depth_multiplier": 1, "beta": 1.0}


class _OptionField(NamedTuple):
    """How one option appears in the generated bindings."""

    attribute: str
    enum_names: dict[int, str]  # Empty unless the option is an enum.


@cache
def _find_type_code(kind: str) -> int:
    """Return the type code of an operator's options table, or `_NO_OPTIONS`."""
    irregular = (name for name, kinds in _IRREGULAR_TABLES.items() if kind in kinds)
    table_name = next(irregular, f"{kind}Options").replace("_", "").lower()
    for code, name in schema.OPTIONS_NAMES.items():
        if name.lower() == table_name:
            return code
    return _NO_OPTIONS


def _locate_union(type_code: int) -> tuple[int, int, int]:
    """Return the type slot, the value slot and the code offset of the union that has this type.

    An Operator table has two unions of options. Codes of the second are stored minus the offset.
    """
    if type_code > schema.OPTIONS2_OFFSET:
        return OperatorField.OPTIONS2_TYPE, OperatorField.OPTIONS2, schema.OPTIONS2_OFFSET
    return OperatorField.OPTIONS_TYPE, OperatorField.OPTIONS, 0


def _get_binding_class(type_code: int) -> Any:
    """Return the generated object-API class of an options table, such as `Conv2DOptionsT`."""
    name = schema.OPTIONS_NAMES[type_code]
    return getattr(getattr(schema.bindings, name), name + "T")


def _to_snake_case(name: str) -> str:
    return re.sub(r"(?<=.)([A-Z])", r"_\1", name).lower()


@cache
def _list_fields(type_code: int) -> dict[str, _OptionField]:
    """Return the fields of an options table, by their key in the dictionary."""
    if type_code == _NO_OPTIONS:
        return {}
    fields = {}
    for attribute in vars(_get_binding_class(type_code)()):
        full_name = _to_snake_case(attribute)
        name = _SHORT_NAMES.get(full_name, full_name)
        enum = _ENUMS.get(name) or _ENUMS.get(f"{schema.OPTIONS_NAMES[type_code]}.{name}")
        fields[name] = _OptionField(attribute, schema.read_enum(enum) if enum else {})
    return fields


def read_options(data: memoryview, kind: str, operator: Table) -> dict[str, Any]:
    """Return the options of an Operator table that was parsed from the file `data`."""
    type_code = _find_type_code(kind)
    type_slot, value_slot, code_offset = _locate_union(type_code)
    stored_code = operator.get(type_slot, "B")
    table = operator.table(value_slot)
    if table is None or stored_code == _NO_OPTIONS:
        return {}
    stored_code += code_offset
    if stored_code != type_code:
        # Runtimes treat a table of another type as absent, which is harmless only if it is empty.
        if table.scalars and _list_fields(type_code):
            raise ModelError(f"a {kind} operator has {schema.OPTIONS_NAMES[stored_code]}")
        return {}
    try:
        decoded = _get_binding_class(type_code).InitFromBuf(data, table.position)
    except (struct.error, TypeError, ValueError):
        raise ModelError(f"the options of a {kind} operator lie outside the file") from None
    options = {}
    for name, (attribute, enum_names) in _list_fields(type_code).items():
        if name == "composite_attributes":  # Only a runtime's fused kernel needs these.
            continue
        value = getattr(decoded, attribute)
        if isinstance(value, np.ndarray):
            value = tuple(value.tolist())
        options[name] = enum_names.get(value, value) if enum_names else value
    return options


def check_option_names(kind: str, options: Mapping[str, Any]) -> None:
    """Raise `ModelError` if `options` has a key that this kind of operator does not have."""
    fields = _list_fields(_find_type_code(kind))
    if unknown := set(options) - set(fields):
        raise ModelError(
            f"{kind} has no option {', '.join(sorted(unknown))}; it has {list(fields)}"
        )


def write_options(operator: Table, kind: str, options: Mapping[str, Any]) -> None:
    """Store `options` in an Operator table, if this kind of operator has any."""
    check_option_names(kind, options)
    type_code = _find_type_code(kind)
    if type_code == _NO_OPTIONS:
        return
    binding = _get_binding_class(type_code)()
    for name, value in options.items():
        attribute, enum_names = _list_fields(type_code)[name]
        enum_values = (number for number, member in enum_names.items() if member == value)
        setattr(binding, attribute, next(enum_values, value))
    builder = flatbuffers.Builder(64)
    builder.Finish(binding.Pack(builder))
    type_slot, value_slot, code_offset = _locate_union(type_code)
    operator.set(type_slot, "B", type_code - code_offset)
    operator.children[value_slot] = parse(builder.Output(), schema.OPTIONS_SPECS[type_code])


def add_default_options(kind: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with 1 for any stride, depth multiplier or softmax beta that is missing."""
    fields = _list_fields(_find_type_code(kind))
    return {name: value for name, value in _DEFAULTS.items() if name in fields} | dict(options)

"""Encoding and decoding of custom operators' options: a FlexBuffer map, or a C struct of int32s.

`OpDef.struct` names the fields of the struct, and is empty for an operator that uses a FlexBuffer.
"""

import struct
from collections.abc import Mapping
from typing import Any

from flatbuffers import flexbuffers

from ..errors import ModelError
from ..graph.ops import OP_DEFS

_MAX_FLEXBUFFER_BYTES = 1 << 16
# The size of the largest struct. MediaPipe reads structs in place, so each is padded to this size.
_STRUCT_BYTES = 40
# LiteRT's C enums, by option name.
_ENUM_NAMES: dict[str, dict[int, str | None]] = {
    "padding": {0: None, 1: "SAME", 2: "VALID"},
    "activation": {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"},
}
_ENUM_VALUES = {name: value for enum in _ENUM_NAMES.values() for value, name in enum.items()}
# What decoding may raise on damaged bytes.
_DECODE_ERRORS = (struct.error, AssertionError, LookupError, OverflowError, TypeError, ValueError)


def decode_custom_options(custom_code: str, content: memoryview) -> dict[str, Any]:
    """Return a custom operator's scalar options, and its name under the key "code".

    The options of an operator that is not registered in `OP_DEFS` are not decoded.
    """
    op_def = OP_DEFS.get(custom_code)
    options: dict[str, Any] = {}
    try:
        if op_def and op_def.struct:
            values = struct.unpack_from(f"<{len(op_def.struct)}i", content)
            for name, value in zip(op_def.struct, values, strict=True):
                options[name] = _ENUM_NAMES.get(name, {}).get(value, value)
        elif op_def and op_def.is_custom and 0 < len(content) <= _MAX_FLEXBUFFER_BYTES:
            options = _decode_flexbuffer(content)
    except _DECODE_ERRORS:
        raise ModelError(f"the options of a {custom_code} operator are damaged") from None
    return options | {"code": custom_code}


def _decode_flexbuffer(content: memoryview) -> dict[str, Any]:
    """Return the numbers and booleans in a FlexBuffer map."""
    root = flexbuffers.GetRoot(bytes(content))
    if not root.IsMap:  # TensorFlow (Flex) operators store a list.
        return {}
    entries = root.AsMap
    if len(entries) > len(content):
        raise ValueError("the map has more entries than bytes")
    options = {}
    for position in range(len(entries)):
        value = entries[position]
        if value.IsBool or value.IsNumeric:
            options[entries.Keys[position].AsKey] = value.Value
    return options


def encode_custom_options(options: Mapping[str, Any]) -> bytes:
    """Return the bytes for options in the form that `decode_custom_options` returns."""
    fields = {name: value for name, value in options.items() if name != "code"}
    op_def = OP_DEFS.get(options.get("code", ""))
    if not op_def or not op_def.struct:
        return bytes(flexbuffers.Dumps(fields))
    values = [fields.get(name, 0) for name in op_def.struct]
    numbers = [_ENUM_VALUES.get(value, value) for value in values]
    return struct.pack(f"<{len(numbers)}i", *numbers).ljust(_STRUCT_BYTES, b"\0")

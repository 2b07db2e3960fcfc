"""The circle schema, which extends TFLite's: enum names, field slots, and the parser's table specs.

A slot is the index of a field in its FlatBuffers table. Only the fields in use here have names.

`TableSpec(name, number of slots, {slot: type})` lists a table's fields that are not scalars.
"""

import re
from enum import IntEnum
from typing import Any

import numpy as np
from circle_schema.v0_10 import circle

from ..graph.limits import MAX_BUFFERS, MAX_OPERATORS, MAX_TENSORS
from .flatbuffer import Chunk, TableSpec

bindings: Any = circle  # Samsung's generated Python classes.

# File identifiers.
CIRCLE = b"CIR0"
TFLITE = b"TFL3"

BUFFER_ALIGNMENT = 16


def read_identifier(data: Chunk) -> bytes:
    """Return the four bytes that identify the type of a flatbuffer."""
    return bytes(data[4:8])


def read_enum(enum_name: str) -> dict[int, str]:
    """Return the names of a schema enum's members, by value."""
    members = vars(getattr(getattr(bindings, enum_name), enum_name))
    return {value: name for name, value in members.items() if not name.startswith("_")}


OPERATOR_NAMES = read_enum("BuiltinOperator")

# An operator's options are in one of two unions. To give both one range of type codes, this is
# added to the codes of the second, BuiltinOptions2.
OPTIONS2_OFFSET = 256
OPTIONS_NAMES = read_enum("BuiltinOptions") | {
    OPTIONS2_OFFSET + code: name for code, name in read_enum("BuiltinOptions2").items() if code
}

_TFLITE_ONLY_TYPES = {19: "INT2", 20: "UINT4"}
TYPE_NAMES = _TFLITE_ONLY_TYPES | read_enum("TensorType")
# The tensor types that NumPy has too.
DTYPES = {
    code: np.dtype(name.lower())
    for code, name in TYPE_NAMES.items()
    if re.fullmatch(r"BOOL|FLOAT(16|32|64)|U?INT(8|16|32|64)|COMPLEX(64|128)", name)
}

# The type code of BlockwiseQuantization in the union of quantization details, by file identifier.
BLOCKWISE_TYPE_CODES = {TFLITE: 2, CIRCLE: 3}

# `OperatorCodeField.DEPRECATED_CODE` is one signed byte, and holds this for all larger codes.
MAX_DEPRECATED_CODE = 127

# An offset to data after the flatbuffer is valid only if it is greater than this.
PLACEHOLDER_OFFSET = 1


class ModelField(IntEnum):
    """The slots of the root table."""

    VERSION = 0
    OPERATOR_CODES = 1
    SUBGRAPHS = 2
    DESCRIPTION = 3
    BUFFERS = 4
    METADATA_BUFFER = 5
    METADATA = 6
    SIGNATURES = 7


class SubgraphField(IntEnum):
    """The slots of a SubGraph table."""

    TENSORS = 0
    INPUTS = 1
    OUTPUTS = 2
    OPERATORS = 3
    NAME = 4


class TensorField(IntEnum):
    """The slots of a Tensor table."""

    SHAPE = 0
    TYPE = 1
    BUFFER = 2
    NAME = 3
    QUANTIZATION = 4
    IS_VARIABLE = 5
    SPARSITY = 6
    SHAPE_SIGNATURE = 7  # The shape with -1 for each dynamic dimension.
    COMPRESSED_OR_EXTERNAL = 10  # circle: a compression type. TFLite: a buffer in another file.


class QuantizationField(IntEnum):
    """The slots of a QuantizationParameters table."""

    MIN = 0
    MAX = 1
    SCALE = 2
    ZERO_POINT = 3
    DETAILS_TYPE = 4
    DETAILS = 5
    AXIS = 6


class BlockwiseField(IntEnum):
    """The slots of a BlockwiseQuantization table. Scales and zero points are tensor indices."""

    SCALES = 0
    ZERO_POINTS = 1
    BLOCK_SIZE = 2
    BLOCK_SHAPE = 3


class OperatorField(IntEnum):
    """The slots of an Operator table."""

    OPCODE_INDEX = 0
    INPUTS = 1
    OUTPUTS = 2
    OPTIONS_TYPE = 3
    OPTIONS = 4
    CUSTOM_OPTIONS = 5
    INTERMEDIATES = 8
    LARGE_OPTIONS_OFFSET = 9
    LARGE_OPTIONS_SIZE = 10
    OPTIONS2_TYPE = 11
    OPTIONS2 = 12


class OperatorCodeField(IntEnum):
    """The slots of an OperatorCode table, which all operators of one kind share."""

    DEPRECATED_CODE = 0
    CUSTOM_CODE = 1
    VERSION = 2
    CODE = 3


class BufferField(IntEnum):
    """The slots of a Buffer table. It has either data, or the offset and size of trailing data."""

    DATA = 0
    OFFSET = 1
    SIZE = 2


class EntryField(IntEnum):
    """The slots of a Metadata table (a buffer's index) and of a signature's TensorMap."""

    NAME = 0
    INDEX = 1


class SignatureField(IntEnum):
    """The slots of a SignatureDef table."""

    INPUTS = 0
    OUTPUTS = 1
    NAME = 2
    SUBGRAPH = 4


# The element types of vectors.
TEXT = "u1"
BYTES = "u1"
INTS = "<i4"
LONGS = "<i8"
FLOATS = "<f4"

ALL_SLOTS = 256  # As `TableSpec.num_slots`: every field that is not listed is a scalar.

# The vector fields of option tables, by slot. All their other fields are scalars.
_VECTORS_IN_OPTIONS = {
    "ReshapeOptions": {0: INTS},
    "SqueezeOptions": {0: INTS},
    "FullyConnectedOptions": {5: BYTES},
    "ConcatEmbeddingsOptions": {1: INTS, 2: INTS},
    "BucketizeOptions": {0: FLOATS},
    "VarHandleOptions": {0: TEXT, 1: TEXT},
    "RunModelOptions": {0: TEXT, 1: TEXT},
    "StableHLOCompositeOptions": {0: TEXT, 2: BYTES},
    "StablehloBroadcastInDimOptions": {0: LONGS},
    "StablehloCaseOptions": {0: INTS},
    "StablehloConvolutionOptions": dict.fromkeys((0, 1, 2, 3, 7, 10, 13), LONGS)
    | {4: BYTES, 16: INTS},
    "StablehloCustomCallOptions": {0: TEXT, 2: TEXT, 4: INTS, 5: BYTES},
    "StablehloDotGeneralOptions": dict.fromkeys(range(4), LONGS) | {4: INTS},
    "StablehloDynamicSliceOptions": {0: LONGS},
    "StablehloGatherOptions": dict.fromkeys((0, 1, 2, 4), LONGS),
    "StablehloPadOptions": dict.fromkeys(range(3), LONGS),
    "StablehloReduceOptions": {0: LONGS},
    "StablehloReduceWindowOptions": dict.fromkeys(range(5), LONGS),
    "StablehloScatterOptions": dict.fromkeys((1, 2, 3), LONGS),
    "StablehloSliceOptions": dict.fromkeys(range(3), LONGS),
    "StablehloTransposeOptions": {0: LONGS},
}
OPTIONS_SPECS = {
    code: TableSpec(name, ALL_SLOTS, _VECTORS_IN_OPTIONS.get(name, {}))
    for code, name in OPTIONS_NAMES.items()
}

_SPARSE_INDEX_VECTORS = {
    code: TableSpec("index vector", 1, {0: dtype})
    for code, dtype in ((1, INTS), (2, "<u2"), (3, BYTES))
}
_SPARSE_DIMENSION = TableSpec(
    "DimensionMetadata", 6, {3: _SPARSE_INDEX_VECTORS.get, 5: _SPARSE_INDEX_VECTORS.get}
)
_BLOCKWISE = TableSpec("BlockwiseQuantization", 4, {BlockwiseField.BLOCK_SHAPE: INTS})
# The two schemas number types 2 and 3 differently, but both have their only vector in one slot.
_QUANTIZATION_DETAILS = {
    1: TableSpec("CustomQuantization", 1, {0: BYTES}),
    2: _BLOCKWISE,
    3: _BLOCKWISE,
}
_QUANTIZATION = TableSpec(
    "Quantization", 7, {0: FLOATS, 1: FLOATS, 2: FLOATS, 3: LONGS, 5: _QUANTIZATION_DETAILS.get}
)
_TENSOR = TableSpec(
    "Tensor",
    11,
    {
        0: INTS,
        3: TEXT,
        4: _QUANTIZATION,
        6: TableSpec("Sparsity", 3, {0: INTS, 1: INTS, 2: [_SPARSE_DIMENSION]}),
        7: INTS,
        9: [TableSpec("VariantSubType", 3, {0: INTS})],
    },
    max_count=MAX_TENSORS,
)


def _get_options2_spec(code: int) -> TableSpec | None:
    return OPTIONS_SPECS.get(OPTIONS2_OFFSET + code)


_OPERATOR = TableSpec(
    "Operator",
    14,
    {1: INTS, 2: INTS, 4: OPTIONS_SPECS.get, 5: BYTES, 7: BYTES, 8: INTS, 12: _get_options2_spec},
    max_count=MAX_OPERATORS,
)
_ENTRY = TableSpec("entry", 2, {0: TEXT})
MODEL_SPEC = TableSpec(
    "Model",
    10,
    {
        1: [TableSpec("OperatorCode", 4, {1: TEXT})],
        2: [TableSpec("SubGraph", 7, {0: [_TENSOR], 1: INTS, 2: INTS, 3: [_OPERATOR], 4: TEXT})],
        3: TEXT,
        4: [TableSpec("Buffer", 3, {0: BYTES}, max_count=MAX_BUFFERS, may_share_vectors=True)],
        5: INTS,
        6: [_ENTRY],
        7: [TableSpec("SignatureDef", 5, {0: [_ENTRY], 1: [_ENTRY], 2: TEXT, 3: TEXT})],
        8: [TableSpec("ExternalBufferGroup", 1, {0: TEXT})],
        9: [TableSpec("ExternalBuffer", 5, {4: TEXT})],
    },
)

"""The schema of TFLITE_METADATA, a flatbuffer that describes a model's inputs and outputs to apps.

It follows metadata_schema.fbs of TFLite Support. Only the fields and enum values in use have names.
"""

from enum import IntEnum

from .flatbuffer import TableSpec
from .schema import BYTES, FLOATS, TEXT

NAME = "TFLITE_METADATA"  # The name of the metadata entry in the model.
IDENTIFIER = b"M001"
CUSTOM_DATA_ALIGNMENT = 16

# Types of associated files.
AXIS_LABELS = 2  # Names the positions along an axis.
VALUE_LABELS = 3  # Names the values in a tensor of class indices.
SCORE_CALIBRATION = 4

# Types of a tensor's content.
FEATURE = 1
IMAGE = 2
BOUNDING_BOX = 3
AUDIO = 4

# Types of process units, which are steps of preprocessing or postprocessing.
NORMALIZATION = 1
CALIBRATION_UNIT = 2
BERT = 4
SENTENCE_PIECE = 5
REGEX = 6

# Colour spaces.
RGB = 1
GRAYSCALE = 2

BOX_BOUNDARIES = 1  # The type of a box that is given by its edges.

# Slots in the tables that the unions hold.
IMAGE_COLOR_SPACE = 0
IMAGE_DEFAULT_SIZE = 1
IMAGE_WIDTH = 0
IMAGE_HEIGHT = 1
AUDIO_SAMPLE_RATE = 0
AUDIO_CHANNELS = 1
BOX_INDEX = 0  # The positions of left, top, right and bottom among a box's four values.
BOX_TYPE = 1
CONTENT_RANGE = 2  # In a Content table: the first and last axis that the properties describe.
NORMALIZATION_MEAN = 0
NORMALIZATION_STD = 1
TOKENIZER_FILES = 0  # For BERT and SentencePiece.
REGEX_PATTERN = 0
REGEX_FILES = 1


class ModelMetadataField(IntEnum):
    """The slots of the root table, ModelMetadata."""

    SUBGRAPHS = 3
    MIN_PARSER_VERSION = 7


class SubgraphMetadataField(IntEnum):
    """The slots of a SubGraphMetadata table."""

    INPUTS = 2
    OUTPUTS = 3
    INPUT_UNITS = 5
    CUSTOM_METADATA = 9


class TensorMetadataField(IntEnum):
    """The slots of a TensorMetadata table."""

    NAME = 0
    CONTENT = 3
    PROCESS_UNITS = 4
    FILES = 6


class FileField(IntEnum):
    """The slots of an AssociatedFile table, which names a file in the appended zip."""

    NAME = 0
    TYPE = 2


class CustomField(IntEnum):
    """The slots of a CustomMetadata table."""

    NAME = 0
    DATA = 1


class UnionField(IntEnum):
    """The slots of the union with which both Content and ProcessUnit tables begin."""

    TYPE = 0
    VALUE = 1


# TableSpec(name, number of slots, {slot: type}), where a slot is a field's position in its table.
# Slots that are not listed hold scalars. The types are:
#   TEXT, BYTES, FLOATS, "<u4"   a vector of that NumPy dtype; a string is a vector of bytes
#   (TEXT,)                      a vector of strings
#   TableSpec, [TableSpec]       one table, and a vector of tables
#   some_dict.get                a union: the type code in the preceding slot selects the table
_FILES = [TableSpec("AssociatedFile", 5, dict.fromkeys((0, 1, 3, 4), TEXT))]
_CONTENT_PROPERTIES = {
    FEATURE: TableSpec("FeatureProperties", 0),
    IMAGE: TableSpec("ImageProperties", 2, {1: TableSpec("ImageSize", 2)}),
    BOUNDING_BOX: TableSpec("BoundingBoxProperties", 3, {0: "<u4"}),
    AUDIO: TableSpec("AudioProperties", 2),
}
_UNIT_OPTIONS = {
    NORMALIZATION: TableSpec("NormalizationOptions", 2, {0: FLOATS, 1: FLOATS}),
    CALIBRATION_UNIT: TableSpec("ScoreCalibrationOptions", 2),
    3: TableSpec("ScoreThresholdingOptions", 1),
    BERT: TableSpec("BertTokenizerOptions", 1, {0: _FILES}),
    SENTENCE_PIECE: TableSpec("SentencePieceTokenizerOptions", 2, {0: _FILES, 1: _FILES}),
    REGEX: TableSpec("RegexTokenizerOptions", 2, {0: TEXT, 1: _FILES}),
}
_UNITS = [TableSpec("ProcessUnit", 2, {UnionField.VALUE: _UNIT_OPTIONS.get})]
_CONTENT = TableSpec(
    "Content", 3, {UnionField.VALUE: _CONTENT_PROPERTIES.get, 2: TableSpec("ValueRange", 2)}
)
_STATS = TableSpec("Stats", 2, {0: FLOATS, 1: FLOATS})
_TENSORS = [
    TableSpec(
        "TensorMetadata",
        7,
        {0: TEXT, 1: TEXT, 2: (TEXT,), 3: _CONTENT, 4: _UNITS, 5: _STATS, 6: _FILES},
    )
]
_GROUPS = [TableSpec("TensorGroup", 2, {0: TEXT, 1: (TEXT,)})]
_SUBGRAPH = TableSpec(
    "SubGraphMetadata",
    10,
    {
        0: TEXT,
        1: TEXT,
        2: _TENSORS,
        3: _TENSORS,
        4: _FILES,
        5: _UNITS,
        6: _UNITS,
        7: _GROUPS,
        8: _GROUPS,
        9: [TableSpec("CustomMetadata", 2, {0: TEXT, 1: BYTES})],
    },
)
ROOT_SPEC = TableSpec(
    "ModelMetadata",
    8,
    {0: TEXT, 1: TEXT, 2: TEXT, 3: [_SUBGRAPH], 4: TEXT, 5: TEXT, 6: _FILES, 7: TEXT},
)

"""The operator versions and LiteRT release that an edited graph needs. They are never lowered."""

import re
from collections.abc import Iterable

from ..graph.ir import OMITTED, Graph, Operation, Tensor
from ..graph.ops import get_op_def
from ..graph.ops.base import OpVersion
from .reader import ModelFile

MIN_RUNTIME_ENTRY = "min_runtime_version"  # Names the oldest LiteRT that can run the file.


# The versions that 8-bit tensors need, from TensorFlow's op_version.cc and runtime_version.cc.
# Operators that are not listed take int8 in their first version.
_INT8_KINDS = {
    OpVersion(2, "1.14.0"): (
        "ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_TO_SPACE_ND CONCATENATION DEQUANTIZE EQUAL "
        "GATHER GREATER GREATER_EQUAL L2_NORMALIZATION LESS LESS_EQUAL LOG_SOFTMAX LOGISTIC "
        "MAX_POOL_2D MAXIMUM MEAN MINIMUM MUL NOT_EQUAL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU6 "
        "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH "
        "SPLIT STRIDED_SLICE SUB TANH TRANSPOSE UNPACK"
    ),
    OpVersion(2, "1.15.0"): "SUM",
    OpVersion(2, "2.1.0"): "RELU",
    OpVersion(2, "2.2.0"): "TRANSPOSE_CONV",
    OpVersion(2, "2.3.0"): "BATCH_MATMUL MIRROR_PAD SPLIT_V",
    OpVersion(2, "2.4.0"): "ABS",
    OpVersion(2, "2.5.0"): "DEPTH_TO_SPACE RSQRT SQUARED_DIFFERENCE",
    OpVersion(2, "2.9.0"): "GELU",
    OpVersion(3, "1.14.0"): "CONV_2D DEPTHWISE_CONV_2D",
    OpVersion(3, "2.5.0"): "BROADCAST_TO REVERSE_V2",
    OpVersion(3, "2.8.0"): "TILE",
    OpVersion(4, "1.14.0"): "FULLY_CONNECTED",
}
_INT8_VERSIONS = {kind: version for version, kinds in _INT8_KINDS.items() for kind in kinds.split()}
# For float data and int8 weights: the versions with one scale, and with one scale per channel.
_HYBRID_VERSIONS = {
    "CONV_2D": (OpVersion(2, "1.14.0"), OpVersion(5, "2.4.0")),
    "DEPTHWISE_CONV_2D": (OpVersion(4, "2.2.0"), OpVersion(6, "2.3.0")),
    "EMBEDDING_LOOKUP": (OpVersion(), OpVersion(4, "2.18.0")),
    "FULLY_CONNECTED": (OpVersion(3, "1.14.0"), OpVersion(12, "2.17.0")),
}
_FLOAT16_DEQUANTIZE = OpVersion(3, "1.15.0")
_PER_CHANNEL_DEQUANTIZE = OpVersion(5, "2.7.0")


def find_version_increases(old: Graph, new: Graph) -> dict[int, OpVersion]:
    """Return the version of each operator that needs a higher one than before, by new position."""
    increases = {}
    for position, operation in enumerate(new.operations):
        # `index` is the position in the original file. Added operators have higher ones.
        is_new = operation.index >= len(old.operations)
        reads_new_tensor = max(operation.inputs, default=0) >= len(old.tensors)
        if is_new or reads_new_tensor:
            old_version = OpVersion()
        else:
            old_version = _compute_version(old.operations[operation.index], old)
        new_version = _compute_version(operation, new)
        if new_version > old_version:
            increases[position] = new_version
    return increases


def find_required_versions(graph: Graph) -> dict[int, OpVersion]:
    """Return the version that each operator needs, by position."""
    return {position: _compute_version(op, graph) for position, op in enumerate(graph.operations)}


def _compute_version(operation: Operation, graph: Graph) -> OpVersion:
    """Return the lowest version of an operator that supports its tensors and options."""
    compute = get_op_def(operation).version
    for_options = compute(operation, graph.tensors) if compute else OpVersion()
    return max(for_options, _find_version_for_types(operation, graph))


def _find_version_for_types(operation: Operation, graph: Graph) -> OpVersion:
    inputs = [graph.tensors[index] for index in operation.inputs if index != OMITTED]
    data = next((tensor for tensor in inputs if tensor.is_real), None)
    if data is None:
        return OpVersion()
    if operation.kind == "DEQUANTIZE" and data.type_name == "float16":
        return _FLOAT16_DEQUANTIZE
    if operation.kind == "DEQUANTIZE" and _has_scale_per_channel(data):
        return _PER_CHANNEL_DEQUANTIZE
    is_hybrid = inputs[0].dtype.kind != "i" or operation.kind == "EMBEDDING_LOOKUP"
    if operation.kind in _HYBRID_VERSIONS and is_hybrid and inputs[1].type_name == "int8":
        per_tensor, per_channel = _HYBRID_VERSIONS[operation.kind]
        return per_channel if _has_scale_per_channel(inputs[1]) else per_tensor
    if data.type_name == "int8":
        return _INT8_VERSIONS.get(operation.kind, OpVersion())
    return OpVersion()


def _has_scale_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale.size > 1


def update_min_runtime(source: ModelFile, versions: Iterable[OpVersion]) -> dict[str, bytes]:
    """Return a new min_runtime_version entry if `versions` need a later release, or else {}."""
    if MIN_RUNTIME_ENTRY not in source.metadata:
        return {}
    current = source.metadata[MIN_RUNTIME_ENTRY].tobytes()
    releases = [current, *(version.release.encode() for version in versions)]
    latest = max(releases, key=_parse_release)
    if latest == current:
        return {}
    return {MIN_RUNTIME_ENTRY: latest.ljust(len(current), b"\0")}


def _parse_release(release: bytes) -> list[int]:
    """Return the numbers in a release such as b"2.14.0", ignoring padding and any other bytes."""
    return [int(number) for number in re.findall(rb"\d{1,9}", release)]

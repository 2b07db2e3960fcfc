"""Reading and validation of a Tensor table: its shape, type, quantization and data.

Errors from `read_tensor` begin with a verb; the caller puts the tensor's name in front of them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import ModelError
from ..graph.bit_packing import BFLOAT16, SUB_BYTE_TYPES, integer_limits, stored_bits
from ..graph.ir import Quantization, Tensor, format_shape
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.storage import real_values
from ..kernels.arrays import Array, Shape
from . import schema
from .flatbuffer import Table, Vector
from .schema import BlockwiseField, QuantizationField, TensorField
from .sparsity import decode_sparse_positions

# The dtype used in computation for each type that NumPy lacks. A variant is a list of tensors.
_COMPUTE_DTYPES = {name: sub_byte.dtype for name, sub_byte in SUB_BYTE_TYPES.items()} | {
    BFLOAT16: np.float32,
    "variant": np.float32,
    "resource": np.int32,
}
_MAX_SCALE = 1e30


def get_buffer(buffers: Sequence[Vector], index: int, referrer: str) -> Array:
    """Return a buffer's bytes. `referrer` names what holds the index, for the error message."""
    if index >= max(1, len(buffers)):  # Buffer 0 is always valid: it stands for no data.
        raise ModelError(f"{referrer} refers to buffer {index}, but there are {len(buffers)}")
    return buffers[index].array if buffers else np.zeros(0, np.uint8)


def read_tensor(table: Table, buffers: Sequence[Vector], is_layer_parameter: bool) -> Tensor:
    """Return the tensor that a table describes, with its data as a view of the buffer.

    A tensor in an unsupported form is marked as `unreadable`; only damage raises an error.
    """
    rank = len(table.array(TensorField.SHAPE))
    if rank > MAX_RANK:
        raise ModelError(f"has rank {rank}; the limit is {MAX_RANK}")
    content = get_buffer(buffers, table.get(TensorField.BUFFER, "I"), "it")
    has_data = content.size > 0
    shape, signature = _read_shape(table, has_data)
    type_code = table.get(TensorField.TYPE, "b")
    type_name = schema.TYPE_NAMES.get(type_code, str(type_code))
    tensor = Tensor(
        table.text(TensorField.NAME),
        shape,
        schema.DTYPES.get(type_code, np.dtype(_COMPUTE_DTYPES.get(type_name.lower(), np.uint8))),
        signature=signature,
        variable=bool(table.get(TensorField.IS_VARIABLE, "B")),
        stored_as=None if type_code in schema.DTYPES else type_name.lower(),
    )

    sparsity = table.table(TensorField.SPARSITY)
    is_known_type = tensor.stored_as is None or tensor.stored_as in _COMPUTE_DTYPES
    is_handle = tensor.stored_as in ("variant", "resource")
    if (
        not is_known_type
        or (is_handle and has_data)
        or (tensor.stored_as in SUB_BYTE_TYPES and sparsity)
    ):
        return replace(tensor, unreadable=f"has the type {type_name}, which is not supported")
    # The field's size differs between the two schemas, so its raw bytes are tested.
    if any(table.scalars.get(TensorField.COMPRESSED_OR_EXTERNAL, b"")[:4]):
        return replace(tensor, unreadable="is compressed or stored in another file")

    quantization = _read_quantization(
        table.table_or_empty(TensorField.QUANTIZATION), tensor, is_layer_parameter and has_data
    )
    tensor = replace(tensor, quantization=quantization)
    return _attach_data(tensor, content, sparsity) if has_data or sparsity else tensor


def _read_shape(table: Table, has_data: bool) -> tuple[Shape, Shape | None]:
    """Return a tensor's shape, and its shape signature (-1 for a dynamic dimension) if any."""
    shape = table.numbers(TensorField.SHAPE)
    signature = table.numbers(TensorField.SHAPE_SIGNATURE)[: MAX_RANK + 1] or None
    if -1 in shape and not has_data:  # Some writers put dynamic dimensions in the shape itself.
        signature = signature or shape
        shape = tuple(1 if size == -1 else size for size in shape)
    if min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise ModelError(
            f"has the shape {format_shape(shape)}; the limit is {MAX_ELEMENTS:,} elements"
        )
    return shape, signature


def _attach_data(tensor: Tensor, content: Array, sparsity: Table | None) -> Tensor:
    """Return `tensor` with the bytes in `content` as its data. Sparse and packed data stay flat."""
    positions = decode_sparse_positions(sparsity, tensor.shape) if sparsity else None
    num_values = tensor.size if positions is None else len(positions)
    num_bytes = (num_values * stored_bits(tensor) + 7) // 8
    if content.size != num_bytes:
        raise ModelError(
            f"needs {num_bytes} bytes for {tensor.type_name} {format_shape(tensor.shape)}, but its "
            f"buffer has {content.size}"
        )
    if tensor.stored_as in SUB_BYTE_TYPES:  # Several values are packed into each byte.
        return replace(tensor, data=content.view(np.uint8))
    data = content.view(np.uint16 if tensor.stored_as else tensor.dtype)  # uint16 holds bfloat16.
    if not sparsity:
        data = data.reshape(tensor.shape)
    return replace(tensor, data=data, positions=positions)


def attach_blockwise_scales(
    tables: Sequence[Table],
    tensors: Sequence[Tensor],
    identifier: bytes,
    scale_cache: dict[int, Array],
) -> list[Tensor]:
    """Return `tensors` with the quantization of blockwise-quantized weights filled in.

    Such weights keep their scales in another tensor, which is then marked as unreadable.
    `scale_cache` holds decoded scales by buffer index, so that subgraphs share one copy.
    """
    result = list(tensors)
    for index, (table, tensor) in enumerate(zip(tables, tensors, strict=True)):
        parameters = table.table_or_empty(TensorField.QUANTIZATION)
        details_type = parameters.get(QuantizationField.DETAILS_TYPE, "B")
        if not details_type:
            continue
        details = parameters.table_or_empty(QuantizationField.DETAILS)
        is_blockwise = details_type == schema.BLOCKWISE_TYPE_CODES[identifier]
        if not (_is_supported_blockwise(tensor, details) and is_blockwise):
            result[index] = replace(tensor, unreadable="has a quantization that is not supported")
        elif tensor.data is not None:
            scales_index = details.get(BlockwiseField.SCALES, "i")
            scales = tensors[scales_index] if 0 <= scales_index < len(tensors) else None
            block_size = details.get(BlockwiseField.BLOCK_SIZE, "i")
            quantization = _make_blockwise_quantization(tensor, scales, block_size)
            buffer_index = tables[scales_index].get(TensorField.BUFFER, "I")
            shared_scale = scale_cache.setdefault(buffer_index, quantization.scale)
            result[index] = replace(tensor, quantization=replace(quantization, scale=shared_scale))
            result[scales_index] = replace(
                tensors[scales_index], data=None, unreadable="holds the scales of blocks"
            )
    return result


def _is_supported_blockwise(tensor: Tensor, details: Table) -> bool:
    """Return whether weights are dense, signed and symmetric, with blocks along the last axis."""
    return bool(
        details.get(BlockwiseField.ZERO_POINTS, "i") <= 0  # No tensor of zero points.
        and all(size == 1 for size in details.numbers(BlockwiseField.BLOCK_SHAPE)[:-1])
        and tensor.dtype == np.int8
        and tensor.positions is None
    )


def _make_blockwise_quantization(
    tensor: Tensor, scales: Tensor | None, block_size: int
) -> Quantization:
    """Return the quantization for `tensor`, given a float16 tensor with one scale per block."""
    has_whole_blocks = block_size > 0 and tensor.shape and tensor.shape[-1] % block_size == 0
    if (
        not has_whole_blocks
        or scales is None
        or scales.data is None
        or scales.dtype != np.float16
        or scales.size * block_size != tensor.size
    ):
        raise ModelError(f"the tensor '{tensor.name}' lacks a scale for each block of {block_size}")
    scale = real_values(scales).reshape(-1)
    if not ((scale >= 0) & (scale < np.inf)).all():
        raise ModelError(f"the tensor '{tensor.name}' has a scale that is negative or not finite")
    return Quantization(scale, np.broadcast_to(np.int64(0), scale.shape), block=block_size)


def _read_quantization(table: Table, tensor: Tensor, is_weights: bool) -> Quantization | None:
    """Return a tensor's per-tensor or per-channel quantization, or None if it has none.

    Converters give an all-zero filter the scale 0, so that is valid for weights and for single
    channels. For any other tensor, scales that are all 0 mean that it is not quantized.
    """
    scale = np.array(table.array(QuantizationField.SCALE), np.float32)
    has_scale = scale.size > 0 if is_weights else scale.any()
    if tensor.dtype.kind not in "iu" or not has_scale:
        return None
    zero_point = np.array(table.array(QuantizationField.ZERO_POINT), np.int64)
    if zero_point.size <= 1:
        zero_point = np.resize(zero_point, scale.size)
    axis = 0 if len(tensor.shape) == 1 else table.get(QuantizationField.AXIS, "i")
    is_per_channel = scale.size > 1
    if is_per_channel and not (0 <= axis < len(tensor.shape) and tensor.shape[axis] == scale.size):
        raise ModelError(f"has {scale.size} scales for axis {axis} of {format_shape(tensor.shape)}")
    min_scale = 0 if is_per_channel or is_weights else np.finfo(np.float32).tiny
    is_valid = (scale >= min_scale) & (scale < _MAX_SCALE)
    if not is_valid.all():
        raise ModelError(f"has the quantization scale {scale[~is_valid][0]}")
    qmin, qmax = integer_limits(tensor)
    if zero_point.size != scale.size or zero_point.min() < qmin or zero_point.max() > qmax:
        raise ModelError(
            f"has zero points that do not fit its scales or the type {tensor.type_name}"
        )
    return Quantization(scale, zero_point, axis)

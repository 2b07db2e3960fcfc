"""Reads a tensor's table: its shape, type, quantization and data."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import ModelError
from ..graph.ir import Quantization, Tensor, show
from ..graph.limits import MAX_ELEMENTS, MAX_RANK
from ..graph.packing import BFLOAT16, NARROW, code_limits, stored_bits
from ..graph.storage import real_values
from ..kernels.arrays import Array
from . import schema
from .sparsity import sparse_positions
from .tree import Table, Vector

# What is computed with in place of the types that NumPy lacks. A variant is a list of tensors.
_STAND_INS = {name: narrow.dtype for name, narrow in NARROW.items()} | {
    BFLOAT16: np.float32,
    "variant": np.float32,
    "resource": np.int32,
}


def buffer_at(buffers: Sequence[Vector], index: int, owner: str) -> Array:
    if index >= max(1, len(buffers)):
        raise ModelError(f"{owner} refers to buffer {index}, but there are {len(buffers)}")
    return buffers[index].array if buffers else np.zeros(0, np.uint8)


def read_tensor(table: Table, buffers: Sequence[Vector], is_of_layer: bool) -> Tensor:
    if len(table.array(schema.Tensor.SHAPE)) > MAX_RANK:
        raise ModelError(
            f"has rank {len(table.array(schema.Tensor.SHAPE))}; the limit is {MAX_RANK}"
        )
    content = buffer_at(buffers, table.get(schema.Tensor.BUFFER, "I"), "it")
    shape = table.numbers(schema.Tensor.SHAPE)
    signature = table.numbers(schema.Tensor.SIGNATURE)[: MAX_RANK + 1] or None
    if -1 in shape and not content.size:  # Some writers leave open sizes in the shape itself.
        shape, signature = tuple(abs(n) if n == -1 else n for n in shape), signature or shape
    if min(shape, default=0) < 0 or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
        raise ModelError(f"has the shape {show(shape)}; the limit is {MAX_ELEMENTS:,} elements")
    code = table.get(schema.Tensor.TYPE, "b")
    name = schema.TYPE_NAMES.get(code, str(code))
    tensor = Tensor(
        table.text(schema.Tensor.NAME),
        shape,
        schema.DTYPES.get(code, np.dtype(_STAND_INS.get(name.lower(), np.uint8))),
        signature=signature,
        variable=bool(table.get(schema.Tensor.IS_VARIABLE, "B")),
        stored_as=None if code in schema.DTYPES else name.lower(),
    )
    parameters = table.table(schema.Tensor.QUANTIZATION) or Table()
    sparsity, is_narrow = table.table(schema.Tensor.SPARSITY), tensor.stored_as in NARROW
    is_handle = tensor.stored_as in ("variant", "resource")
    is_known = tensor.stored_as in (None, *_STAND_INS)
    if not is_known or (is_handle and content.size) or (is_narrow and sparsity):
        return replace(tensor, unreadable=f"has the type {name}, which is not supported")
    if any(table.scalars.get(schema.Tensor.ELSEWHERE, b"")[:4]):
        return replace(tensor, unreadable="is compressed or stored in another file")
    grid = _read_quantization(parameters, tensor, is_of_layer and bool(content.size))
    tensor = replace(tensor, quantization=grid)
    if not content.size and not sparsity:
        return tensor
    positions = sparse_positions(sparsity, shape) if sparsity else None
    count = tensor.size if positions is None else len(positions)
    if content.size != (size := -(-count * stored_bits(tensor) // 8)):
        raise ModelError(
            f"needs {size} bytes for {tensor.type_name} {show(shape)}, but its buffer has "
            f"{content.size}"
        )
    values = content.view(
        np.uint8 if is_narrow else np.uint16 if tensor.stored_as else tensor.dtype
    )
    data: Array = values if sparsity or is_narrow else values.reshape(shape)
    return replace(tensor, data=data, positions=positions)


def with_blocks(
    tables: Sequence[Table], tensors: Sequence[Tensor], identifier: bytes, known: dict[int, Array]
) -> list[Tensor]:
    """Blockwise weights have their scales in another tensor, which then counts for nothing else.

    `known` has those of earlier subgraphs by buffer, so that they take memory once.
    """
    result = list(tensors)
    for index, (table, tensor) in enumerate(zip(tables, tensors, strict=True)):
        parameters = table.table(schema.Tensor.QUANTIZATION) or Table()
        if not (kind := parameters.get(schema.Quantization.DETAILS_TYPE, "B")):
            continue
        details = parameters.table(schema.Quantization.DETAILS) or Table()
        is_plain = details.get(schema.Blockwise.ZERO_POINTS, "i") <= 0 and not any(
            size != 1 for size in details.numbers(schema.Blockwise.SHAPE)[:-1]
        )
        is_signed = tensor.dtype == np.int8 and tensor.positions is None
        if kind != schema.BLOCKWISE[identifier] or not (is_plain and is_signed):
            result[index] = replace(tensor, unreadable="has a quantization that is not supported")
        elif tensor.data is not None:
            place = details.get(schema.Blockwise.SCALES, "i")
            scales = tensors[place] if 0 <= place < len(tensors) else tensor
            grid = _block_quantization(tensor, scales, details.get(schema.Blockwise.SIZE, "i"))
            shared = known.setdefault(tables[place].get(schema.Tensor.BUFFER, "I"), grid.scale)
            result[index] = replace(tensor, quantization=replace(grid, scale=shared))
            result[place] = replace(scales, data=None, unreadable="holds the scales of blocks")
    return result


def _block_quantization(tensor: Tensor, scales: Tensor, block: int) -> Quantization:
    fits = block > 0 and tensor.shape and not tensor.shape[-1] % block
    is_there = scales.data is not None and scales.dtype == np.float16
    if not (fits and is_there and scales.size * block == tensor.size):
        raise ModelError(f"the tensor '{tensor.name}' lacks a scale for each block of {block}")
    scale = real_values(scales).reshape(-1)
    if not ((scale >= 0) & (scale < np.inf)).all():
        raise ModelError(f"the tensor '{tensor.name}' has a scale that is negative or not finite")
    return Quantization(scale, np.broadcast_to(np.int64(0), scale.shape), block=block)


def _read_quantization(table: Table, tensor: Tensor, is_weights: bool) -> Quantization | None:
    """Converters give a filter of zeros the scale 0. Elsewhere, that stands for no scale at all."""
    scale = np.array(table.array(schema.Quantization.SCALE), np.float32)
    may_vanish = scale.size > 1 or is_weights
    if tensor.dtype.kind not in "iu" or not (scale.size if is_weights else scale.any()):
        return None
    zero_point = np.array(table.array(schema.Quantization.ZERO_POINT), np.int64)
    if zero_point.size <= 1:
        zero_point = np.resize(zero_point, scale.size)
    axis = 0 if len(tensor.shape) == 1 else table.get(schema.Quantization.DIMENSION, "i")
    if scale.size > 1 and not (0 <= axis < len(tensor.shape) and tensor.shape[axis] == scale.size):
        raise ModelError(f"has {scale.size} scales for axis {axis} of {show(tensor.shape)}")
    least = 0 if may_vanish else np.finfo(np.float32).tiny
    if not (usable := (scale >= least) & (scale < 1e30)).all():
        raise ModelError(f"has the quantization scale {scale[~usable][0]}")
    lowest, highest = code_limits(tensor)
    if zero_point.size != scale.size or zero_point.min() < lowest or zero_point.max() > highest:
        raise ModelError(
            f"has zero points that do not fit its scales or the type {tensor.type_name}"
        )
    return Quantization(scale, zero_point, axis)

"""Helpers that edit a model's flatbuffer with LiteRT's schema bindings, as only converters do."""

import numpy as np

from onert_train import load
from tests.circle.helpers import pack, tflite, unpack


def edit_flatbuffer(model, edit):
    """Return the model after `edit(root, first_subgraph)` has changed its unpacked file."""
    root = unpack(model.to_bytes())
    edit(root, root.subgraphs[0])
    return load(pack(root))


def with_metadata(model, **entries):
    """Return the model with these metadata entries, each given as bytes."""

    def add_metadata(root, subgraph):
        for name, content in entries.items():
            entry = tflite.MetadataT()
            entry.name = name
            entry.buffer = len(root.buffers)
            buffer = tflite.BufferT()
            buffer.data = np.frombuffer(content, np.uint8)
            root.buffers.append(buffer)
            root.metadata = [*(root.metadata or ()), entry]

    return edit_flatbuffer(model, add_metadata)


def read_metadata_entries(model):
    """Return the bytes of each of the model's metadata entries, by name."""
    root = unpack(model.to_bytes())
    entries = root.metadata or ()
    return {entry.name.decode(): bytes(root.buffers[entry.buffer].data) for entry in entries}


def with_signature(model):
    """Return the model with a signature that names its inputs x0, x1... and outputs y0, y1..."""

    def make_tensor_maps(prefix, indices):
        tensor_maps = [tflite.TensorMapT() for _ in indices]
        for position, tensor_map in enumerate(tensor_maps):
            tensor_map.name = f"{prefix}{position}"
            tensor_map.tensorIndex = indices[position]
        return tensor_maps

    def add_signature(root, subgraph):
        signature = tflite.SignatureDefT()
        signature.signatureKey = "serving_default"
        signature.inputs = make_tensor_maps("x", subgraph.inputs)
        signature.outputs = make_tensor_maps("y", subgraph.outputs)
        root.signatureDefs = [signature]

    return edit_flatbuffer(model, add_signature)


def read_operator_version(model, operator_name):
    """Return the version that the model's file declares for a builtin operator."""
    builtin_code = getattr(tflite.BuiltinOperator, operator_name)
    codes = unpack(model.to_bytes()).operatorCodes
    return next(code.version for code in codes if code.builtinCode == builtin_code)


def pack_int32(*numbers):
    """Return the numbers as little-endian int32 bytes."""
    return np.array(numbers, "<i4").tobytes()

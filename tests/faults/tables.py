"""Files that only a converter would write, made with LiteRT's own schema bindings."""

import numpy as np

from onert_train import load
from tests.circle.test_files import pack, tflite, unpack


def patched(model, change):
    """`change` gets the file's root and its first subgraph."""
    root = unpack(model.to_bytes())
    change(root, root.subgraphs[0])
    return load(pack(root))


def with_metadata(model, **entries):
    def add(root, subgraph):
        for name, content in entries.items():
            entry, buffer = tflite.MetadataT(), tflite.BufferT()
            entry.name, entry.buffer = name, len(root.buffers)
            buffer.data = np.frombuffer(content, np.uint8)
            root.buffers.append(buffer)
            root.metadata = [*(root.metadata or ()), entry]

    return patched(model, add)


def metadata_of(model):
    root = unpack(model.to_bytes())
    return {e.name.decode(): bytes(root.buffers[e.buffer].data) for e in root.metadata or ()}


def with_signature(model):
    def entries(prefix, indices):
        result = [tflite.TensorMapT() for _ in indices]
        for position, entry in enumerate(result):
            entry.name, entry.tensorIndex = f"{prefix}{position}", indices[position]
        return result

    def add(root, subgraph):
        signature = tflite.SignatureDefT()
        signature.signatureKey = "serving_default"
        signature.inputs = entries("x", subgraph.inputs)
        signature.outputs = entries("y", subgraph.outputs)
        root.signatureDefs = [signature]

    return patched(model, add)


def version_of(model, kind):
    number, codes = getattr(tflite.BuiltinOperator, kind), unpack(model.to_bytes()).operatorCodes
    return next(code.version for code in codes if code.builtinCode == number)


def words(*numbers):
    return np.array(numbers, "<i4").tobytes()

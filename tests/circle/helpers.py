"""Helpers that make and inspect model files with LiteRT's own schema bindings."""

import io
import zipfile

import flatbuffers

from onert_train import Data, Settings
from tests.support import blobs, require

tflite = require("ai_edge_litert.schema_py_generated")
X, Y = blobs()


def unpack(content):
    """Return a file's bytes as a mutable `ModelT`."""
    return tflite.ModelT.InitFromPackedBuf(content, 0)


def pack(model):
    """Return the bytes of a `ModelT`."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def append_text_files(content, **files):
    """Return `content` with an appended zip that holds NAME.txt for each keyword argument."""
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        for name, text in files.items():
            archive.writestr(f"{name}.txt", text)
    return stream.getvalue()


def train_to_bytes(model):
    """Train `model` for one epoch on X and Y, and return its file."""
    model.fit(Data(X, Y), Settings(epochs=1, learning_rate=0.01, batch_size=8))
    return model.to_bytes()

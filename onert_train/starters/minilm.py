"""all-MiniLM-L6-v2, a BERT encoder whose output is a sentence embedding.

Wang et al. 2020, "MiniLM". Reimers and Gurevych 2019, "Sentence-BERT".
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..builder import GraphBuilder
from ..circle.dataset_metadata import Preprocessing
from ..data.text.tokenizer import read_tokenizer_file
from ..kernels.arrays import Array, Shape
from .base import WEIGHTS_FILE, Network
from .hub import read_weights

TOKENIZER_FILE = "tokenizer.json"

_LAYERS = 6
_HEADS = 12
_LAYER_NORM_EPSILON = 1e-12
_MASKED_SCORE = -1e4


class _Encoder:
    """Adds BERT's layers with the weights of a transformers checkpoint."""

    def __init__(self, builder: GraphBuilder, weights: Mapping[str, Array], length: int) -> None:
        self._op = builder.op
        self._weights = weights
        self._length = length

    def embed(self, ids: int) -> int:
        """Look the tokens up, and add the embeddings of their positions and of segment 0."""
        words, positions, segments = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = self._op("GATHER", words, ids, name="embeddings")
        x = self._op("ADD", x, (positions[: self._length] + segments[0])[None])
        return self._normalize(x, "embeddings.LayerNorm")

    def add_layer(self, x: int, prefix: str, attention_bias: int) -> int:
        op = self._op
        attended = self._attend(x, f"{prefix}.attention.self", attention_bias)
        x = op("ADD", x, self._project(attended, f"{prefix}.attention.output.dense"))
        x = self._normalize(x, f"{prefix}.attention.output.LayerNorm")
        hidden = op("GELU", self._project(x, f"{prefix}.intermediate.dense"))
        x = op("ADD", x, self._project(hidden, f"{prefix}.output.dense"))
        return self._normalize(x, f"{prefix}.output.LayerNorm")

    def _attend(self, x: int, prefix: str, bias: int) -> int:
        op = self._op
        width = len(self._weights[f"{prefix}.query.bias"])

        def split_heads(name: str, order: list[int]) -> int:
            projected = self._project(x, f"{prefix}.{name}")
            return op("TRANSPOSE", op("RESHAPE", projected, [1, self._length, _HEADS, -1]), order)

        queries = split_heads("query", [0, 2, 1, 3])
        scores = op("BATCH_MATMUL", queries, split_heads("key", [0, 2, 3, 1]))
        scores = op("ADD", op("MUL", scores, [(width / _HEADS) ** -0.5]), bias)
        mixed = op("BATCH_MATMUL", op("SOFTMAX", scores), split_heads("value", [0, 2, 1, 3]))
        return op("RESHAPE", op("TRANSPOSE", mixed, [0, 2, 1, 3]), [1, self._length, width])

    def _project(self, x: int, name: str) -> int:
        parameters = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return self._op("FULLY_CONNECTED", x, *parameters, keep_num_dims=True, name=name)

    def _normalize(self, x: int, name: str) -> int:
        """Add a layer norm from elementary operators, since the file formats have none."""
        op = self._op
        centered = op("SUB", x, op("MEAN", x, [2], keep_dims=True))
        variance = op("MEAN", op("MUL", centered, centered), [2], keep_dims=True)
        x = op("MUL", centered, op("RSQRT", op("ADD", variance, [_LAYER_NORM_EPSILON])))
        x = op("MUL", x, self._weights[f"{name}.weight"])
        return op("ADD", x, self._weights[f"{name}.bias"], name=name)


def build_minilm(builder: GraphBuilder, size: Shape, files: Mapping[str, Path]) -> Network:
    """Add the encoder, the mean over the real tokens, and an L2 normalization."""
    (length,) = size
    op = builder.op
    encoder = _Encoder(builder, read_weights(files[WEIGHTS_FILE]), length)
    ids = builder.input((1, length), np.int32, name="input_ids")
    mask = builder.input((1, length), np.int32, name="attention_mask")
    is_token = op("CAST", mask, dtype=np.float32)
    is_padding = op("SUB", [1.0], op("RESHAPE", is_token, [1, 1, 1, length]))
    attention_bias = op("MUL", is_padding, [_MASKED_SCORE])
    x = encoder.embed(ids)
    for layer in range(_LAYERS):
        x = encoder.add_layer(x, f"encoder.layer.{layer}", attention_bias)
    # Dividing by the number of tokens would be undone by the normalization.
    pooled = op("SUM", op("MUL", x, op("RESHAPE", is_token, [1, length, 1])), [1])
    embedding = op("L2_NORMALIZATION", pooled, name="embedding")
    tokenizer = read_tokenizer_file(files[TOKENIZER_FILE])
    return Network(ids, embedding, Preprocessing(tokenizer=tokenizer))

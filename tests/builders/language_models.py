"""Tiny language models, their LiteRT-LM bundles and chat data, and LiteRT as their reference."""

import json
from dataclasses import replace
from functools import cache
from zlib import crc32

import numpy as np

from onert_train import load
from onert_train.graph.ir import Quantization
from onert_train.graph.storage import with_values
from tests.builders.flatbuffer_edits import edit_flatbuffer
from tests.circle.helpers import tflite
from tests.graph.subgraph_models import SubgraphBuilder
from tests.number_types import make_quantization
from tests.support import normal, require

ARCHITECTURES = "llama", "qwen3", "gemma"
VOCAB_SIZE = 64
HIDDEN_SIZE = 64
NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 16
CONTEXT_LENGTH = 40
SLIDING_WINDOW = 4
INT4_BLOCK_SIZE = 32

SPECIAL_TOKENS = ["<pad>", "<s>", "<end>", "<user>", "<model>", "<system>", "<unk>"]
FACTS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black as night"}
PHRASES = "what colour is the", "how do I freeze my card", "be brief", "and a b c d e f ? . , é"
WORDS = " ".join([*PHRASES, *FACTS, *FACTS.values()]).split()
TOKENS = SPECIAL_TOKENS + WORDS + [f"w{n}" for n in range(VOCAB_SIZE - len(SPECIAL_TOKENS + WORDS))]
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "<{{ 'model' if m.role == 'assistant' else m.role }}> {{ m.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}<model> {% endif %}"
)


def to_token_ids(text):
    """Return the token ids of a text whose tokens are separated by spaces."""
    return [TOKENS.index(word) for word in text.split()]


def make_chats(facts=FACTS):
    """Return one record with a prompt and a completion for each fact."""
    return [
        {"prompt": f"what colour is the {thing} ?", "completion": colour}
        for thing, colour in facts.items()
    ]


def write_chats(path, records=None):
    path.write_text("".join(json.dumps(record) + "\n" for record in records or make_chats()))
    return path


def write_tokenizer(path, tokens=TOKENS):
    """Write a Hugging Face tokenizer with one token per word, and return `path`."""
    tokenizers = require("tokenizers")
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    path.parent.mkdir(exist_ok=True)
    tokenizer.save(str(path))
    return path


class TransformerBuilder(SubgraphBuilder):
    """A builder of two-layer decoders with grouped-query attention and weights of `bits` bits.

    "llama" is the plain architecture. "qwen3" normalizes queries and keys. "gemma" has a sliding
    window in its first layer, and soft-caps attention scores and logits.
    """

    def __init__(self, architecture, bits):
        super().__init__()
        self.architecture = architecture
        self.bits = bits
        self.block_scales = {}  # By the tensor index of 4-bit weights.

    def add_weights(self, name, rows, columns, bits):
        values = normal(rows, columns, seed=crc32(name.encode())) / columns**0.5
        index = self.constant(values, name=name)
        empty = replace(self._tensors[index], data=None, dtype=np.dtype(np.int8))
        if bits == 8:
            quantization = make_quantization(np.abs(values).max(1) / 127)
            self._tensors[index] = with_values(empty, values, quantization)
        elif bits == 4:
            scales = (np.abs(values).reshape(-1, INT4_BLOCK_SIZE).max(1) / 7).astype(np.float16)
            zero_points = np.zeros(len(scales), int)
            blockwise = Quantization(scales.astype(np.float32), zero_points, block=INT4_BLOCK_SIZE)
            quantized = with_values(replace(empty, stored_as="int4"), values, blockwise)
            # A placeholder, which `to_bytes` replaces with the block scales.
            self._tensors[index] = replace(quantized, quantization=make_quantization(1))
            self.block_scales[index] = scales
        elif bits == 16:
            self._tensors[index] = with_values(replace(empty, dtype=np.dtype(np.float16)), values)
            return self.op("DEQUANTIZE", index, dtype=np.float32)
        return index

    def linear(self, x, name, units):
        weights = self.add_weights(name, units, self.shape(x)[-1], self.bits)
        return self.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=True, name=f"{name}/out")

    def scale(self, x, factor):
        return self.op("MUL", x, self.constant(float(factor)))

    def rms_norm(self, x):
        def decomposition(b, x):
            mean = b.op("MEAN", b.op("MUL", x, x), [-1], keep_dims=True)
            return b.op("MUL", x, b.op("RSQRT", b.op("ADD", mean, b.constant(1e-6))))

        return self.composite(self.subgraph(decomposition, x), x)[0]

    def soft_cap(self, x, cap):
        if self.architecture != "gemma":
            return x
        return self.scale(self.op("TANH", self.scale(x, 1 / cap)), cap)

    def project_to_heads(self, x, name, num_heads, rope_angles=None):
        """Project `x` to [1, heads, positions, HEAD_DIM], with a rotary embedding if requested."""
        x = self.linear(x, name, num_heads * HEAD_DIM)
        x = self.op("TRANSPOSE", self.op("RESHAPE", x, [1, -1, num_heads, HEAD_DIM]), [0, 2, 1, 3])
        if rope_angles is None:
            return x
        if self.architecture == "qwen3":
            x = self.rms_norm(x)
        first, second = self.multi_op("SPLIT", 2, self.constant(3), x, num_splits=2)
        rotated = self.op("CONCATENATION", self.op("NEG", second), first, axis=3)
        cos, sin = self.op("COS", rope_angles), self.op("SIN", rope_angles)
        return self.op("ADD", self.op("MUL", x, cos), self.op("MUL", rotated, sin))

    def add_sliding_window(self, mask, positions):
        window_ends = np.arange(self.shape(mask)[-1]) + SLIDING_WINDOW - 0.5
        is_too_far = self.op("CAST", self.op("GREATER", positions, window_ends), dtype=np.float32)
        return self.op("ADD", mask, self.scale(is_too_far, -1e4))

    def attention(self, q, k, v, mask):
        num_queries = self.shape(q)[2]
        num_keys = self.shape(mask)[-1]
        q = self.op("RESHAPE", self.scale(q, HEAD_DIM**-0.5), [1, NUM_KV_HEADS, -1, HEAD_DIM])
        scores = self.soft_cap(self.op("BATCH_MATMUL", q, k, adjoint_rhs=True), 3)
        scores = self.op("RESHAPE", scores, [1, NUM_HEADS, num_queries, num_keys])
        weights = self.op("SOFTMAX", self.op("ADD", scores, mask))
        weights = self.op("RESHAPE", weights, [1, NUM_KV_HEADS, -1, num_keys])
        y = self.op("BATCH_MATMUL", weights, v, adjoint_rhs=True)
        y = self.op("TRANSPOSE", self.op("RESHAPE", y, [1, NUM_HEADS, -1, HEAD_DIM]), [0, 2, 1, 3])
        return self.op("RESHAPE", y, [1, -1, HIDDEN_SIZE])

    def swiglu(self, x, layer):
        gate = self.linear(x, f"gate{layer}", 2 * HIDDEN_SIZE)
        gate = self.op("MUL", gate, self.op("LOGISTIC", gate))
        hidden = self.op("MUL", gate, self.linear(x, f"up{layer}", 2 * HIDDEN_SIZE))
        return self.linear(hidden, f"down{layer}", HIDDEN_SIZE)

    def add_decoder(self, ids, positions, mask, update_cache):
        """Add the whole decoder and return its logits.

        `update_cache(new, name, position_axis)` returns all keys or values, given the new ones.
        """
        positions = self.op("RESHAPE", self.op("CAST", positions, dtype=np.float32), [-1, 1])
        angles = self.op("MUL", positions, np.tile(100 ** -np.linspace(0, 1, HEAD_DIM // 2), 2))
        embeddings = self.add_weights("table", VOCAB_SIZE, HIDDEN_SIZE, bits=32)
        x = self.scale(self.op("GATHER", embeddings, ids), 8)
        for layer in range(2):
            normalized = self.rms_norm(x)
            q = self.project_to_heads(normalized, f"q{layer}", NUM_HEADS, angles)
            k = self.project_to_heads(normalized, f"k{layer}", NUM_KV_HEADS, angles)
            v = self.project_to_heads(normalized, f"v{layer}", NUM_KV_HEADS)
            v = self.op("TRANSPOSE", v, [0, 1, 3, 2])
            k = update_cache(k, f"k{layer}", 2)
            v = update_cache(v, f"v{layer}", 3)
            has_window = self.architecture == "gemma" and layer == 0
            layer_mask = self.add_sliding_window(mask, positions) if has_window else mask
            attended = self.attention(q, k, v, layer_mask)
            x = self.op("ADD", x, self.linear(attended, f"o{layer}", HIDDEN_SIZE))
            x = self.op("ADD", x, self.swiglu(self.rms_norm(x), layer))
        return self.soft_cap(self.linear(self.rms_norm(x), "logits", VOCAB_SIZE), 12)

    def to_bytes(self, *outputs, **signatures):
        model = self.model(*outputs, **signatures)
        if self.block_scales:
            model = edit_flatbuffer(model, self._write_block_scales)
        return model.to_bytes()

    def _write_block_scales(self, root, subgraph):
        """Give each 4-bit tensor a BlockwiseQuantization, whose scales are a float16 tensor."""
        for index, scales in self.block_scales.items():
            rows, columns = self.shape(index)
            buffer = tflite.BufferT()
            buffer.data = scales.view(np.uint8)
            scales_tensor = tflite.TensorT()
            scales_tensor.shape = [rows, columns // INT4_BLOCK_SIZE]
            scales_tensor.type = tflite.TensorType.FLOAT16
            scales_tensor.buffer = len(root.buffers)
            details = tflite.BlockwiseQuantizationT()
            details.scales = len(subgraph.tensors)
            details.zeroPoints = -1
            details.blockSize = INT4_BLOCK_SIZE
            quantization = tflite.QuantizationParametersT()
            quantization.detailsType = tflite.QuantizationDetails.BlockwiseQuantization
            quantization.details = details
            subgraph.tensors[index].quantization = quantization
            root.buffers.append(buffer)
            subgraph.tensors.append(scales_tensor)


@cache
def make_kv_cache_model(architecture="llama", bits=32, cache_offset=0):
    """Return the bytes of a model that decodes one token per call with a KV cache.

    A nonzero `cache_offset` makes it faulty: it writes the cache that far after the position.
    """
    b = TransformerBuilder(architecture, bits)
    token = b.input((1, 1), np.int32, "tokens")
    position = b.input((1,), np.int32, "input_pos")
    write_position = b.op("ADD", position, b.constant([cache_offset]))
    caches = []

    def update_cache(new, name, position_axis):
        shape = list(b.shape(new))
        shape[position_axis] = CONTEXT_LENGTH
        start = b.op("MUL", write_position, [int(axis == position_axis) for axis in range(4)])
        old = b.input(shape, name=f"cache_{name}")
        updated = b.op("DYNAMIC_UPDATE_SLICE", old, new, start, name=f"next_cache_{name}")
        caches.append(updated)
        return updated

    mask = b.input((1, 1, 1, CONTEXT_LENGTH), name="mask")
    logits = b.add_decoder(token, position, mask, update_cache)
    return b.to_bytes(logits, *caches, decode=0)


@cache
def make_full_sequence_model(architecture="llama", bits=32, length=16, is_causal=True):
    """Return the bytes of a model that takes `length` tokens at once and has no KV cache."""
    b = TransformerBuilder(architecture, bits)
    ids = b.input((1, length), np.int32, "input_ids")
    positions = b.constant(list(range(length)))
    mask = b.constant(np.triu(np.full((length, length), -1e4), 1) * is_causal)
    return b.to_bytes(b.add_decoder(ids, positions, mask, lambda new, name, axis: new))


def write_bundle(path, model=None, tokenizer=None, template=CHAT_TEMPLATE):
    """Write a LiteRT-LM bundle with Google's builder, and return `path`."""
    library = require("litert_lm_builder")
    metadata = require("litert_lm_builder.runtime.proto.llm_metadata_pb2").LlmMetadata()
    metadata.start_token.token_str = "<s>"
    metadata.stop_tokens.add().token_str = "<end>"
    metadata.jinja_prompt_template = template
    parts = path.with_suffix(".parts")
    parts.mkdir(exist_ok=True)
    (parts / "metadata.pb").write_bytes(metadata.SerializeToString())
    (parts / "model.tflite").write_bytes(model or make_kv_cache_model())
    builder = library.LitertLmFileBuilder()
    builder.add_llm_metadata(str(parts / "metadata.pb"))
    builder.add_tflite_model(str(parts / "model.tflite"), library.TfLiteModelType.PREFILL_DECODE)
    tokenizer = tokenizer or write_tokenizer(parts / "tokenizer.json")
    if tokenizer.suffix == ".json":
        builder.add_hf_tokenizer(str(tokenizer))
    else:
        builder.add_sentencepiece_tokenizer(str(tokenizer))
    with path.open("wb") as file:
        builder.build(file)
    return path


def load_tiny_bundle(folder, architecture="llama", bits=32):
    """Load a bundle from `folder`. It is written only once, because it holds a timestamp."""
    path = folder / f"{architecture}{bits}.litertlm"
    if not path.exists():
        write_bundle(path, make_kv_cache_model(architecture, bits))
    return load(path)


def decode_in_litert(content, ids):
    """Return LiteRT's logits at each position, by calling a .tflite model's `decode` signature."""
    interpreter = require("ai_edge_litert.interpreter").Interpreter(model_content=content)
    decode = interpreter.get_signature_runner("decode")
    inputs = {
        name: np.zeros(detail["shape"], detail["dtype"])
        for name, detail in decode.get_input_details().items()
    }
    logits = []
    for position, token in enumerate(ids):
        inputs["tokens"][...] = token
        inputs["input_pos"][...] = position
        inputs["mask"][...] = np.where(np.arange(inputs["mask"].size) <= position, 0, -1e30)
        for name, output in decode(**inputs).items():
            input_name = name.removeprefix("next_")
            if input_name in inputs:
                inputs[input_name] = output
            else:
                logits.append(output.reshape(-1))
    return np.array(logits)


def mean_cross_entropy(logits, targets):
    """Return the mean cross-entropy over the positions whose target is not negative."""
    logits = np.asarray(logits, np.float64)
    targets = np.asarray(targets)
    log_probs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return -np.take_along_axis(log_probs, targets.clip(0)[..., None], -1)[targets >= 0].mean()

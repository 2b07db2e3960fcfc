"""Tiny language models in both forms, their bundles, and LiteRT's runs of them."""

import json
from dataclasses import replace
from functools import cache
from zlib import crc32

import numpy as np

from onert_train import load
from onert_train.graph.ir import Quantization
from onert_train.graph.storage import holding
from tests.circle.test_files import tflite
from tests.deployed.subgraphs import Builder
from tests.faults.number_types import grid
from tests.faults.tables import patched
from tests.support import normal, require

MARKS = ["<pad>", "<s>", "<end>", "<user>", "<model>", "<system>", "<unk>"]
FACTS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black as night"}
PHRASES = "what colour is the", "how do I freeze my card", "be brief", "and a b c d e f ? . , é"
WORDS = " ".join([*PHRASES, *FACTS, *FACTS.values()]).split()
VOCABULARY, WIDTH, HEADS, KEYS, DEPTH, CONTEXT, WINDOW = 64, 64, 4, 2, 16, 40, 4
TOKENS = MARKS + WORDS + [f"w{n}" for n in range(VOCABULARY - len(MARKS + WORDS))]
TEMPLATE = (
    "{% for m in messages %}"
    "<{{ 'model' if m.role == 'assistant' else m.role }}> {{ m.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}<model> {% endif %}"
)
STYLES = "llama", "qwen3", "gemma"


def ids_of(text):
    return [TOKENS.index(word) for word in text.split()]


def chats(facts=FACTS):
    return [{"prompt": f"what colour is the {k} ?", "completion": v} for k, v in facts.items()]


def write_chats(path, records=None):
    path.write_text("".join(json.dumps(record) + "\n" for record in records or chats()))
    return path


def write_tokenizer(path, tokens=TOKENS):
    library = require("tokenizers")
    words = library.models.WordLevel({word: n for n, word in enumerate(tokens)}, "<unk>")
    tokenizer = library.Tokenizer(words)
    tokenizer.pre_tokenizer = library.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKS)
    path.parent.mkdir(exist_ok=True)
    tokenizer.save(str(path))
    return path


class Transformer(Builder):
    """Qwen3 norms its queries and keys. Gemma has a sliding window, and caps scores and logits."""

    def __init__(self, style, bits):
        super().__init__()
        self.style, self.bits, self.scales = style, bits, {}

    def weights(self, name, rows, columns):
        values = normal(rows, columns, seed=crc32(name.encode())) / columns**0.5
        index, bits = self.constant(values, name=name), 32 if name == "table" else self.bits
        plain = replace(self._tensors[index], data=None, dtype=np.dtype(np.int8))
        if bits == 8:
            self._tensors[index] = holding(plain, values, grid(np.abs(values).max(1) / 127))
        elif bits == 4:
            scales = (np.abs(values).reshape(-1, 32).max(1) / 7).astype(np.float16)
            blocks = Quantization(scales.astype(np.float32), np.zeros(len(scales), int), block=32)
            codes = holding(replace(plain, stored_as="int4"), values, blocks)
            self._tensors[index], self.scales[index] = replace(codes, quantization=grid(1)), scales
        elif bits == 16:
            self._tensors[index] = holding(replace(plain, dtype=np.dtype(np.float16)), values)
            return self.op("DEQUANTIZE", index, dtype=np.float32)
        return index

    def layer(self, x, name, units):
        weights = self.weights(name, units, self.shape(x)[-1])
        return self.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=True, name=f"{name}/out")

    def times(self, x, factor):
        return self.op("MUL", x, self.constant(float(factor)))

    def normed(self, x):
        def plain(b, x):
            mean = b.op("MEAN", b.op("MUL", x, x), [-1], keep_dims=True)
            return b.op("MUL", x, b.op("RSQRT", b.op("ADD", mean, b.constant(1e-6))))

        return self.composite(self.subgraph(plain, x), x)[0]

    def capped(self, x, cap):
        is_capped = self.style == "gemma"
        return self.times(self.op("TANH", self.times(x, 1 / cap)), cap) if is_capped else x

    def heads(self, x, name, count, angles=None):
        x = self.op("RESHAPE", self.layer(x, name, count * DEPTH), [1, -1, count, DEPTH])
        x = self.op("TRANSPOSE", x, [0, 2, 1, 3])
        if angles is None:
            return x
        x = self.normed(x) if self.style == "qwen3" else x
        a, b = self.multi_op("SPLIT", 2, self.constant(3), x, num_splits=2)
        turned = self.op("CONCATENATION", self.op("NEG", b), a, axis=3)
        cos, sin = self.op("COS", angles), self.op("SIN", angles)
        return self.op("ADD", self.op("MUL", x, cos), self.op("MUL", turned, sin))

    def logits(self, ids, positions, mask, remember):
        """`remember` gives all keys or values from the new ones, a name and the positions' axis."""
        length, keys = self.shape(positions)[0], self.shape(mask)[-1]
        places = self.op("RESHAPE", self.op("CAST", positions, dtype=np.float32), [-1, 1])
        angles = self.op("MUL", places, np.tile(100 ** -np.linspace(0, 1, DEPTH // 2), 2))
        x = self.op("GATHER", self.weights("table", VOCABULARY, WIDTH), ids)
        x = self.times(x, 8)
        for n in range(2):
            h, hidden = self.normed(x), mask
            q, k = self.heads(h, f"q{n}", HEADS, angles), self.heads(h, f"k{n}", KEYS, angles)
            v = self.op("TRANSPOSE", self.heads(h, f"v{n}", KEYS), [0, 1, 3, 2])
            k, v = remember(k, f"k{n}", 2), remember(v, f"v{n}", 3)
            if self.style == "gemma" and not n:
                is_far = self.op("GREATER", places, np.arange(keys) + WINDOW - 0.5)
                far = self.times(self.op("CAST", is_far, dtype=np.float32), -1e4)
                hidden = self.op("ADD", mask, far)
            q = self.op("RESHAPE", self.times(q, DEPTH**-0.5), [1, KEYS, -1, DEPTH])
            scores = self.capped(self.op("BATCH_MATMUL", q, k, adjoint_rhs=True), 3)
            scores = self.op("ADD", self.op("RESHAPE", scores, [1, HEADS, length, keys]), hidden)
            shares = self.op("RESHAPE", self.op("SOFTMAX", scores), [1, KEYS, -1, keys])
            h = self.op("BATCH_MATMUL", shares, v, adjoint_rhs=True)
            h = self.op("TRANSPOSE", self.op("RESHAPE", h, [1, HEADS, -1, DEPTH]), [0, 2, 1, 3])
            x = self.op("ADD", x, self.layer(self.op("RESHAPE", h, [1, -1, WIDTH]), f"o{n}", WIDTH))
            h = self.normed(x)
            gate = self.layer(h, f"gate{n}", 2 * WIDTH)
            gate = self.op("MUL", gate, self.op("LOGISTIC", gate))
            h = self.op("MUL", gate, self.layer(h, f"up{n}", 2 * WIDTH))
            x = self.op("ADD", x, self.layer(h, f"down{n}", WIDTH))
        return self.capped(self.layer(self.normed(x), "logits", VOCABULARY), 12)

    def finished(self, *outputs, **signatures):
        model = self.model(*outputs, **signatures)
        return (patched(model, self._in_blocks) if self.scales else model).to_bytes()

    def _in_blocks(self, root, subgraph):
        for index, values in self.scales.items():
            scales, buffer = tflite.TensorT(), tflite.BufferT()
            scales.shape = [self.shape(index)[0], self.shape(index)[1] // 32]
            scales.type, scales.buffer = tflite.TensorType.FLOAT16, len(root.buffers)
            buffer.data, details = values.view(np.uint8), tflite.BlockwiseQuantizationT()
            details.scales, details.zeroPoints, details.blockSize = len(subgraph.tensors), -1, 32
            own = subgraph.tensors[index].quantization = tflite.QuantizationParametersT()
            own.detailsType, own.details = tflite.QuantizationDetails.BlockwiseQuantization, details
            root.buffers.append(buffer)
            subgraph.tensors.append(scales)


@cache
def stepwise(style="llama", bits=32, late_by=0):
    """The bytes of a model with caches. It writes them `late_by` places behind the position."""
    b, written = Transformer(style, bits), []
    token, position = b.input((1, 1), np.int32, "tokens"), b.input((1,), np.int32, "input_pos")
    place = b.op("ADD", position, b.constant([late_by]))

    def remember(new, name, axis):
        shape = [CONTEXT if a == axis else size for a, size in enumerate(b.shape(new))]
        start = b.op("MUL", place, [int(a == axis) for a in range(4)])
        old = b.input(shape, name=f"cache_{name}")
        written.append(b.op("DYNAMIC_UPDATE_SLICE", old, new, start, name=f"next_cache_{name}"))
        return written[-1]

    logits = b.logits(token, position, b.input((1, 1, 1, CONTEXT), name="mask"), remember)
    return b.finished(logits, *written, decode=0)


@cache
def whole_sequence(style="llama", bits=32, length=16, is_causal=True):
    b = Transformer(style, bits)
    ids, mask = b.input((1, length), np.int32, "input_ids"), np.full((length, length), -1e4)
    given = b.constant(list(range(length))), b.constant(np.triu(mask, 1) * is_causal)
    return b.finished(b.logits(ids, *given, lambda new, name, axis: new))


def write_bundle(path, model=None, tokenizer=None, template=TEMPLATE):
    """By Google's own builder."""
    library = require("litert_lm_builder")
    stated = require("litert_lm_builder.runtime.proto.llm_metadata_pb2").LlmMetadata()
    stated.start_token.token_str, stated.jinja_prompt_template = "<s>", template
    stated.stop_tokens.add().token_str = "<end>"
    (parts := path.with_suffix(".parts")).mkdir(exist_ok=True)
    (parts / "metadata.pb").write_bytes(stated.SerializeToString())
    (parts / "model.tflite").write_bytes(model or stepwise())
    builder = library.LitertLmFileBuilder()
    builder.add_llm_metadata(str(parts / "metadata.pb"))
    builder.add_tflite_model(str(parts / "model.tflite"), library.TfLiteModelType.PREFILL_DECODE)
    tokenizer = tokenizer or write_tokenizer(parts / "tokenizer.json")
    is_json = tokenizer.suffix == ".json"
    (builder.add_hf_tokenizer if is_json else builder.add_sentencepiece_tokenizer)(str(tokenizer))
    with path.open("wb") as file:
        builder.build(file)
    return path


def bundle(folder, style="llama", bits=32):
    path = folder / f"{style}{bits}.litertlm"  # It is written once, since it states the time.
    return load(path if path.exists() else write_bundle(path, stepwise(style, bits)))


def token_by_token(content, ids):
    """LiteRT's logits at each position, from the signature `decode` of a bare model."""
    interpreter = require("ai_edge_litert.interpreter").Interpreter(model_content=content)
    decode, rows = interpreter.get_signature_runner("decode"), []
    forms = {name: (d["shape"], d["dtype"]) for name, d in decode.get_input_details().items()}
    given = {name: np.zeros(*form) for name, form in forms.items()}
    for position, token in enumerate(ids):
        given["tokens"][...], given["input_pos"][...] = token, position
        given["mask"][...] = np.where(np.arange(given["mask"].size) <= position, 0, -1e30)
        results = {name.removeprefix("next_"): y for name, y in decode(**given).items()}
        given |= {name: y for name, y in results.items() if name in given}
        rows += [y.reshape(-1) for name, y in results.items() if name not in given]
    return np.array(rows)


def loss_of(logits, targets):
    """The mean over the positions whose target is not negative."""
    logits, targets = np.asarray(logits, np.float64), np.asarray(targets)
    logs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    return -np.take_along_axis(logs, targets.clip(0)[..., None], -1)[targets >= 0].mean()

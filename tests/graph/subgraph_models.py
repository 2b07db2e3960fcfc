"""Builds models with several subgraphs, as converters write them, and runs them in LiteRT."""

from dataclasses import replace

import numpy as np

from onert_train import GraphBuilder, load
from onert_train.circle import schema
from onert_train.circle.writer import write_new_model
from onert_train.graph.ir import Graph, Operation, Tensor
from tests.support import dense, normal, require


class SubgraphBuilder(GraphBuilder):
    """A GraphBuilder with subgraphs, control flow and resource variables.

    `others` is the list of the file's subgraphs after the first, shared by all of its builders.
    """

    def __init__(self, others=None):
        super().__init__()
        self.others = [] if others is None else others

    def graph(self, *outputs):
        return Graph(tuple(self._tensors), tuple(self._operations), tuple(self._inputs), outputs)

    def subgraph(self, function, *like):
        """Add the subgraph `function(builder, *inputs)`, and return its index.

        Its inputs have the shapes and types of the tensors in `like`.
        """
        b = SubgraphBuilder(self.others)
        b._inputs = [b._add(replace(self._tensors[i], data=None, name="")) for i in like]
        outputs = function(b, *b._inputs)
        self.others.append(b.graph(*outputs if isinstance(outputs, tuple) else (outputs,)))
        return len(self.others)

    def raw(self, kind, inputs, templates, **options):
        """Add an operation without validating it. Its outputs are copies of the `templates`."""
        outputs = tuple(self._add(replace(template, data=None, name="")) for template in templates)
        self._operations.append(Operation(len(self._operations), kind, inputs, outputs, options))
        return outputs

    def output_tensors(self, number):
        """Return the output tensors of subgraph `number`."""
        return [self.others[number - 1].tensors[i] for i in self.others[number - 1].outputs]

    def loop(self, condition, body, *initial):
        condition, body = self.subgraph(condition, *initial), self.subgraph(body, *initial)
        templates = [self._tensors[index] for index in initial]
        return self.raw(
            "WHILE", initial, templates, cond_subgraph_index=condition, body_subgraph_index=body
        )

    def branch(self, condition, then_body, else_body, *operands):
        then_body, else_body = (
            self.subgraph(then_body, *operands),
            self.subgraph(else_body, *operands),
        )
        options = {"then_subgraph_index": then_body, "else_subgraph_index": else_body}
        return self.raw("IF", (condition, *operands), self.output_tensors(then_body), **options)

    def composite(self, number, *operands):
        options = {"name": "odml.block", "decomposition_subgraph_index": number, "version": 3}
        options["composite_attributes"] = [0, 0, 0, 0, 1, 0, 0, 36, 1]
        return self.raw("STABLEHLO_COMPOSITE", operands, self.output_tensors(number), **options)

    def handle(self, name):
        template = Tensor("", (), np.dtype(np.int32), stored_as="resource")
        return self.raw("VAR_HANDLE", (), [template], container="", shared_name=name)[0]

    def read(self, name, *shape):
        template = Tensor("", shape, np.dtype(np.float32))
        return self.raw("READ_VARIABLE", (self.handle(name),), [template])[0]

    def assign(self, name, value):
        self.raw("ASSIGN_VARIABLE", (self.handle(name), value), [])

    def initialize(self, **values):
        """Add a CALL_ONCE that assigns these initial values to variables."""

        def assign_all(b):
            for name, value in values.items():
                b.assign(name, b.constant(value, name=name))
            return ()

        self.raw("CALL_ONCE", (), [], init_subgraph_index=self.subgraph(assign_all))

    def content(self, *outputs, **signatures):
        """Return the bytes of the TFLite file. Each keyword names a signature's subgraph."""
        graph = self.graph(*outputs)
        return b"".join(write_new_model(graph, schema.TFLITE, *self.others, signatures=signatures))

    def model(self, *outputs, **signatures):
        return load(self.content(*outputs, **signatures))


def less_than(count):
    """Return the loop condition `i < count`."""
    return lambda b, i, *rest: b.op("LESS", i, b.constant(count))


def increment(b, i):
    return b.op("ADD", i, b.constant(1))


def rnn_cell(b, x, h):
    """Add one step of a simple RNN, and return the next state."""
    return b.op("TANH", b.op("ADD", dense(b, x, 4, 1), dense(b, h, 4, 2)))


def while_loop_rnn(steps=5, in_place=True):
    """Return an RNN as a WHILE loop, which writes each state into a sequence.

    Converters write it with DYNAMIC_UPDATE_SLICE (`in_place`), or by slicing and concatenating.
    """

    def body(b, i, h, rows, x):
        h = rnn_cell(b, b.op("GATHER", x, i, axis=1), h)
        start = b.op("PACK", i, b.constant(0), values_count=2)
        if in_place:
            return increment(b, i), h, b.op("DYNAMIC_UPDATE_SLICE", rows, h, start), x
        ends = (
            b.op("PACK", n, b.constant(m), values_count=2)
            for n, m in ((i, -1), (increment(b, i), 0))
        )
        before = b.op("SLICE", rows, [0, 0], next(ends), shape=(1, 4))
        after = b.op("SLICE", rows, next(ends), [-1, -1], shape=(1, 4))
        for index in before, after:
            b._tensors[index] = replace(b._tensors[index], signature=(-1, 4))
        return increment(b, i), h, b.op("CONCATENATION", before, h, after, shape=(steps, 4)), x

    b = SubgraphBuilder()
    initial = b.constant(0), b.constant(np.zeros((1, 4))), b.constant(np.zeros((steps, 4)))
    rows = b.loop(less_than(steps), body, *initial, b.input((1, steps, 3)))[2]
    return b.model(dense(b, b.op("RESHAPE", rows, [1, -1]), 2))


def data_dependent_loop():
    """Return a model whose loop runs until a sum over its input is large enough."""

    def condition(b, total, h, x):
        return b.op("LESS", total, b.constant(9.0))

    def body(b, total, h, x):
        return b.op("ADD", total, b.op("SUM", b.op("EXP", x), [0, 1])), rnn_cell(b, x, h), x

    b = SubgraphBuilder()
    x = b.input((1, 3))
    return b.model(dense(b, b.loop(condition, body, b.constant(0.0), dense(b, x, 4, 5), x)[1], 2))


def _branch_on_sign(b, x, h):
    is_positive = b.op("GREATER", b.op("SUM", x, [0, 1]), b.constant(0.0))
    return b.branch(is_positive, rnn_cell, lambda b, x, h: b.op("SIN", dense(b, h, 4, 7)), x, h)[0]


def branching():
    b = SubgraphBuilder()
    x = b.input((1, 3))
    return b.model(dense(b, _branch_on_sign(b, x, dense(b, x, 4, 5)), 2))


def nested():
    def inner(b, j, h, x):
        return increment(b, j), _branch_on_sign(b, x, h), x

    def outer(b, i, h, x):
        return increment(b, i), b.loop(less_than(2), inner, i, h, x)[1], b.op("NEG", x)

    b = SubgraphBuilder()
    x = b.input((1, 3))
    return b.model(dense(b, b.loop(less_than(3), outer, b.constant(0), dense(b, x, 4, 5), x)[1], 2))


def composite_model():
    """Return a model in which two composites share one subgraph, with their weights as operands."""
    b = SubgraphBuilder()
    x = dense(b, b.input((1, 3)), 4)
    weights = [b.constant(normal(4, 4, seed=i)) for i in (1, 2)]
    block = b.subgraph(
        lambda b, x, w: b.op("TANH", b.op("FULLY_CONNECTED", x, w, None)), x, weights[0]
    )
    for w in weights:
        (x,) = b.composite(block, x, w)
    return b.model(b.op("FULLY_CONNECTED", x, normal(2, 4), None))


def streaming_model(classes=2):
    """Return a streaming model that keeps past frames and an RNN state in variables."""
    b = SubgraphBuilder()
    b.initialize(window=np.zeros((1, 6)), hidden=normal(1, 4) / 2)
    window = b.op("CONCATENATION", b.read("window", 1, 6), b.input((1, 3)), axis=1)
    b.assign("window", b.op("SLICE", window, [0, 3], [1, 6]))
    b.assign("hidden", h := rnn_cell(b, window, b.read("hidden", 1, 4)))
    return b.model(b.op("SOFTMAX", dense(b, h, classes), name="y"))


def two_signatures():
    """Return one network with two signatures, for the batch sizes 1 and 4."""

    def network(b, x):
        hidden = dense(b, x, 8, activation="RELU")
        return b.op("FULLY_CONNECTED", hidden, normal(2, 8), np.zeros(2), name="y")

    b = SubgraphBuilder()
    other = SubgraphBuilder(b.others)
    b.others.append(other.graph(network(other, other.input((4, 3), name="x"))))
    return b.model(network(b, b.input((1, 3), name="x")), one=0, four=1)


def with_a_training_step():
    """Return a model with `train` and `infer` signatures, whose weights are variables.

    Its two biases are initialized from one tensor.
    """

    def network(b, x):
        x = b.op("FULLY_CONNECTED", x, b.read("w", 2, 3), b.read("first", 2))
        return b.op(
            "FULLY_CONNECTED", b.op("TANH", x), b.read("v", 2, 2), b.read("second", 2), name="y"
        )

    def start(b):
        zeros = b.constant(np.zeros(2), name="bias")
        for name, value in ("w", b.constant(normal(2, 3))), ("v", b.constant(normal(2, 2))):
            b.assign(name, value)
        b.assign("first", zeros)
        b.assign("second", zeros)
        return ()

    b = SubgraphBuilder()
    b.raw("CALL_ONCE", (), [], init_subgraph_index=b.subgraph(start))
    y = network(b, b.input((1, 3), name="x"))
    other = SubgraphBuilder(b.others)
    b.assign("second", b.op("MUL", b.read("second", 2), b.constant(0.5)))
    other.raw("CALL_ONCE", (), [], init_subgraph_index=1)
    b.others.append(other.graph(network(other, other.input((1, 3), name="x"))))
    return b.model(y, train=0, infer=2)


def litert_interpreter(model):
    litert = require("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(
        model_content=model.to_bytes(), experimental_op_resolver_type=resolver
    )
    interpreter.allocate_tensors()
    return interpreter


def run_litert_frame_by_frame(model, x, state=None):
    """Run (N, T, ...) sequences in LiteRT one frame at a time, and return the first output.

    `state` is (input position, output position) if the caller must feed a state back.
    """
    results = []
    for sample in x:
        interpreter = litert_interpreter(model)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        state_value = state and np.zeros(inputs[state[0]]["shape"], inputs[state[0]]["dtype"])
        for frame in sample:
            scale, zero_point = inputs[0]["quantization"]
            if scale:
                frame = np.rint(frame / scale + zero_point).clip(-128, 127)
            interpreter.set_tensor(
                inputs[0]["index"], frame.reshape(inputs[0]["shape"]).astype(inputs[0]["dtype"])
            )
            if state:
                interpreter.set_tensor(inputs[state[0]]["index"], state_value)
            interpreter.invoke()
            state_value = state and interpreter.get_tensor(outputs[state[1]]["index"])
            y = interpreter.get_tensor(outputs[0]["index"])[0]
            scale, zero_point = outputs[0]["quantization"]
            results.append((y.astype(np.float32) - zero_point) * scale if scale else y)
    return np.reshape(results, (*x.shape[:2], *results[0].shape))

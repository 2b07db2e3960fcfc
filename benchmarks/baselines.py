"""PyTorch and TensorFlow baselines, which train a model file by translating each operator."""

from abc import ABC, abstractmethod

import numpy as np

from onert_train.analysis.parameters import classify_constants
from onert_train.graph.ir import Graph

# In the benchmarked models these only compute shapes for Reshape, which are known anyway.
_SHAPE_ARITHMETIC = ("SHAPE", "STRIDED_SLICE", "PACK")


class GraphBaseline(ABC):
    """A classifier's graph, in another framework. Subclasses implement the abstract methods."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.operations = [op for op in graph.operations[:-1] if op.kind not in _SHAPE_ARITHMETIC]
        self.constants = {i: t.data for i, t in enumerate(graph.tensors) if t.data is not None}
        self.parameters = []
        for parameter in classify_constants(graph).parameters:
            kind = parameter.uses[0].operation.kind
            values = np.array(self.constants[parameter.tensor])
            self.constants[parameter.tensor] = self.make_variable(kind, values)
            self.parameters.append(self.constants[parameter.tensor])
        last_use = {index: op for op in self.operations for index in op.inputs}
        self.last_read_by = {
            op: [i for i in set(op.inputs) if last_use[i] is op] for op in self.operations
        }

    @abstractmethod
    def make_variable(self, kind, values):
        """Return a trainable tensor with the weights of an operator, in the framework's layout."""

    @abstractmethod
    def apply(self, kind, options, shape, x, *rest):
        """Run one operator on its inputs, without its activation. `shape` is its output's."""

    @abstractmethod
    def activate(self, name, y):
        """Apply an operator's fused activation."""

    @abstractmethod
    def step(self, x, labels) -> float:
        """Train on one batch of NumPy arrays, and return the loss."""

    def forward(self, x):
        """Return the logits. The final Softmax is left to the loss."""
        values = self.constants | {self.graph.inputs[0]: x}
        for op in self.operations:
            shape = (-1, *self.graph.tensors[op.outputs[0]].shape[1:])
            y = self.apply(op.kind, op.options, shape, *(values.get(i) for i in op.inputs))
            for index in self.last_read_by[op]:
                values.pop(index, None)
            y = self.activate(op.options.get("activation", "NONE"), y)
            values[op.outputs[0]] = y
        return y


class TorchBaseline(GraphBaseline):
    """The graph in eager PyTorch. Images stay NHWC in memory, which is the fast `channels_last`."""

    def __init__(self, graph: Graph, optimizer: str, learning_rate: float, threads: int) -> None:
        import torch

        self.torch = torch
        self.functional = torch.nn.functional
        torch.set_num_threads(threads)
        super().__init__(graph)
        if optimizer == "adam":
            self.optimizer = torch.optim.Adam(self.parameters, learning_rate, eps=1e-7, fused=True)
        else:
            self.optimizer = torch.optim.SGD(self.parameters, learning_rate, fused=True)

    def make_variable(self, kind, values):
        tensor = self.torch.from_numpy(values)
        if values.ndim == 4:
            order = (3, 0, 1, 2) if kind == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
            tensor = tensor.permute(order).contiguous(memory_format=self.torch.channels_last)
        return self.torch.nn.Parameter(tensor)

    def activate(self, name, y):
        if name == "NONE":
            return y
        function = self.functional.relu6 if name == "RELU6" else self.functional.relu
        if y._base is not None and y.ndim == 4:
            # For an in-place operation on a permuted view, autograd would copy the gradient.
            return function(y._base, inplace=True).permute(0, 2, 3, 1)
        return function(y, inplace=True)

    def _conv_or_pool(self, kind, options, shape, x, w=None, b=None):
        size = w.shape[2:] if w is not None else (options["filter_h"], options["filter_w"])
        stride = (options["stride_h"], options["stride_w"])
        # PyTorch pads both sides alike, so the odd pixel of SAME padding is added beforehand.
        pads = [max(0, (shape[1 + i] - 1) * stride[i] + size[i] - x.shape[1 + i]) for i in (0, 1)]
        if pads[0] % 2 or pads[1] % 2:
            x = self.functional.pad(x, (0, 0, 0, pads[1] % 2, 0, pads[0] % 2))
        padding = (pads[0] // 2, pads[1] // 2)
        x = x.permute(0, 3, 1, 2)
        if kind == "MAX_POOL_2D":
            y = self.functional.max_pool2d(x, size, stride, padding)
        elif kind == "AVERAGE_POOL_2D":
            y = self.functional.avg_pool2d(x, size, stride, padding, count_include_pad=False)
        else:
            y = self.functional.conv2d(x, w, b, stride, padding, groups=x.shape[1] // w.shape[1])
        return y.permute(0, 2, 3, 1)

    def apply(self, kind, options, shape, x, *rest):
        if "stride_h" in options:
            return self._conv_or_pool(kind, options, shape, x, *rest)
        match kind:
            case "FULLY_CONNECTED":
                return self.functional.linear(x, *rest)
            case "PAD":
                return self.functional.pad(x, rest[0][::-1].ravel().tolist())
            case "ADD":
                return x + rest[0]
            case "MEAN":
                return x.mean(rest[0].ravel().tolist())
            case "CONCATENATION":
                return self.torch.cat([x, *rest], options["axis"])
            case "RESHAPE" | "SQUEEZE":
                return x.reshape(shape)
            case "GATHER":
                return self.functional.embedding(rest[0], x)
            case "TRANSPOSE":
                return x.permute(rest[0].tolist())
            case "BATCH_MATMUL":
                return x @ (rest[0].mT if options["adjoint_rhs"] else rest[0])
            case "SOFTMAX":
                return (x * options["beta"]).softmax(-1)
            case "GELU":
                return self.functional.gelu(x)
            case "RMS_NORM":
                return self.functional.rms_norm(x, x.shape[-1:], rest[0], options["epsilon"])
        raise NotImplementedError(kind)

    def step(self, x, labels) -> float:
        self.optimizer.zero_grad()
        logits = self.forward(self.torch.from_numpy(x))
        loss = self.functional.cross_entropy(logits, self.torch.from_numpy(labels))
        loss.backward()
        self.optimizer.step()
        return loss.item()


class TensorFlowBaseline(GraphBaseline):
    """The graph in TensorFlow, with the whole step traced by `tf.function`."""

    def __init__(self, graph: Graph, optimizer: str, learning_rate: float, threads: int) -> None:
        import tensorflow as tf

        self.tf = tf
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        super().__init__(graph)
        optimizers = tf.keras.optimizers
        self.optimizer = (
            optimizers.Adam(learning_rate) if optimizer == "adam" else optimizers.SGD(learning_rate)
        )
        self.traced_step = tf.function(self._step)

    def make_variable(self, kind, values):
        if values.ndim == 4:
            values = values.transpose(1, 2, 3, 0)
        return self.tf.Variable(values.T if kind == "FULLY_CONNECTED" else values)

    def activate(self, name, y):
        return y if name == "NONE" else getattr(self.tf.nn, name.lower())(y)

    def apply(self, kind, options, shape, x, *rest):
        tf = self.tf
        nn = tf.nn
        geometry = [1, options.get("stride_h"), options.get("stride_w"), 1], options.get("padding")
        size = options.get("filter_h"), options.get("filter_w")
        match kind:
            case "CONV_2D":
                return nn.bias_add(nn.conv2d(x, rest[0], *geometry), rest[1])
            case "DEPTHWISE_CONV_2D":
                return nn.bias_add(nn.depthwise_conv2d(x, rest[0], *geometry), rest[1])
            case "MAX_POOL_2D":
                return nn.max_pool2d(x, size, *geometry)
            case "AVERAGE_POOL_2D":
                return nn.avg_pool2d(x, size, *geometry)
            case "FULLY_CONNECTED":
                return nn.bias_add(tf.matmul(x, rest[0]), rest[1])
            case "PAD":
                return tf.pad(x, rest[0])
            case "ADD":
                return x + rest[0]
            case "MEAN":
                return tf.reduce_mean(x, rest[0])
            case "CONCATENATION":
                return tf.concat([x, *rest], options["axis"])
            case "RESHAPE":
                return tf.reshape(x, shape)
            case "GATHER":
                return tf.gather(x, rest[0])
            case "TRANSPOSE":
                return tf.transpose(x, rest[0])
            case "BATCH_MATMUL":
                return tf.matmul(x, rest[0], transpose_b=options["adjoint_rhs"])
            case "SOFTMAX":
                return nn.softmax(x * options["beta"])
            case "GELU":
                return nn.gelu(x)
            case "RMS_NORM":
                square = tf.reduce_mean(x * x, -1, keepdims=True)
                return x * tf.math.rsqrt(square + options["epsilon"]) * rest[0]
        raise NotImplementedError(kind)

    def _step(self, x, labels):
        with self.tf.GradientTape() as tape:
            losses = self.tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self.forward(x))
            loss = self.tf.reduce_mean(losses)
        gradients = [self.tf.convert_to_tensor(g) for g in tape.gradient(loss, self.parameters)]
        self.optimizer.apply_gradients(zip(gradients, self.parameters, strict=True))
        return loss

    def step(self, x, labels) -> float:
        return float(self.traced_step(x, labels))

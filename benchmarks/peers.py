"""The same file in PyTorch and TensorFlow: its operators, one for one, in each one's own calls."""

import numpy as np

from onert_train.edits.parameters import take_census
from onert_train.graph.ir import Graph

_SHAPE_ARITHMETIC = ("SHAPE", "STRIDED_SLICE", "PACK")  # They only feed Reshape here.


class Peer:
    """`forward` stops ahead of the last Softmax, so that the loss takes logits."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.operations = [op for op in graph.operations[:-1] if op.kind not in _SHAPE_ARITHMETIC]
        self.constants = {i: t.data for i, t in enumerate(graph.tensors) if t.data is not None}
        self.parameters = []
        for parameter in take_census(graph).parameters:
            kind, values = (
                parameter.uses[0].operation.kind,
                np.array(self.constants[parameter.tensor]),
            )
            self.constants[parameter.tensor] = self.variable(kind, values)
            self.parameters.append(self.constants[parameter.tensor])
        last_use = {index: op for op in self.operations for index in op.inputs}
        self.dying = {
            op: [i for i in set(op.inputs) if last_use[i] is op] for op in self.operations
        }

    def forward(self, x):
        values = self.constants | {self.graph.inputs[0]: x}
        for op in self.operations:
            shape = (-1, *self.graph.tensors[op.outputs[0]].shape[1:])
            y = self.apply(op.kind, op.options, shape, *(values.get(i) for i in op.inputs))
            for index in self.dying[op]:
                values.pop(index, None)
            values[op.outputs[0]] = y = self.activate(op.options.get("activation", "NONE"), y)
        return y


class TorchPeer(Peer):
    """Images stay NHWC in memory, which is PyTorch's fast `channels_last`."""

    def __init__(self, graph: Graph, optimizer: str, rate: float, threads: int) -> None:
        import torch

        self.torch, self.f = torch, torch.nn.functional
        torch.set_num_threads(threads)
        super().__init__(graph)
        kind, more = (
            (torch.optim.Adam, {"eps": 1e-7}) if optimizer == "adam" else (torch.optim.SGD, {})
        )
        self.optimizer = kind(self.parameters, rate, fused=True, **more)

    def variable(self, kind, values):
        tensor = self.torch.from_numpy(values)
        if values.ndim == 4:
            order = (3, 0, 1, 2) if kind == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
            tensor = tensor.permute(order).contiguous(memory_format=self.torch.channels_last)
        return self.torch.nn.Parameter(tensor)

    def activate(self, name, y):
        if name == "NONE":
            return y
        # In place on a permuted view, autograd would copy the gradient.
        base = y._base if y._base is not None and y.ndim == 4 else None
        function = self.f.relu6 if name == "RELU6" else self.f.relu
        return (
            function(y, inplace=True)
            if base is None
            else function(base, inplace=True).permute(0, 2, 3, 1)
        )

    def window(self, kind, options, shape, x, w=None, b=None):
        size = w.shape[2:] if w is not None else (options["filter_h"], options["filter_w"])
        stride = (options["stride_h"], options["stride_w"])
        total = [max(0, (shape[1 + i] - 1) * stride[i] + size[i] - x.shape[1 + i]) for i in (0, 1)]
        if total[0] % 2 or total[1] % 2:
            x = self.f.pad(x, (0, 0, 0, total[1] % 2, 0, total[0] % 2))
        x, padding = x.permute(0, 3, 1, 2), (total[0] // 2, total[1] // 2)
        if kind == "MAX_POOL_2D":
            y = self.f.max_pool2d(x, size, stride, padding)
        elif kind == "AVERAGE_POOL_2D":
            y = self.f.avg_pool2d(x, size, stride, padding, count_include_pad=False)
        else:
            y = self.f.conv2d(x, w, b, stride, padding, groups=x.shape[1] // w.shape[1])
        return y.permute(0, 2, 3, 1)

    def apply(self, kind, options, shape, x, *rest):
        if "stride_h" in options:
            return self.window(kind, options, shape, x, *rest)
        match kind:
            case "FULLY_CONNECTED":
                return self.f.linear(x, *rest)
            case "PAD":
                return self.f.pad(x, rest[0][::-1].ravel().tolist())
            case "ADD":
                return x + rest[0]
            case "MEAN":
                return x.mean(rest[0].ravel().tolist())
            case "CONCATENATION":
                return self.torch.cat([x, *rest], options["axis"])
            case "RESHAPE" | "SQUEEZE":
                return x.reshape(shape)
            case "GATHER":
                return self.f.embedding(rest[0], x)
            case "TRANSPOSE":
                return x.permute(rest[0].tolist())
            case "BATCH_MATMUL":
                return x @ (rest[0].mT if options["adjoint_rhs"] else rest[0])
            case "SOFTMAX":
                return (x * options["beta"]).softmax(-1)
            case "GELU":
                return self.f.gelu(x)
            case "RMS_NORM":
                return self.f.rms_norm(x, x.shape[-1:], rest[0], options["epsilon"])
        raise NotImplementedError(kind)

    def step(self, x, labels) -> float:
        self.optimizer.zero_grad()
        logits = self.forward(self.torch.from_numpy(x))
        loss = self.f.cross_entropy(logits, self.torch.from_numpy(labels))
        loss.backward()
        self.optimizer.step()
        return loss.item()


class TensorFlowPeer(Peer):
    def __init__(self, graph: Graph, optimizer: str, rate: float, threads: int) -> None:
        import tensorflow as tf

        self.tf = tf
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        super().__init__(graph)
        self.optimizer = getattr(tf.keras.optimizers, "Adam" if optimizer == "adam" else "SGD")(
            rate
        )
        self.traced = tf.function(self._step)

    def variable(self, kind, values):
        if values.ndim == 4:
            values = values.transpose(1, 2, 3, 0)
        return self.tf.Variable(values.T if kind == "FULLY_CONNECTED" else values)

    def activate(self, name, y):
        return y if name == "NONE" else getattr(self.tf.nn, name.lower())(y)

    def apply(self, kind, options, shape, x, *rest):
        tf, nn = self.tf, self.tf.nn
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
        return float(self.traced(x, labels))

"""Removes channels that nothing reads from random graphs, and compares the outputs in LiteRT."""

from dataclasses import replace

import numpy as np
import pytest

from onert_train import GraphBuilder, load
from onert_train.analysis.channel_groups import find_channel_groups, get_layer_input
from onert_train.transforms.structure.editing import reload_with_graph
from onert_train.transforms.structure.pruning import remove_channels
from tests.compiler.test_random_graphs import RandomModelGenerator
from tests.number_types import convert_model, graph_of, model_from_graph
from tests.support import assert_close, dense, normal, run_litert, state_of

SAMPLES = normal(4, 6, 6, 3)


class PrunableModelGenerator(RandomModelGenerator):
    """Adds the blocks that tie channels together in less obvious ways."""

    def add_squeeze_excite(self, x):
        channels = self.b.shape(x)[3]
        gate = dense(self.b, self.b.op("MEAN", x, [1, 2]), 5, activation="RELU")
        gate = self.b.op("LOGISTIC", dense(self.b, gate, channels, seed=1))
        return self.b.op("MUL", x, self.b.op("RESHAPE", gate, [1, 1, 1, channels]))

    def add_depth_multiplier(self, x):
        channels = 2 * self.b.shape(x)[3]
        weights, bias = self.draw_weights(1, 3, 3, channels), self.draw_weights(channels)
        return self.b.op("DEPTHWISE_CONV_2D", x, weights, bias, depth_multiplier=2)

    def add_dense_connection(self, x):
        return self.b.op("CONCATENATION", x, self.add_convolution(x), x, axis=3)

    def add_partial_residual(self, x):
        """Add YOLOv8's block: one half of the channels is kept, and one is processed."""
        x = self.add_convolution(x, 8)
        _, height, width, _ = self.b.shape(x)
        kept = self.b.op("SLICE", x, [0, 0, 0, 0], [1, height, width, 4])
        other = self.b.op("STRIDED_SLICE", x, [0, 0, 0, 4], [1, height, width, 8], [1, 1, 1, 1])
        return self.b.op("CONCATENATION", kept, self.add_residual(other), axis=3)

    def add_padded_residual(self, x):
        padded = self.b.op("PAD", x, [[0, 0], [0, 0], [0, 0], [0, 2]])
        return self.b.op("ADD", padded, self.add_convolution(x, self.b.shape(padded)[3]))

    def add_transposition(self, x):
        x = self.b.op("RELU", self.b.op("TRANSPOSE", x, [0, 3, 1, 2]))
        return self.b.op("TRANSPOSE", x, [0, 3, 2, 1])

    def add_softmax(self, x):
        """Add an operator without a channel rule."""
        return self.add_convolution(self.b.op("SOFTMAX", x))

    def build_model(self):
        blocks = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        x = self.add_convolution(self.b.input((1, 6, 6, 3)))
        for _ in range(self.choose(2, 3, 4, 5)):
            x = self.choose(*blocks)(x)
        x = self.add_convolution(x)
        x = self.b.op(*self.choose(("MEAN", x, [1, 2]), ("RESHAPE", x, [1, -1])))
        x = dense(self.b, x, 8, activation=self.choose_relu())
        return self.b.build(dense(self.b, x, 3), format="tflite")


def find_groups(model):
    state = state_of(model)
    return find_channel_groups(state.graph, state.report.shapes)


def zero_outgoing_weights(model, is_kept):
    graph, groups = graph_of(model), find_groups(model)
    edits = {}
    for layer in groups.readers:
        weights = graph.tensors[layer.inputs[1]]
        mask = is_kept[groups.channels[get_layer_input(layer)].ids]
        edits[layer.inputs[1]] = replace(weights, data=weights.data * mask)
    return model_from_graph(graph.with_edits(edits))


def prune(model, is_kept):
    state = state_of(model)
    graph = remove_channels(state.graph, state.report.shapes, find_groups(model), is_kept)
    return load(bytes(reload_with_graph(state, graph).file.data))


def choose_kept(groups, rng):
    is_kept = np.ones(groups.num_ids, bool)
    for ids in groups.groups:
        is_kept[rng.permutation(ids)[: len(ids) // 2]] = False
    return is_kept


def count_weights(model):
    return sum(array.size for array in model.weights().values())


@pytest.mark.parametrize("seed", range(80))
def test_removing_channels_without_outgoing_weights_changes_no_output(seed):
    generator = PrunableModelGenerator(seed)
    model = generator.build_model()
    is_kept = choose_kept(find_groups(model), generator.rng)
    model = zero_outgoing_weights(model, is_kept)
    pruned = prune(model, is_kept)
    assert count_weights(pruned) < count_weights(model)
    assert_close(run_litert(pruned.to_bytes(), [SAMPLES]), run_litert(model.to_bytes(), [SAMPLES]))


@pytest.mark.parametrize("kind", ["int8", "uint8", "float16"])
@pytest.mark.parametrize("seed", range(4))
def test_the_kept_channels_keep_their_stored_values_and_scales(kind, seed):
    generator = RandomModelGenerator(seed)
    x = generator.add_residual(generator.add_convolution(generator.b.input((1, 6, 6, 3))))
    x = generator.add_convolution(generator.add_depthwise(x))
    model = generator.b.build(x, format="tflite")
    is_kept = choose_kept(find_groups(model), generator.rng)
    model = convert_model(zero_outgoing_weights(model, is_kept), kind, SAMPLES)
    pruned = prune(model, is_kept)
    assert count_weights(pruned) < count_weights(model)
    assert_close(run_litert(pruned.to_bytes(), [SAMPLES]), run_litert(model.to_bytes(), [SAMPLES]))


def test_an_operator_without_a_rule_keeps_its_channels():
    b = GraphBuilder()
    x = b.op("SOFTMAX", dense(b, b.input((1, 4)), 6))
    model = b.build(dense(b, dense(b, x, 5), 3))
    assert [len(ids) for ids in find_groups(model).groups] == [5]

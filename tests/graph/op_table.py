"""The operator test cases, one row each. test_ops.py runs the same checks on every row.

An input is an `X` (fed with random samples), a `W` (a random float constant), a list or array (a
constant as written), or None (omitted). The sizes within a row differ from each other, so that
swapped axes or options make a test fail.
"""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class X:
    """A model input with uniformly random values in [low, high)."""

    shape: tuple
    low: float = -2
    high: float = 2
    dtype: type = np.float32


class W(X):
    """A constant with random values."""


class Spectrum(X):
    """A complex input: the 2D Fourier transform of a random model input."""


class State(X):
    """A variable tensor, which starts as zeros."""


@dataclass(eq=False)
class Row:
    """One test case: an operator with its inputs and options, and the reference to compare with."""

    kind: str
    inputs: tuple
    options: dict = field(default_factory=dict)
    outputs: int = 1
    dtype: type | None = None
    reference: object = "litert"  # Or "onert", or a NumPy function if neither runtime runs it.


def row(kind, *inputs, outputs=1, dtype=None, reference="litert", **options):
    return Row(kind, inputs, options, outputs, dtype, reference)


def x(*shape):
    return X(shape)


def w(*shape):
    return W(shape, -1, 1)


def positive(*shape):
    return X(shape, 0.3, 2)


def ints(high, *shape, dtype=np.int32):
    return X(shape, 0, high, dtype)


def booleans(*shape):
    return X(shape, 0, 2, bool)


def i32(value):
    return np.array(value, np.int32)


def i64(value):
    return np.array(value, np.int64)


def f32(value):
    return np.array(value, np.float32)


def lstm(
    batch=1, coupled=False, peephole=False, projection=0, time_major=False, norm=False, **options
):
    """Return a row for the fused sequence LSTM. `projection` is its output size, or 0 for none."""
    units, features = 4, 3
    width = projection or units

    def gates(spec, count=4):
        return [None if coupled and i == 0 else spec for i in range(count)]

    return row(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        x(5, batch, features) if time_major else x(batch, 5, features),
        *gates(w(units, features)),
        *gates(w(units, width)),
        *gates(w(units) if peephole else None, 3),
        *gates(w(units)),
        *([w(width, units), w(width)] if projection else [None, None]),
        State((batch, width)),
        State((batch, units)),
        *gates(W((units,), 0.5, 1.5) if norm else None),
        time_major=time_major,
        **{"activation": "TANH", **options},
    )


def reference_gru(x, w_in, b_in, w_state, b_state, state):
    """Return a GRU's state after each time step."""
    states = []
    for step in x:
        a, b = np.split(step @ w_in.T + b_in, 3, -1), np.split(state @ w_state.T + b_state, 3, -1)
        update, reset = (1 / (1 + np.exp(-a[i] - b[i])) for i in (0, 1))
        state = update * state + (1 - update) * np.tanh(a[2] + reset * b[2])
        states.append(state)
    return np.stack(states)


def reference_rope(x, sin, cos, pairs):
    """Apply RoPE to the feature pairs given by two slices."""
    first, second = pairs
    y = np.empty_like(x)
    y[..., first] = x[..., first] * cos[..., first] - x[..., second] * sin[..., first]
    y[..., second] = x[..., second] * cos[..., second] + x[..., first] * sin[..., second]
    return y


def reference_instance_norm(x, gamma, beta, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(
        x.var(axes, keepdims=True) + 1e-3
    ) * gamma + beta


IMAGE = x(1, 5, 7, 4)
POOL_OPTIONS = {"filter_h": 2, "filter_w": 3, "stride_h": 1, "stride_w": 2}
GRU_INPUTS = (x(4, 1, 3), w(6, 3), w(6), w(6, 2), w(6), x(1, 2))
HALVES, NEIGHBOURS = (slice(3), slice(3, 6)), (slice(0, 6, 2), slice(1, 6, 2))
RESIZE_OPTIONS = ({}, {"align_corners": True}, {"half_pixel_centers": True})

LAYERS = [
    row("CONV_2D", IMAGE, w(6, 1, 1, 4), w(6), activation="RELU"),
    row("CONV_2D", IMAGE, w(6, 1, 1, 4), w(6), stride_h=2, stride_w=3),
    row("CONV_2D", IMAGE, w(6, 2, 3, 4), w(6), stride_w=2, activation="RELU6"),
    row(
        "CONV_2D",
        x(2, 8, 9, 3),
        w(5, 3, 2, 3),
        w(5),
        stride_h=2,
        padding="VALID",
        activation="RELU_N1_TO_1",
    ),
    row("CONV_2D", x(1, 9, 11, 2), w(3, 2, 3, 2), w(3), dilation_h=3, dilation_w=2, stride_h=2),
    row("CONV_2D", x(1, 5, 7, 6), w(9, 2, 3, 2), w(9), activation="RELU"),
    row("CONV_2D", IMAGE, w(8, 2, 3, 1), w(8), stride_w=2),
    row("CONV_2D", IMAGE, x(2, 2, 3, 4), x(2)),
    row("DEPTHWISE_CONV_2D", x(1, 5, 11, 19), w(1, 3, 2, 19), w(19), activation="RELU6"),
    row("DEPTHWISE_CONV_2D", IMAGE, w(1, 2, 3, 8), w(8), depth_multiplier=2, stride_h=2),
    row(
        "DEPTHWISE_CONV_2D",
        x(2, 9, 12, 8),
        w(1, 2, 3, 8),
        w(8),
        dilation_h=3,
        dilation_w=2,
        padding="VALID",
    ),
    row(
        "DEPTHWISE_CONV_2D",
        x(1, 9, 14, 4),
        w(1, 3, 4, 4),
        w(4),
        stride_h=2,
        stride_w=3,
        dilation_w=2,
    ),
    row(
        "TRANSPOSE_CONV", [1, 6, 12, 5], w(5, 3, 4, 2), x(1, 3, 4, 2), w(5), stride_h=2, stride_w=3
    ),
    row(
        "TRANSPOSE_CONV",
        [1, 7, 13, 5],
        w(5, 3, 4, 2),
        x(1, 3, 4, 2),
        stride_h=2,
        stride_w=3,
        padding="VALID",
    ),
    row(
        "TRANSPOSE_CONV",
        [1, 5, 8, 3],
        w(3, 1, 2, 2),
        x(1, 3, 4, 2),
        w(3),
        stride_h=2,
        stride_w=2,
        activation="RELU",
    ),
    row("FULLY_CONNECTED", x(1, 5), w(9, 5), w(9), activation="RELU"),
    row("FULLY_CONNECTED", x(1, 5), w(3, 5), None),
    row("FULLY_CONNECTED", x(1, 2, 4, 5), w(3, 5), w(3), keep_num_dims=True),
    row("FULLY_CONNECTED", x(1, 2, 2, 3), w(4, 6)),
    row("FULLY_CONNECTED", x(2, 5), x(3, 5), None),
    row("FULLY_CONNECTED", w(2, 5), x(3, 5), w(3), activation="RELU"),
    *(
        row(
            "BATCH_MATMUL",
            make_a(*batch_a, *(3, 4)[:: -1 if left else 1]),
            make_b(*batch_b, *(4, 5)[:: -1 if right else 1]),
            adjoint_lhs=left,
            adjoint_rhs=right,
        )
        for make_a, batch_a, make_b, batch_b in [
            (x, (1, 2), x, (6, 1)),
            (x, (1, 2), w, ()),
            (w, (), x, (1, 2)),
        ]
        for left in (False, True)
        for right in (False, True)
    ),
    row("GATHER", w(7, 3), ints(7, 1, 9)),
    row("GATHER", x(1, 7, 3), i64([[6, 0], [6, 2]]), axis=-2),
    row("GATHER", x(2, 3, 7, 4), ints(7, 2, 5), axis=2, batch_dims=1),
    row("GATHER", x(1, 4, 3), i32(2), axis=1),
    row("GATHER_ND", w(4, 5, 3), ints(4, 1, 6, 2)),
    row("GATHER_ND", x(1, 5, 3), [[0, 4, 1], [0, 4, 1], [0, 2, 2]]),
    row("EMBEDDING_LOOKUP", ints(7, 9), w(7, 3)),
    *(
        row(kind, IMAGE, padding=padding, **POOL_OPTIONS)
        for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for padding in ("SAME", "VALID")
    ),
    row("AVERAGE_POOL_2D", IMAGE, filter_h=5, filter_w=7, padding="VALID", activation="RELU"),
    row("AVERAGE_POOL_2D", IMAGE, filter_h=5, filter_w=7, stride_h=3, stride_w=9),
    lstm(),
    lstm(batch=2, time_major=True, cell_clip=0.7),
    lstm(peephole=True, projection=2, proj_clip=0.6),
    lstm(coupled=True, peephole=True, activation="RELU"),
    lstm(batch=2, peephole=True, projection=3, norm=True),
    lstm(coupled=True, time_major=True, norm=True),
    row("GRU", *GRU_INPUTS, reference=lambda *inputs: reference_gru(*inputs)[-1:]),
    row("GRU", *GRU_INPUTS, return_sequences=True, time_major=True, reference=reference_gru),
    row(
        "INSTANCE_NORM",
        IMAGE,
        w(4),
        w(4),
        epsilon=1e-3,
        reference=lambda *inputs: reference_instance_norm(*inputs, axes=(1, 2)),
    ),
    row(
        "INSTANCE_NORM",
        x(1, 3, 7),
        w(3),
        w(3),
        epsilon=1e-3,
        reference=lambda x, gamma, beta: reference_instance_norm(
            x, gamma[:, None], beta[:, None], axes=2
        ),
    ),
    row("RMS_NORM", x(1, 3, 7), w(7), reference="onert"),
    row("RMS_NORM", IMAGE, w(1), epsilon=0.1, reference="onert"),
    row("ROPE", x(1, 2, 1, 6), x(1, 1, 1, 6), w(1, 1, 1, 6), reference="onert"),
    row(
        "ROPE",
        x(1, 2, 3, 6),
        w(1, 1, 3, 6),
        x(1, 1, 3, 6),
        reference=lambda *inputs: reference_rope(*inputs, HALVES),
    ),
    row(
        "ROPE",
        x(1, 2, 3, 6),
        w(3, 6),
        w(3, 6),
        mode="GPT_J",
        reference=lambda *inputs: reference_rope(*inputs, NEIGHBOURS),
    ),
    row("LOCAL_RESPONSE_NORMALIZATION", x(1, 3, 4, 7), radius=2, bias=1.5, alpha=0.3, beta=0.75),
    row("L2_NORMALIZATION", x(1, 3, 5)),
]

ELEMENTWISE = [
    *(
        row(kind, X((1, 3, 9), -7, 7))
        for kind in [
            "RELU",
            "RELU6",
            "RELU_N1_TO_1",
            "RELU_0_TO_1",
            "LOGISTIC",
            "TANH",
            "HARD_SWISH",
            "GELU",
            "ELU",
            "ABS",
            "NEG",
            "EXP",
            "SQUARE",
            "SIN",
            "COS",
            "FLOOR",
            "CEIL",
            "ROUND",
            "SIGN",
            "LOG_SOFTMAX",
        ]
    ),
    *(row(kind, positive(1, 3, 5)) for kind in ("LOG", "SQRT", "RSQRT")),
    row("GELU", x(1, 9), approximate=True),
    row("LEAKY_RELU", x(1, 9), alpha=0.3),
    row("SOFTMAX", x(1, 5)),
    row("SOFTMAX", x(1, 3, 5), beta=2.0),
    row("PRELU", IMAGE, w(1, 1, 4)),
    *(
        row(kind, a, b)
        for kind in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")
        for a, b in [
            (x(1, 3, 4), x(1, 3, 4)),
            (x(1, 3, 1), x(2, 1, 4)),
            (w(4), x(1, 3, 4)),
            (x(1, 2, 3, 4), w(2, 1, 4)),
        ]
    ),
    row("ADD", x(1, 4), x(), activation="RELU6"),
    row("ADD", ints(9, 1, 4), i32(-4), activation="RELU"),
    row("DIV", x(1, 3, 4), positive(3, 1)),
    row("DIV", X((1, 9), -9, 9, np.int32), i32([2])),
    row("POW", positive(1, 3, 4), x(4)),
    row("POW", x(1, 4), f32(3)),
    row("POW", x(1, 4), f32(2)),
    row("FLOOR_DIV", x(1, 9), positive(1)),
    row("FLOOR_MOD", x(1, 9), positive(1)),
    row("ADD_N", x(1, 4), x(1, 4), w(1, 4)),
    *(
        row(kind, ints(3, 1, 9), ints(3, 1))
        for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
    ),
    *(row(kind, booleans(1, 9), booleans(1, 9)) for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    row("LOGICAL_NOT", booleans(1, 9)),
    row("SELECT", booleans(1, 3, 4), x(1, 3, 4), x(1, 3, 4)),
    row("SELECT", booleans(3), x(3, 4), w(3, 4)),
    row("SELECT_V2", booleans(3, 1), x(1, 3, 4), x(4)),
    row("CAST", x(1, 9), dtype=np.int32),
    row("CAST", booleans(1, 9), dtype=np.float32),
    row("CAST", x(1, 9), dtype=np.float32),
]

REDUCTIONS = [
    *(
        row(kind, x(1, 3, 4, 2), axes, keep_dims=keep)
        for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
        for axes, keep in [
            ([1, 2], False),
            (i32(-1), True),
            ([3, 1, 1], True),
            ([0, 1, 2, 3], False),
        ]
    ),
    row("MEAN", x(1, 3, 4), i64([1]), reference=lambda x, axes: x.mean(1)),
    *(row(kind, booleans(1, 9, 2), [2]) for kind in ("REDUCE_ANY", "REDUCE_ALL")),
    row("ARG_MAX", x(1, 3, 4), i32(1), dtype=np.int64, output_type=4),
    row("ARG_MIN", x(1, 3, 4), i64([-1]), output_type=2),
    *(
        row("CUMSUM", x(1, 3, 4), i32(1), exclusive=a, reverse=b)
        for a in (False, True)
        for b in (False, True)
    ),
]

DATA_MOVEMENT = [
    *(row("RESHAPE", x(1, 2, 2), shape) for shape in ([1, 4], [-1, 4], [1, -1], [2, 1, 2])),
    row("RESHAPE", x(1, 2, 2), new_shape=[1, 4]),
    row("RESHAPE", x(1, 6), i64([3, 2]), reference=np.reshape),
    row("SQUEEZE", x(1, 3, 1, 2)),
    row("SQUEEZE", x(1, 3, 1, 2), squeeze_dims=[-2]),
    row("EXPAND_DIMS", x(1, 3), i32(-1)),
    row("EXPAND_DIMS", x(1, 3), i64([0])),
    row("TRANSPOSE", x(1, 2, 3, 4), [0, 3, 1, 2]),
    row("TRANSPOSE", x(1, 2, 3), [2, 0, 1]),
    row("SLICE", IMAGE, [0, 1, 2, 0], [1, -1, 3, 2]),
    row("SLICE", x(2, 5), i64([1, 2]), i64([1, 2])),
    row("STRIDED_SLICE", IMAGE, [0, 1, -2, 0], [1, 9, 0, 3], [1, 2, -3, 1]),
    row(
        "STRIDED_SLICE",
        IMAGE,
        [0, 3, 1, 2],
        [0, 0, 2, 0],
        [1, -1, 1, 1],
        begin_mask=3,
        end_mask=11,
        shrink_axis_mask=4,
    ),
    row("STRIDED_SLICE", IMAGE, [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
    row("STRIDED_SLICE", x(1, 7), [0, 2], [1, 3], [1, 1], offset=True),
    row("SPLIT", i32(-1), x(1, 2, 6), outputs=3, num_splits=3),
    row("SPLIT_V", x(1, 7, 2), [2, -1, 1], i32(1), outputs=3, num_splits=3),
    row("UNPACK", x(1, 3, 2), outputs=3, num=3, axis=1),
    row("PACK", x(1, 3), w(1, 3), x(1, 3), values_count=3, axis=-1),
    row("CONCATENATION", x(1, 2, 3), w(1, 1, 3), x(1, 4, 3), axis=1),
    row("CONCATENATION", x(1, 3), x(2, 3), axis=0),
    row("TILE", x(1, 2, 3), [2, 1, 4]),
    row("BROADCAST_TO", x(3, 1), [2, 3, 4]),
    row("REVERSE_V2", x(1, 3, 4), [1]),
    row("PAD", IMAGE, [[0, 0], [1, 2], [3, 0], [0, 4]]),
    row("PAD", x(1, 3), i64([[1, 0], [0, 2]])),
    row("PADV2", x(1, 3, 2), [[0, 0], [1, 2], [3, 0]], x()),
    *(
        row("MIRROR_PAD", IMAGE, [[0, 0], [1, 4], [3, 2], [0, 0]], mode=mode)
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    *(
        row(kind, IMAGE, size, **corners)
        for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for size in ([12, 3], [1, 14])
        for corners in RESIZE_OPTIONS
    ),
    *(
        row("RESIZE_NEAREST_NEIGHBOR", x(2, 3, 4, 5), [6, 8], **corners)
        for corners in RESIZE_OPTIONS
    ),
    row("SPACE_TO_DEPTH", x(1, 4, 6, 3), block_size=2),
    row("DEPTH_TO_SPACE", x(1, 3, 5, 8), block_size=2),
    row("SPACE_TO_BATCH_ND", x(2, 5, 7, 4), [2, 3], [[1, 0], [2, 3]]),
    row("SPACE_TO_BATCH_ND", x(1, 5, 3), [2], [[0, 1]]),
    row("BATCH_TO_SPACE_ND", x(12, 4, 5, 2), [2, 3], [[1, 0], [2, 4]]),
]

CREATION = [
    row("SHAPE", IMAGE, out_type=2),
    row("BROADCAST_ARGS", [3, 1], [2, 1, 4]),
    row("RANK", IMAGE),
    row("ZEROS_LIKE", x(1, 3)),
    row("FILL", [2, 3], x()),
    row("ONE_HOT", ints(6, 1, 3), i32(5), x(), f32(-1), axis=-1),
    row("ONE_HOT", ints(4, 1, 3, dtype=np.int64), [4], i32(7), i32(2), axis=1),
    row("RANGE", i32(7), i32(-2), i32(-2)),
    row("RANGE", f32(0.5), f32(2), f32(0.4)),
]


def lstm_inputs(**options):
    return lstm(**options).inputs[1:]


def rnn_inputs(batch):
    return w(4, 3), w(4, 4), w(4), State((batch, 4))


def bidirectional_rows(merged, time_major):
    """Return a row for the bidirectional LSTM and one for the bidirectional RNN."""
    forward, backward = lstm_inputs(batch=2), lstm_inputs(batch=2, peephole=True)
    sequence = x(5, 2, 3) if time_major else x(2, 5, 3)
    options = {"merge_outputs": merged, "time_major": time_major, "activation": "TANH"}
    options["outputs"] = 1 if merged else 2
    states = *forward[17:19], *backward[17:19]
    return [
        row(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            sequence,
            *forward[:17],
            *backward[:17],
            *states,
            *[None] * 9,
            **options,
        ),
        row(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            sequence,
            *rnn_inputs(2),
            *rnn_inputs(2),
            *[None] * 3,
            **options,
        ),
    ]


RECURRENT = [
    row("SVDF", x(2, 3), w(8, 3), w(8, 5), w(4), State((2, 40)), rank=2, activation="RELU"),
    row("RNN", x(2, 3), *rnn_inputs(2), activation="TANH"),
    row("UNIDIRECTIONAL_SEQUENCE_RNN", x(2, 5, 3), *rnn_inputs(2), activation="RELU"),
    row(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        x(5, 2, 3),
        *rnn_inputs(2),
        time_major=True,
        activation="TANH",
    ),
    row("LSTM", x(2, 3), *lstm_inputs(batch=2, peephole=True), activation="TANH"),
    row("LSTM", x(2, 3), *lstm_inputs(batch=2, norm=True), activation="TANH"),
    *bidirectional_rows(False, False),
    *bidirectional_rows(True, True),
]

STRIDES = {"stride_d": 2, "stride_h": 3, "stride_w": 1}
CONV_3D = [
    row("CONV_3D", x(2, 6, 7, 5, 3), w(3, 2, 4, 3, 2), w(2), activation="RELU", **STRIDES),
    row("CONV_3D", x(1, 6, 7, 5, 3), w(3, 2, 4, 3, 2), padding="VALID", dilation_d=2, dilation_h=3),
    row("CONV_3D_TRANSPOSE", [2, 6, 9, 4, 2], w(3, 4, 2, 2, 5), x(2, 3, 3, 4, 5), w(2), **STRIDES),
    row(
        "CONV_3D_TRANSPOSE",
        [1, 7, 10, 5, 2],
        w(3, 4, 2, 2, 5),
        x(1, 3, 3, 4, 5),
        padding="VALID",
        **STRIDES,
    ),
]

STABLEHLO_PADDING = {
    "edge_padding_low": (0, -1, 2),
    "edge_padding_high": (0, 2, -3),
    "interior_padding": (0, 2, 1),
}
GATHER_OPTIONS = {"offset_dims": (0, 2), "collapsed_slice_dims": (1,), "start_index_map": (1,)}
INDEXING = [
    row("DYNAMIC_UPDATE_SLICE", x(1, 5, 4), x(1, 2, 3), ints(6, 3)),
    row("DYNAMIC_UPDATE_SLICE", x(1, 5, 4), w(1, 2, 4), [0, 2, 0]),
    row("SCATTER_ND", ints(3, 5, 2), x(5, 4), [3, 3, 4]),
    row("SEGMENT_SUM", x(5, 3), [0, 0, 1, 2, 2]),
    *(
        row(f"UNSORTED_SEGMENT_{name}", x(6, 3), [2, -1, 0, 2, 1, 0], i32(3))
        for name in ("SUM", "PROD", "MAX", "MIN")
    ),
    row("UNSORTED_SEGMENT_SUM", x(6, 3), ints(4, 6), i32(4)),
    row("SPARSE_TO_DENSE", [[0, 1], [1, 0], [2, 3]], [3, 4], x(3), x()),
    row("MATRIX_DIAG", x(2, 3)),
    row("MATRIX_SET_DIAG", x(2, 3, 4), x(2, 3)),
    row("MATRIX_SET_DIAG", x(4, 3), w(3)),
    row("REVERSE_SEQUENCE", x(5, 2, 3), ints(6, 3), seq_dim=0, batch_dim=2),
    row("TOPK_V2", x(2, 7), i32(3), outputs=2),
    row("WHERE", np.array([[True, False], [True, True]])),
    row("DILATE", x(2, 4, 3), [1, 2, 3], x()),
    row("STABLEHLO_PAD", x(2, 4, 3), x(), **STABLEHLO_PADDING),
    row(
        "STABLEHLO_GATHER",
        x(3, 5, 4),
        ints(7, 6, 1),
        slice_sizes=(3, 1, 2),
        index_vector_dim=1,
        **GATHER_OPTIONS,
    ),
]

BOXES = X((9, 4), 0, 1)
NMS_LIMITS = i32(5), f32(0.2), f32(0.3)
OTHERS = [
    row("ATAN2", x(2, 3), x(2, 3)),
    *(
        row(kind, ints(9, 2, 3), ints(4, 2, 3))
        for kind in ("BITWISE_XOR", "RIGHT_SHIFT", "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT")
    ),
    *(
        row(f"STABLEHLO_{name}", x(2, 3), w(2, 3))
        for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")
    ),
    row("BITCAST", x(2, 3), dtype=np.int16),
    row("BITCAST", ints(100, 3, 4, dtype=np.int8), dtype=np.int32),
    row("BUCKETIZE", x(2, 5), boundaries=(-1.0, 0.0, 0.5)),
    row("NON_MAX_SUPPRESSION_V4", BOXES, X((9,), 0, 1), *NMS_LIMITS, outputs=2),
    row("NON_MAX_SUPPRESSION_V5", BOXES, X((9,), 0, 1), *NMS_LIMITS, f32(0), outputs=3),
    row("RFFT2D", x(2, 3, 10), [4, 8]),
    row("MUL", Spectrum((2, 4)), Spectrum((2, 4))),
    row("CAST", Spectrum((2, 4)), dtype=np.float32),
    *(row(kind, Spectrum((2, 4, 8))) for kind in ("COMPLEX_ABS", "REAL", "IMAG")),
]


def postprocess_row(count, **options):
    """Return a row for SSD postprocessing with `count` classes."""
    scales = {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}
    anchors = np.random.default_rng(0).uniform(0.3, 0.7, (30, 4)).astype(np.float32)
    inputs = x(1, 30, 4), X((1, 30, 4), 0, 1), anchors
    limits = {"nms_score_threshold": 0.2, "nms_iou_threshold": 0.45, "max_detections": 5}
    options |= {"num_classes": count, **scales, **limits}
    return row("TFLite_Detection_PostProcess", *inputs, outputs=4, **options)


def reference_transpose_conv(x, w, bias):
    """Compute MediaPipe's transposed convolution: stride 2, a 3x4 filter and a 5x4 image."""
    y = np.zeros((1, 11, 10, len(w)))
    for i, j in np.ndindex(x.shape[1:3]):
        y[0, 2 * i : 2 * i + 3, 2 * j : 2 * j + 4] += np.moveaxis(w @ x[0, i, j], 0, -1)
    return y[:, 1:10, 1:9] + bias


def reference_pool_with_argmax(x):
    windows = x.reshape(1, 2, 2, 2, 3, 5).transpose(0, 1, 3, 5, 2, 4).reshape(1, 2, 2, 5, 6)
    return [windows.max(-1), windows.argmax(-1) + 0.1]


def reference_unpool(x, argmax):
    windows = x[..., None] * (argmax[..., None].astype(int) == np.arange(6))
    return windows.reshape(1, 2, 2, 5, 2, 3).transpose(0, 1, 4, 2, 5, 3).reshape(1, 4, 6, 5)


ARGMAX_POOL = {"padding": "SAME", "stride_h": 2, "stride_w": 3, "filter_h": 2, "filter_w": 3}
ARGMAX = f32(np.arange(20).reshape(1, 2, 2, 5) % 6 + 0.1)
CUSTOM = [
    postprocess_row(3, max_classes_per_detection=1),
    postprocess_row(4, max_classes_per_detection=2),
    postprocess_row(3, max_classes_per_detection=1, use_regular_nms=True, detections_per_class=2),
    row(
        "Convolution2DTransposeBias",
        x(1, 5, 4, 6),
        w(2, 3, 4, 6),
        w(2),
        padding="SAME",
        stride_h=2,
        stride_w=2,
        reference=reference_transpose_conv,
    ),
    row(
        "MaxPoolingWithArgmax2D",
        x(1, 4, 6, 5),
        outputs=2,
        reference=reference_pool_with_argmax,
        **ARGMAX_POOL,
    ),
    row("MaxUnpooling2D", x(1, 2, 2, 5), ARGMAX, reference=reference_unpool, **ARGMAX_POOL),
    row("FlexRFFT", x(2, 7), [8], reference=lambda x, n: np.fft.rfft(x, 8)),
    row("FlexComplexAbs", Spectrum((2, 4, 8)), reference=np.abs),
    row(
        "BatchMatMulV2",
        x(2, 4, 3),
        w(4, 5),
        adj_x=True,
        reference=lambda a, b: a.swapaxes(1, 2) @ b,
    ),
    row("MatMul", x(2, 3), w(5, 3), transpose_b=True, reference=lambda a, b: a @ b.T),
]
for flex in "", "Flex":
    CUSTOM += [
        row(f"{flex}AddV2", x(2, 3), w(3), reference=np.add),
        row(f"{flex}BroadcastTo", x(3), [2, 3], reference=np.broadcast_to),
        row(f"{flex}Erf", x(2, 3), reference=np.vectorize(math.erf)),
        row(
            f"{flex}TensorListReserve",
            [-1, 3],
            i32(2),
            dtype=np.float32,
            reference=lambda *_: np.zeros((2, 1, 3)),
        ),
        row(
            f"{flex}TensorListSetItem",
            x(2, 3),
            i32(1),
            x(3),
            reference=lambda a, i, b: np.stack([a[0], b]),
        ),
        row(f"{flex}TensorListGetItem", x(2, 3), i32(1), [3], reference=lambda a, i, _: a[i]),
        row(f"{flex}TensorListStack", x(2, 3), [3], dtype=np.float32, reference=lambda a, _: a),
        row(
            f"{flex}TensorListFromTensor", x(2, 3), [3], dtype=np.float32, reference=lambda a, _: a
        ),
    ]

ROWS = [*LAYERS, *ELEMENTWISE, *REDUCTIONS, *DATA_MOVEMENT, *CREATION]
ROWS += [*RECURRENT, *CONV_3D, *INDEXING, *OTHERS, *CUSTOM]

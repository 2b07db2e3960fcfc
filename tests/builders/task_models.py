"""Tiny detectors, segmenters, and audio and text classifiers, structured like published models."""

import numpy as np

from onert_train import GraphBuilder, load
from onert_train.circle import metadata_schema as meta
from onert_train.circle.flatbuffer import Table, Vector, serialize
from onert_train.circle.writer import write_model
from tests.support import dense, normal, state_of

INPUT_SIZE = 48
BACKBONE_CHANNELS = 16
BOX_SCALES = {"y_scale": 10, "x_scale": 10, "h_scale": 5, "w_scale": 5}
ANCHOR_SIZES = (1.5, 2.2)  # In cells of the feature map.
YOLO_BINS = 4


def add_conv(b, x, filters, size=3, stride=1, activation="RELU", seed=0):
    """Add a convolution with He-initialized weights to the builder `b`."""
    channels = b.shape(x)[-1]
    weights = normal(filters, size, size, channels, seed=seed) * (2 / channels) ** 0.5 / size
    options = {"stride_h": stride, "stride_w": stride, "activation": activation}
    return b.op("CONV_2D", x, weights, normal(filters, seed=seed) / 10, **options)


def add_backbone(b, strides=(8, 16)):
    """Add an input for pixels from 0 to 255 and a backbone. Return the features at `strides`."""
    image = b.input((1, INPUT_SIZE, INPUT_SIZE, 3), name="image")
    x = b.op("MUL", image, np.float32([1 / 128]))
    feature_maps = []
    for level in range(1, 6):
        x = add_conv(b, x, BACKBONE_CHANNELS, stride=2, seed=level)
        if 2**level in strides:
            feature_maps.append(x)
    return feature_maps


def make_anchors():
    """Return the SSD anchors as rows of centre y, centre x, height and width."""
    anchors = []
    for map_size in 6, 3:
        for row, column in np.ndindex(map_size, map_size):
            for size in ANCHOR_SIZES:
                anchors.append(np.divide([row + 0.5, column + 0.5, size, size], map_size))
    return np.float32(anchors)


def _add_ssd_heads(b, num_scores, shares_heads):
    """Add a backbone and SSD heads. Return the box offsets and the class logits of all anchors."""
    feature_maps = add_backbone(b)
    outputs = []
    for values_per_anchor in 4, num_scores:
        filters = len(ANCHOR_SIZES) * values_per_anchor
        per_level = []
        for level, x in enumerate(feature_maps):
            if level == 0 or not shares_heads:
                weights = b.constant(normal(filters, 3, 3, BACKBONE_CHANNELS, seed=level) / 50)
                bias = b.constant(normal(filters) / 50)
            y = b.op("CONV_2D", x, weights, bias)
            per_level.append(b.op("RESHAPE", y, [1, -1, values_per_anchor]))
        outputs.append(b.op("CONCATENATION", *per_level, axis=1))
    return outputs


def make_ssd(classes=5, shares_heads=False, activation="LOGISTIC", max_detections=10, **options):
    """Return an SSD that ends in TFLite_Detection_PostProcess, which receives `options`.

    With `shares_heads`, all levels use the same head weights, and the outputs are in the order
    that TensorFlow 2 exports.
    """
    b = GraphBuilder()
    boxes, logits = _add_ssd_heads(b, classes + 1, shares_heads)
    options |= {
        "max_detections": max_detections,
        "max_classes_per_detection": 1,
        "num_classes": classes,
        "nms_score_threshold": 1e-8,
        "nms_iou_threshold": 0.5,
        **BOX_SCALES,
    }
    scores = b.op(activation, logits)
    outputs = b.multi_op(
        "TFLite_Detection_PostProcess", 4, boxes, scores, make_anchors(), **options
    )
    order = (2, 0, 3, 1) if shares_heads else range(4)
    return b.build(*[outputs[i] for i in order], format="tflite")


def with_subgraph_metadata(model, subgraph, files=None):
    """Return a copy of `model` with this SubGraphMetadata table and these associated files."""
    file = state_of(model).file
    root = Table(children={meta.ModelMetadataField.SUBGRAPHS: [subgraph]})
    content = b"".join(serialize(root, meta.IDENTIFIER))
    return load(b"".join(write_model(file, file.subgraphs, {meta.NAME: content}, files)))


def make_named_table(name, children=None):
    """Return a metadata table whose first slot holds `name`. `children` fills other slots."""
    return Table(children={0: Vector.from_text(name), **(children or {})})


def _serialize_detector_options(classes):
    """Return MediaPipe's ObjectDetectorOptions for the SSD anchors. See circle/anchors.py."""
    anchors = [
        Table().set(0, "f", x).set(1, "f", y).set(2, "f", width).set(3, "f", height)
        for y, x, height, width in make_anchors().tolist()
    ]
    anchor_options = Table(children={0: Table(children={0: anchors})})
    # The slots are num_classes, apply_exponential_on_box_size, sigmoid_score, and the scales.
    decoding_options = Table().set(0, "i", classes).set(10, "B", 1).set(11, "B", 1)
    for slot, scale in zip((7, 6, 9, 8), BOX_SCALES.values(), strict=True):
        decoding_options.set(slot, "f", scale)
    return b"".join(serialize(Table(children={1: anchor_options, 2: decoding_options}), b"V001"))


def make_mediapipe_detector(classes=5):
    """Return a MediaPipe detector: it outputs logits and raw boxes, and has anchors in metadata."""
    b = GraphBuilder()
    boxes, logits = _add_ssd_heads(b, classes, shares_heads=False)
    options = Vector(np.frombuffer(_serialize_detector_options(classes), np.uint8))
    fields = {
        meta.SubgraphMetadataField.OUTPUTS: [
            make_named_table("score"),
            make_named_table("location"),
        ],
        meta.SubgraphMetadataField.CUSTOM_METADATA: [
            make_named_table("DETECTOR_METADATA", {meta.CustomField.DATA: options})
        ],
    }
    return with_subgraph_metadata(b.build(logits, boxes, format="tflite"), Table(children=fields))


def _split_yolo_head(b, head, split_op):
    """Split the joined YOLO heads into box logits and class logits with the operator `split_op`."""
    _, channels, num_points = b.shape(head)
    spans = (0, 4 * YOLO_BINS), (4 * YOLO_BINS, channels)
    if split_op == "SPLIT_V":
        sizes = [stop - start for start, stop in spans]
        return b.multi_op(split_op, 2, head, sizes, b.constant(1), num_splits=2)
    if split_op == "SLICE":
        return [
            b.op(split_op, head, [0, start, 0], [1, stop - start, num_points])
            for start, stop in spans
        ]
    masks = {"begin_mask": 0b101, "end_mask": 0b101}
    return [
        b.op(split_op, head, [0, start, 0], [0, stop, 0], [1, 1, 1], **masks)
        for start, stop in spans
    ]


def _decode_yolo_boxes(b, box_logits, map_sizes, in_pixels, is_corners):
    """Add YOLOv8's box decoding: each side's distance is the mean of a distribution over bins."""
    num_points = b.shape(box_logits)[-1]
    per_side = b.op("RESHAPE", box_logits, [1, 4, YOLO_BINS, num_points])
    probabilities = b.op("SOFTMAX", b.op("TRANSPOSE", per_side, [0, 1, 3, 2]))
    bin_values = np.arange(YOLO_BINS, dtype=np.float32).reshape(1, 1, 1, -1)
    distances = b.op("CONV_2D", probabilities, bin_values, np.zeros(1))
    to_top_left, to_bottom_right = b.multi_op(
        "SPLIT", 2, b.constant(1), b.op("RESHAPE", distances, [1, 4, num_points]), num_splits=2
    )
    cell_centres = [np.argwhere(np.ones((size, size)))[:, ::-1] + 0.5 for size in map_sizes]
    points = np.concatenate(cell_centres).T[None]
    top_left = b.op("SUB", points, to_top_left)
    bottom_right = b.op("ADD", to_bottom_right, points)
    centres = b.op("MUL", b.op("ADD", top_left, bottom_right), np.float32([0.5]))
    sizes = b.op("SUB", bottom_right, top_left)
    extent = INPUT_SIZE if in_pixels else 1
    strides = np.repeat([extent / size for size in map_sizes], np.square(map_sizes))
    parts = (top_left, bottom_right) if is_corners else (centres, sizes)
    return b.op("MUL", b.op("CONCATENATION", *parts, axis=1), strides)


def make_yolo(classes=5, split_op="STRIDED_SLICE", in_pixels=False):
    """Return a YOLOv8 as Ultralytics exports it, with the box decoding in the graph."""
    b = GraphBuilder()
    outputs = add_yolo_outputs(b, add_backbone(b, (8, 16, 32)), classes, split_op, in_pixels)
    return b.build(b.op("CONCATENATION", *outputs, axis=1), format="tflite")


def add_yolo_outputs(b, features, classes, split_op, in_pixels, is_corners=False):
    """Add YOLOv8's heads and decoding. Return the boxes and the class probabilities."""
    per_level = []
    map_sizes = []
    for x in features:
        heads = [add_conv(b, x, n, 1, activation="NONE", seed=n) for n in (4 * YOLO_BINS, classes)]
        channels_first = b.op("TRANSPOSE", b.op("CONCATENATION", *heads, axis=3), [0, 3, 1, 2])
        per_level.append(b.op("RESHAPE", channels_first, [1, 4 * YOLO_BINS + classes, -1]))
        map_sizes.append(b.shape(x)[1])
    box_logits, logits = _split_yolo_head(b, b.op("CONCATENATION", *per_level, axis=2), split_op)
    boxes = _decode_yolo_boxes(b, box_logits, map_sizes, in_pixels, is_corners)
    return boxes, b.op("LOGISTIC", logits)


def make_segmenter(
    classes=5, output_op=None, output_size=INPUT_SIZE, channels_first=False, is_transposed=False
):
    """Return a segmenter. `output_op` names the operator after its logits, if it has one.

    It upsamples by a bilinear resize or, with `is_transposed`, by a transposed convolution.
    """
    b = GraphBuilder()
    if channels_first:
        x = b.op("TRANSPOSE", b.input((1, 3, INPUT_SIZE, INPUT_SIZE), name="image"), [0, 2, 3, 1])
    else:
        x = b.input((1, INPUT_SIZE, INPUT_SIZE, 3), name="image")
    x = add_conv(b, b.op("MUL", x, np.float32([1 / 128])), 8, stride=2)
    if is_transposed:
        shape = [1, INPUT_SIZE, INPUT_SIZE, classes]
        weights = normal(classes, 2, 2, 8) / 4
        y = b.op("TRANSPOSE_CONV", shape, weights, x, np.zeros(classes), stride_h=2, stride_w=2)
    else:
        y = add_conv(b, x, classes, activation="NONE")
        y = b.op("RESIZE_BILINEAR", y, [output_size, output_size], half_pixel_centers=True)
    if channels_first:
        y = b.op("TRANSPOSE", y, [0, 3, 1, 2])
    if output_op == "ARG_MAX":
        y = b.op(output_op, y, b.constant(3), output_type=2)
    elif output_op:
        y = b.op(output_op, y)
    return b.build(y, format="tflite")


def make_audio_classifier(shape=(1, 400), sample_rate=8000, classes=4):
    """Return a classifier of 50 ms waveforms. Its metadata states `sample_rate`, if any."""
    b = GraphBuilder()
    frames = b.op("RESHAPE", b.input(shape, name="sound"), [1, -1, 1, 20])
    energy = b.op("MEAN", b.op("ABS", add_conv(b, frames, 16, 1, activation="NONE")), [1, 2])
    model = b.build(b.op("SOFTMAX", dense(b, energy, classes)), format="tflite")
    if sample_rate is None:
        return model
    properties = Table().set(meta.AUDIO_SAMPLE_RATE, "I", sample_rate)
    content = Table(children={meta.UnionField.VALUE: properties})
    content.set(meta.UnionField.TYPE, "B", meta.AUDIO)
    audio_input = make_named_table("sound", {meta.TensorMetadataField.CONTENT: content})
    return with_subgraph_metadata(
        model, Table(children={meta.SubgraphMetadataField.INPUTS: [audio_input]})
    )


def make_text_classifier(
    names=("input_ids", "attention_mask", "token_type_ids"),
    length=8,
    vocab_size=40,
    order=(0, 1, 2),
):
    """Return a two-class text classifier with an embedding table of `vocab_size` rows.

    `names` names BERT's three inputs, or only the token ids. `order` permutes them in the file.
    """
    b = GraphBuilder()
    inputs = {i: b.input((1, length), np.int32, names[i]) for i in order[: len(names)]}
    x = b.op("GATHER", normal(vocab_size, 8), inputs[0])
    if len(names) > 1:
        x = b.op("ADD", x, b.op("GATHER", normal(2, 8), inputs[2]))
        mask = b.op("RESHAPE", b.op("CAST", inputs[1], dtype=np.float32), [1, length, 1])
        x = b.op("MUL", x, mask)
    return b.build(b.op("SOFTMAX", dense(b, b.op("MEAN", x, [1]), 2)), format="tflite")


def make_recurrent_model():
    """Return one step of an RNN, whose state goes in as "h" and comes out as "next"."""
    b = GraphBuilder()
    x = b.input((1, 4), name="x")
    state = b.input((1, 8), name="h")
    new_state = b.op("TANH", b.op("ADD", dense(b, x, 8), dense(b, state, 8, seed=1)), name="next")
    return b.build(dense(b, new_state, 2, name="y"), new_state, format="tflite")

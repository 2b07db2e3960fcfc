"""Tiny keypoint models and today's YOLOs, structured like published ones, and data for them."""

import json

import numpy as np

from onert_train import GraphBuilder
from tests.builders.task_datasets import SCENE_SIZE, generate_scenes, to_yolo_text, write_file
from tests.builders.task_models import INPUT_SIZE, add_backbone, add_yolo_outputs
from tests.support import dense, normal


def _add_head(b, x, channels):
    weights = normal(channels, 3, 3, b.shape(x)[-1]) / 50
    return b.op("CONV_2D", x, weights, normal(channels) / 50)


def make_yolo_pose(classes=1, keypoints=17, in_pixels=False):
    """Return a YOLO11-pose with the decoding that Ultralytics exports."""
    b = GraphBuilder()
    features = add_backbone(b, (8, 16, 32))
    boxes, scores = add_yolo_outputs(b, features, classes, "STRIDED_SLICE", in_pixels)
    levels = []
    for x in features:
        channels_first = b.op("TRANSPOSE", _add_head(b, x, 3 * keypoints), [0, 3, 1, 2])
        levels.append(b.op("RESHAPE", channels_first, [1, 3 * keypoints, -1]))
    sizes = [b.shape(x)[1] for x in features]
    count = sum(np.square(sizes))
    raw = b.op("RESHAPE", b.op("CONCATENATION", *levels, axis=2), [1, keypoints, 3, count])
    offsets = b.op("SLICE", raw, [0, 0, 0, 0], [1, keypoints, 2, count])
    masks = {"begin_mask": 0b1011, "end_mask": 0b1011}
    logits = b.op("STRIDED_SLICE", raw, [0, 0, 2, 0], [0, 0, 3, 0], [1, 1, 1, 1], **masks)
    cells = np.concatenate([np.argwhere(np.ones((size, size)))[:, ::-1] for size in sizes]).T
    strides = np.repeat(
        [(INPUT_SIZE if in_pixels else 1) / size for size in sizes], np.square(sizes)
    )
    positions = b.op("MUL", b.op("ADD", b.op("MUL", offsets, [2.0]), cells + 0.0), strides)
    points = b.op("CONCATENATION", positions, b.op("LOGISTIC", logits), axis=2)
    flat = b.op("RESHAPE", points, [1, 3 * keypoints, count])
    return b.build(b.op("CONCATENATION", boxes, scores, flat, axis=1), format="tflite")


def make_posenet(keypoints=17):
    b = GraphBuilder()
    (x,) = add_backbone(b, (4,))
    heat = b.op("LOGISTIC", _add_head(b, x, keypoints))
    return b.build(heat, _add_head(b, x, 2 * keypoints), format="tflite")


def make_landmark_model(size=63, in_pixels=True):
    """Return a model with direct coordinates, and a presence score as its second output."""
    b = GraphBuilder()
    (x,) = add_backbone(b, (8,))
    features = b.op("RESHAPE", x, [1, -1])
    weights = np.random.default_rng(0).normal(0, 0.01, (size, b.shape(features)[1]))
    centre = np.full(size, INPUT_SIZE / 2 if in_pixels else 0.5)
    landmarks = b.op("FULLY_CONNECTED", features, weights, centre)
    return b.build(landmarks, b.op("LOGISTIC", dense(b, features, 1)), format="tflite")


def make_yolov5(classes=5, is_cell_major=False, in_pixels=True, score_scale=1):
    """Return a YOLOv5 with three anchors in each cell, as PyTorch's or TensorFlow's export has."""
    b = GraphBuilder()
    values = 5 + classes
    levels = []
    for x in reversed(add_backbone(b, (8, 16))):
        size = b.shape(x)[1]
        rows = b.op("RESHAPE", _add_head(b, x, 3 * values), [1, size * size, 3, values])
        cells = np.argwhere(np.ones((size, size)))[:, None, ::-1] - 0.5
        anchors = np.array([[1.5, 1.5], [1.5, 2.5], [2.5, 1.5]])
        if is_cell_major:
            parts = [
                b.op(
                    "LOGISTIC", b.op("STRIDED_SLICE", rows, [0, start], [0, stop], [1, 1], **masks)
                )
                for start, stop, masks in (
                    (0, 2, {"ellipsis_mask": 1}),
                    (2, 4, {"ellipsis_mask": 1}),
                    (4, 0, {"ellipsis_mask": 1, "end_mask": 2}),
                )
            ]
        else:
            rows = b.op("TRANSPOSE", b.op("LOGISTIC", rows), [0, 2, 1, 3])
            parts = b.multi_op("SPLIT_V", 3, rows, [2, 2, values - 4], b.constant(3), num_splits=3)
            cells = cells[:, 0]
            anchors = anchors[:, None]
        stride = (INPUT_SIZE if in_pixels else 1) / size
        centres = b.op("MUL", b.op("ADD", b.op("MUL", parts[0], [2.0]), cells), [stride])
        sizes = b.op("MUL", b.op("MUL", parts[1], parts[1]), 4 * stride * anchors)
        scores = b.op("MUL", parts[2], [float(score_scale)])
        joined = b.op("CONCATENATION", centres, sizes, scores, axis=3)
        levels.append(b.op("RESHAPE", joined, [1, 3 * size * size, values]))
    return b.build(b.op("CONCATENATION", *levels, axis=1), format="tflite")


def make_end_to_end_yolo(classes=5, normalizes_last=False):
    """Return a YOLO that outputs the corners, score and class of its 20 best boxes."""
    b = GraphBuilder()
    features = add_backbone(b, (8, 16, 32))
    boxes, scores = add_yolo_outputs(
        b, features, classes, "SLICE", normalizes_last, is_corners=True
    )
    rows = b.op("TRANSPOSE", b.op("CONCATENATION", boxes, scores, axis=1), [0, 2, 1])
    count = b.shape(rows)[1]
    flat = b.op("RESHAPE", b.op("SLICE", rows, [0, 0, 4], [1, count, classes]), [-1])
    best, indices = b.multi_op("TOPK_V2", 2, flat, b.constant(20))
    corners = b.op("RESHAPE", b.op("SLICE", rows, [0, 0, 0], [1, count, 4]), [count, 4])
    chosen = b.op("GATHER", corners, b.op("FLOOR_DIV", indices, [classes]))
    if normalizes_last:
        chosen = b.op("MUL", chosen, [1 / INPUT_SIZE])
    labels = b.op("CAST", b.op("FLOOR_MOD", indices, [classes]), dtype=np.float32)
    columns = [b.op("RESHAPE", column, [20, 1]) for column in (best, labels)]
    result = b.op("CONCATENATION", chosen, *columns, axis=1)
    return b.build(b.op("RESHAPE", result, [1, 20, 6]), format="tflite")


KEYPOINT_NAMES = ["left_top", "right_top", "bottom"]


def list_keypoints(left, top, right, bottom, number):
    """Return the x, y and visibility of a rectangle's keypoints. Some lack the last one."""
    last = [0, 0, 0] if number % 5 == 4 else [(left + right) / 2, bottom, 1]
    return [[left, top, 2], [right, top, 2], last]


def write_keypoint_dataset(root, layout="yolo", counts=(32, 8)):
    for seed, (split, count) in enumerate(zip(("train", "val"), counts, strict=False)):
        coco = {"images": [], "annotations": []}
        coco["categories"] = [
            {"id": i, "name": name, "keypoints": KEYPOINT_NAMES}
            for i, name in enumerate(["blue", "red"])
        ]
        for row, (image, objects) in enumerate(generate_scenes(count, seed)):
            stem = f"{split}/{row}"
            write_file(root / f"{stem}.png", image)
            coco["images"].append({"id": row, "file_name": f"{row}.png"})
            lines = []
            shapes = []
            for group, (label, *box) in enumerate(objects):
                points = list_keypoints(*box, row + group)
                numbers = np.divide(points, (*SCENE_SIZE, 1)).ravel()
                lines.append(" ".join([to_yolo_text([(label, *box)]).strip(), *map(str, numbers)]))
                annotation = {"id": len(coco["annotations"]) + 1, "image_id": row, "iscrowd": 0}
                size = [box[2] - box[0], box[3] - box[1]]
                annotation |= {
                    "category_id": label,
                    "bbox": box[:2] + size,
                    "area": size[0] * size[1],
                }
                flat = np.ravel(points).tolist()
                coco["annotations"].append(annotation | {"keypoints": flat, "num_keypoints": 2})
                rectangle = {"label": ["blue", "red"][label], "points": [box[:2], box[2:]]}
                shapes.append(rectangle | {"shape_type": "rectangle", "group_id": group})
                for name, (x, y, visibility) in zip(KEYPOINT_NAMES, points, strict=True):
                    point = {"label": name, "points": [[x, y]], "shape_type": "point"}
                    if visibility:
                        shapes.append(
                            point | {"group_id": group, "flags": {"occluded": visibility == 1}}
                        )
            if layout == "yolo":
                write_file(root / f"{stem}.txt", "\n".join(lines))
            elif layout == "labelme":
                write_file(root / f"{stem}.json", json.dumps({"shapes": shapes}))
        if layout == "coco":
            write_file(root / split / "annotations.json", json.dumps(coco))
    if layout == "yolo":
        config = f"names: [blue, red]\nkpt_shape: [3, 3]\nkpt_names: {{0: {KEYPOINT_NAMES}}}\n"
        write_file(root / "data.yaml", config)
    return root

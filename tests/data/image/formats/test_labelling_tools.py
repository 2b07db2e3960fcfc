"""LabelMe, CVAT and Edge Impulse: their shapes as boxes and masks, and Edge Impulse's classes."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError, load
from tests.builders.task_datasets import (
    OBJECT_CLASSES,
    SCENE_SIZE,
    draw_mask,
    generate_scenes,
    to_coco_json,
    write_detection_dataset,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter
from tests.tasks.detect.helpers import SETTINGS

SCENES = list(generate_scenes(6))
WIDTH, HEIGHT = SCENE_SIZE


def write_export(root, tool, scenes=SCENES):
    images = []
    files = []
    for row, (image, objects) in enumerate(scenes):
        write_file(root / "training" / f"{row}.png", image)
        shapes = []
        elements = []
        boxes = []
        for index, left, top, right, bottom in objects:
            name = [*OBJECT_CLASSES, "green"][index]
            corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
            points = ";".join(f"{x},{y}" for x, y in corners)
            if index:
                shapes.append({"label": name, "points": corners, "shape_type": "polygon"})
                elements.append(f'<polygon label="{name}" points="{points}"/>')
            else:
                shapes.append({"label": name, "points": corners[::-2], "shape_type": "rectangle"})
                elements.append(
                    f'<box label="{name}" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
                )
            boxes.append(
                {"label": name, "x": left, "y": top, "width": right - left, "height": bottom - top}
            )
        if tool == "labelme":
            write_file(root / "training" / f"{row}.json", json.dumps({"shapes": shapes}))
        images.append(
            f'<image name="{row}.png" width="{WIDTH}" height="{HEIGHT}">{"".join(elements)}</image>'
        )
        label = {"type": "label", "label": OBJECT_CLASSES[objects[0][0] % 2]}
        files.append(
            {"path": f"{row}.png", "category": "training", "label": label, "boundingBoxes": boxes}
        )
    if tool == "cvat":
        write_file(
            root / "annotations.xml",
            f"<annotations><version>1.1</version>{''.join(images)}</annotations>",
        )
    elif tool == "edge impulse":
        write_file(root / "training/info.labels", json.dumps({"version": 1, "files": files}))
    elif tool == "old edge impulse":
        content = {"boundingBoxes": {file["path"]: file["boundingBoxes"] for file in files}}
        write_file(root / "training/bounding_boxes.labels", json.dumps(content))
    return root


@pytest.mark.parametrize("tool", ["labelme", "cvat", "edge impulse", "old edge impulse"])
def test_shapes_are_read_as_boxes(tmp_path, tool):
    boxes = Data.open(write_export(tmp_path, tool)).load("boxes").first_target
    objects = np.array([item for _, objects in SCENES for item in objects])
    assert boxes.labels.read_all().tolist() == [OBJECT_CLASSES[i] for i in objects[:, 0]]
    np.testing.assert_allclose(
        boxes.boxes[:, [1, 0, 3, 2]] * np.tile(SCENE_SIZE, 2), objects[:, 1:]
    )


@pytest.mark.parametrize("tool", ["labelme", "cvat"])
def test_shapes_are_drawn_as_masks(tmp_path, tool):
    masks = Data.open(write_export(tmp_path, tool)).load("masks").first_target
    for row, (_, objects) in enumerate(SCENES):
        np.testing.assert_array_equal(
            masks.read_values(row, (HEIGHT, WIDTH), None) & 255, draw_mask(objects)
        )


def test_cocos_polygons_are_drawn_as_masks(tmp_path):
    content = json.loads(
        to_coco_json({f"{i}.png": objects for i, (_, objects) in enumerate(SCENES)})
    )
    for annotation in content["annotations"]:
        x, y, width, height = annotation["bbox"]
        corners = [x, y, x + width, y, x + width, y + height, x, y + height]
        annotation["segmentation"] = [corners[:6], corners[4:] + corners[:2]]  # Two triangles.
    write_file(write_export(tmp_path, "coco") / "training/labels.json", json.dumps(content))
    masks = Data.open(tmp_path).load("masks").first_target
    for row, (_, objects) in enumerate(SCENES):
        values = masks.read_values(row, (HEIGHT, WIDTH), None)
        np.testing.assert_array_equal(values & 255, draw_mask(objects))


def test_other_formats_are_not_taken_for_labelme(tmp_path):
    root = write_detection_dataset(tmp_path / "coco", "roboflow coco", (3,))
    path = root / "train/_annotations.coco.json"
    path.write_text(json.dumps({"info": {"description": "shapes"}} | json.loads(path.read_text())))
    assert Data.open(root).load("boxes").first_target.format_name == "COCO"
    root = write_detection_dataset(tmp_path / "yolo", "yolo", (1,))
    write_file(root / "images/train/t00.json", json.dumps({"shapes": []}))
    assert Data.open(root).load("boxes").first_target.format_name == "YOLO"


def test_edge_impulses_classes_and_splits_are_read(tmp_path):
    files = []
    for row, (image, _) in enumerate(SCENES):
        category = "testing" if row < 2 else "training"
        write_file(tmp_path / category / f"{row}.png", image)
        label = {"type": "label", "label": "ab"[row % 2]}
        files.append({"path": f"{category}/{row}.png", "category": category, "label": label})
    write_file(tmp_path / "info.labels", json.dumps({"version": 1, "files": files}))
    dataset = Data.open(tmp_path).load(None)
    assert dataset.first_target.read_all().tolist() == list("abab")
    assert dataset.validation.first_target.read_all().tolist() == list("ab")


@pytest.mark.parametrize(
    ("tool", "name", "old", "new", "message"),
    [
        ("labelme", "training/0.json", '"points"', '"dots"', "0.json is not LabelMe's JSON"),
        ("cvat", "annotations.xml", 'xtl="', 'xtl="a', "line 1 has a damaged <box>"),
        ("cvat", "annotations.xml", "<box ", "<mask ", "<mask>, which is not read"),
        ("edge impulse", "training/info.labels", "0.png", "9.png", "names '9.png'"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, tool, name, old, new, message):
    path = write_export(tmp_path, tool) / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        Data.open(tmp_path).load("boxes").first_target  # noqa: B018


def test_a_segmenter_gains_a_class_from_polygons_and_keeps_the_unlabelled_ones(tmp_path):
    old_data = write_segmentation_dataset(tmp_path / "old", count=24)
    model = make_segmenter()
    before = model.fit(old_data, SETTINGS).after.metrics["mean_iou"]
    scenes = []
    for image, ((_, *box), *_) in generate_scenes(24, seed=3):
        image[box[1] : box[3], box[0] : box[2]] = 20, 230, 40
        scenes.append((image, [(2, *box)]))
    model = load(model.to_bytes())
    history = model.fit(write_export(tmp_path / "new", "labelme", scenes), add_classes=True)
    assert model.labels[3:] == ["green"]
    assert history.after.outputs[0].class_metrics["iou"][3] > 0.4
    old_classes = model.evaluate(old_data).outputs[0].class_metrics["iou"][:3]
    assert np.mean(old_classes) > before - 0.05

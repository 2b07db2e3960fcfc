"""Pascal VOC, YOLO and COCO, in the folder layouts that labelling tools export."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError
from tests.builders.task_datasets import (
    OBJECT_CLASSES,
    SCENE_SIZE,
    generate_scenes,
    to_voc_xml,
    write_detection_dataset,
    write_file,
)
from tests.data.image.test_boxes import get_box_column, open_for_detection

LAYOUTS = "voc", "roboflow voc", "yolo", "roboflow yolo", "coco", "roboflow coco", "model maker"


def assert_boxes_equal(column, objects):
    corners = np.array([box for _, *box in objects])[:, [1, 0, 3, 2]] / (SCENE_SIZE[::-1] * 2)
    np.testing.assert_allclose(column.boxes, corners, atol=1e-6)
    assert column.labels.read_all().tolist() == [OBJECT_CLASSES[index] for index, *_ in objects]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_boxes_and_split(tmp_path, layout):
    data = open_for_detection(write_detection_dataset(tmp_path, layout, (5, 3)))
    for seed, (split, count) in enumerate([(data, 5), (data.validation, 3)]):
        assert_boxes_equal(
            get_box_column(split),
            [box for _, scene_objects in generate_scenes(count, seed) for box in scene_objects],
        )


@pytest.mark.parametrize(
    ("layout", "path"),
    [
        ("roboflow yolo", "val"),
        ("coco", "annotations/instances_val2017.json"),
        ("model maker", "val"),
    ],
)
def test_one_split_opens_alone_with_its_class_names(tmp_path, layout, path):
    assert_boxes_equal(
        get_box_column(write_detection_dataset(tmp_path, layout, (5, 3)) / path),
        [b for _, scene_objects in generate_scenes(3, 1) for b in scene_objects],
    )


@pytest.mark.parametrize(
    ("layout", "file", "change", "message"),
    [
        ("voc", "Annotations/t01.xml", ("<xmax>", "<xmax>x"), "t01.xml, line 4 has 'x"),
        ("voc", "Annotations/t01.xml", ("</name>", ""), r"t01.xml, line \d is not valid XML"),
        (
            "voc",
            "Annotations/t01.xml",
            ("blue", ""),
            "t01.xml, line 2 has an object without a name",
        ),
        ("voc", "Annotations/t01.xml", ("max>", "max>9"), "not valid XML|lies outside"),
        (
            "voc",
            "ImageSets/Main/val.txt",
            ("v01", "v77"),
            "val.txt, line 2 names the image 'v77'",
        ),
        ("yolo", "labels/train/t01.txt", ("\n1 ", "\n2 "), "t01.txt, line 2 has the class 2"),
        ("yolo", "labels/train/t01.txt", ("\n1 ", "\n"), "t01.txt, line 2 has '"),
        ("yolo", "labels/train/t01.txt", (" 0.", " 30."), "t01.txt, line 1 .* not pixels"),
        ("voc", "Annotations/t01.xml", ("<xmin>", "<xmin>9"), "line 2 .* is negative"),
        ("yolo", "data.yaml", ("1:", "3:"), "a name for each class from 0"),
        (
            "model maker",
            "val/labels.json",
            ('"bbox": [', '"bbox": [1, '),
            r"annotations\[0\] has the bbox",
        ),
        (
            "model maker",
            "val/labels.json",
            ('"category_id": 7', '"category_id": 3'),
            "category_id 3",
        ),
        ("model maker", "val/labels.json", ("v01", "gone"), r"images\[1\] names the image"),
        ("model maker", "val/labels.json", ("}]}", "}]"), "labels.json, line 1 is not JSON"),
    ],
)
def test_a_bad_annotation_is_reported_with_its_location(tmp_path, layout, file, change, message):
    path = write_detection_dataset(tmp_path, layout, (3, 2)) / file
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(DataError, match=message):
        get_box_column(tmp_path)


def test_encodings_and_spellings_do_not_change_the_boxes(tmp_path):
    objects = [box for _, scene_objects in generate_scenes(4) for box in scene_objects]
    for path in write_detection_dataset(tmp_path / "y", "yolo", (4,)).glob("labels/*/*"):
        text = "\n" + path.read_text().replace(".", ",").replace(" ", "\t")
        path.write_text(text, encoding="utf-16", newline="\r\n")
    path = write_detection_dataset(tmp_path / "v", "voc", (4,)) / "Annotations/t01.xml"
    path.write_text(path.read_text().replace("blue", " BLUE\n"), encoding="utf-8-sig")
    for folder in "yv":
        assert_boxes_equal(get_box_column(tmp_path / folder), objects)


def test_a_polygon_gives_its_box_and_a_crowd_is_marked(tmp_path):
    write_file(tmp_path / "y/a.png", next(generate_scenes(1))[0])
    write_file(tmp_path / "y/a.txt", "0 0.1 0.2 0.5 0.3 0.4 0.9")
    np.testing.assert_allclose(get_box_column(tmp_path / "y").boxes, [[0.2, 0.1, 0.9, 0.5]])
    path = write_detection_dataset(tmp_path / "c", "model maker", (2,)) / "train/labels.json"
    content = json.loads(path.read_text())
    content["annotations"][1]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    assert get_box_column(tmp_path / "c").is_crowd.tolist() == [False, True, False]


def test_annotations_in_class_folders_are_read_only_for_a_detector(tmp_path):
    for name, (image, objects) in zip(
        ("mask", "no_mask", "other"), generate_scenes(3), strict=True
    ):
        write_file(tmp_path / name / f"{name}.png", image)
        write_file(tmp_path / name / f"{name}.xml", to_voc_xml(objects))
    assert get_box_column(Data.open(tmp_path).load()).read_all().tolist() == [
        "mask",
        "no_mask",
        "other",
    ]
    assert len(get_box_column(tmp_path).boxes) == 4


@pytest.mark.parametrize(
    ("folders", "counts"),
    [
        (["airport", "harbour", "train_station"], [3]),
        (["", "test"], [1, 1]),
        (["obj_train_data", "obj_valid_data"], [1, 1]),
        (["train", "train/more", "val", "test"], [2, 1]),
    ],
)
def test_folders_are_splits_only_if_named_as_such(tmp_path, folders, counts):
    for row, (image, objects) in enumerate(generate_scenes(len(folders))):
        write_file(tmp_path / folders[row] / "0.png", image)
        write_file(tmp_path / folders[row] / "0.xml", to_voc_xml(objects))
    data = open_for_detection(tmp_path)
    splits = filter(None, [data, data.validation])
    assert [len(get_box_column(split)) for split in splits] == counts


def test_a_yolo_yaml_declares_the_splits(tmp_path):
    for path in list(write_detection_dataset(tmp_path / "all", "yolo", (3, 2)).glob("*/*")):
        path.rename(path.with_name({"train": "day1", "val": "day2"}[path.name]))
    write_file(
        tmp_path / "all/data.yaml",
        "train: /home/x/images/day1\nval: [../images/day2]\nnames: [blue, red]",
    )
    write_file(
        tmp_path / "all/another.yaml", "train: images/day2\nval: images/day1\nnames: [cat, dog]"
    )
    for name, count in ("", 2), ("data.yaml", 2), ("another.yaml", 3):
        assert len(get_box_column(open_for_detection(tmp_path / "all" / name).validation)) == count


def test_voc_masks_do_not_hide_the_boxes(tmp_path):
    for folder in "SegmentationClass", "SegmentationObject":
        write_file(
            write_detection_dataset(tmp_path, counts=(2, 1)) / folder / "t00.png",
            np.zeros((48, 64), np.uint8),
        )
    assert len(get_box_column(tmp_path).boxes) == 3

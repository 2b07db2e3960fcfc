"""Boxes in each tool's form and layout."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError
from onert_train.data.boxes.column import BoxFeed
from onert_train.data.given import contents_of, expect
from onert_train.data.images import ImageColumn
from onert_train.data.source import Augmentation, Pick
from tests.jobs.material import COLOURS, NAMES, SIZE, as_voc, box_folder, scenes, write
from tests.support import Recorder, require

Image = require("PIL.Image")
LAYOUTS = "voc", "roboflow voc", "yolo", "roboflow yolo", "coco", "roboflow coco", "model maker"


def boxes_of(data):
    return contents_of(data if isinstance(data, Data) else opened(data)).targets[0].column


def opened(path):
    expect(data := Data.open(path), "boxes")
    return data


def assert_holds(column, objects):
    corners = np.array([box for _, *box in objects])[:, [1, 0, 3, 2]] / (SIZE[::-1] * 2)
    np.testing.assert_allclose(column.boxes, corners, atol=1e-6)
    assert column.labels.whole().tolist() == [NAMES[index] for index, *_ in objects]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_boxes_and_split(tmp_path, layout):
    data = opened(box_folder(tmp_path, layout, (5, 3)))
    for seed, (part, count) in enumerate([(data, 5), (contents_of(data).validation, 3)]):
        assert_holds(boxes_of(part), [box for _, own in scenes(count, seed) for box in own])


@pytest.mark.parametrize(
    ("layout", "path"),
    [
        ("roboflow yolo", "val"),
        ("coco", "annotations/instances_val2017.json"),
        ("model maker", "val"),
    ],
)
def test_one_part_opens_alone_with_its_names(tmp_path, layout, path):
    assert_holds(
        boxes_of(box_folder(tmp_path, layout, (5, 3)) / path),
        [b for _, own in scenes(3, 1) for b in own],
    )


def test_empty_boxes_and_pictures_without_objects_are_told_of(tmp_path):
    (picture, objects), notes = next(scenes(1)), Recorder()
    for stem in "abc":
        write(tmp_path / f"{stem}.png", picture)
    write(
        tmp_path / "A.XML",
        as_voc([*objects, (0, 5, 5, 5, 9)]).replace("blue", "Blue", 1).replace("Blue", "blue"),
    )
    write(tmp_path / "b.xml", as_voc([]))
    (column := boxes_of(tmp_path)).inspect(notes.on_note)
    assert column.starts.tolist() == [0, 1, 1, 1]
    assert notes.said("A.XML, line 5") and notes.said("1 of 3 pictures have no annotation")


@pytest.mark.parametrize(
    ("orientation", "is_labelled_upright"),
    [*((tag, True) for tag in range(1, 9)), *((tag, False) for tag in range(5, 9))],
)
def test_boxes_follow_the_turn_of_their_picture(tmp_path, orientation, is_labelled_upright):
    picture, objects = next(scenes(1))
    (tags := Image.Exif())[274] = orientation
    Image.fromarray(picture).save(tmp_path / "a.jpg", exif=tags, quality=100, subsampling=0)
    upright = require("PIL.ImageOps").exif_transpose(Image.open(tmp_path / "a.jpg"))
    ys, xs = np.nonzero(np.asarray(upright)[..., 2] > 200)
    seen = [(0, xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
    write(
        tmp_path / "a.xml", as_voc(seen, upright.size) if is_labelled_upright else as_voc(objects)
    )
    corners = np.array(seen)[:, [2, 1, 4, 3]] / (upright.size[::-1] * 2)
    np.testing.assert_allclose(boxes_of(tmp_path).boxes, corners, atol=1e-6)


@pytest.mark.parametrize(
    "changes", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_boxes_move_with_their_picture(tmp_path, changes):
    contents = contents_of(opened(box_folder(tmp_path, counts=(1,))))
    pictures, column = contents.inputs[0].column, contents.targets[0].column
    assert isinstance(pictures, ImageColumn)
    seen = set()
    for epoch in range(12):
        pick = Pick(np.arange(1), Augmentation(0, epoch, *changes))
        flip, window, _ = pick.draw(0)
        picture = pictures.load(0, (200, 200, 3), window)[:, :: -1 if flip else 1]
        ys, xs = np.nonzero(picture[..., 2] > (COLOURS[0][2] + 120) / 2)
        corners = BoxFeed(column, [0]).read(pick)[0, 0, 2:]
        if len(ys):
            found = np.array([ys.min(), xs.min(), ys.max() + 1, xs.max() + 1]) / 200
            np.testing.assert_allclose(corners, found, atol=0.015)
            seen.add(corners.tobytes())
    assert len(seen) > 1


@pytest.mark.parametrize(
    ("layout", "file", "change", "words"),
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
            "val.txt, line 2 names the picture 'v77'",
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
        ("model maker", "val/labels.json", ("v01", "gone"), r"images\[1\] names the picture"),
        ("model maker", "val/labels.json", ("}]}", "}]"), "labels.json, line 1 is not JSON"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, layout, file, change, words):
    path = box_folder(tmp_path, layout, (3, 2)) / file
    path.write_text(path.read_text().replace(*change))
    with pytest.raises(DataError, match=words):
        boxes_of(tmp_path)


def test_files_as_people_save_them_give_the_same_boxes(tmp_path):
    objects = [box for _, own in scenes(4) for box in own]
    for path in box_folder(tmp_path / "y", "yolo", (4,)).glob("labels/*/*"):
        text = "\n" + path.read_text().replace(".", ",").replace(" ", "\t")
        path.write_text(text, encoding="utf-16", newline="\r\n")
    path = box_folder(tmp_path / "v", "voc", (4,)) / "Annotations/t01.xml"
    path.write_text(path.read_text().replace("blue", " BLUE\n"), encoding="utf-8-sig")
    for folder in "yv":
        assert_holds(boxes_of(tmp_path / folder), objects)


def test_an_outline_gives_its_box_and_a_crowd_is_marked(tmp_path):
    write(tmp_path / "y/a.png", next(scenes(1))[0])
    write(tmp_path / "y/a.txt", "0 0.1 0.2 0.5 0.3 0.4 0.9")
    np.testing.assert_allclose(boxes_of(tmp_path / "y").boxes, [[0.2, 0.1, 0.9, 0.5]])
    path = box_folder(tmp_path / "c", "model maker", (2,)) / "train/labels.json"
    (content := json.loads(path.read_text()))["annotations"][1]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    assert boxes_of(tmp_path / "c").are_crowds.tolist() == [False, True, False]


def test_files_beside_the_pictures_of_class_folders_are_boxes_only_for_a_detector(tmp_path):
    for name, (picture, objects) in zip(("mask", "no_mask", "other"), scenes(3), strict=True):
        write(tmp_path / name / f"{name}.png", picture)
        write(tmp_path / name / f"{name}.xml", as_voc(objects))
    assert boxes_of(Data.open(tmp_path)).whole().tolist() == ["mask", "no_mask", "other"]
    assert len(boxes_of(tmp_path).boxes) == 4


@pytest.mark.parametrize(
    ("folders", "counts"),
    [
        (["airport", "harbour", "train_station"], [3]),
        (["", "test"], [1, 1]),
        (["obj_train_data", "obj_valid_data"], [1, 1]),
        (["train", "train/more", "val", "test"], [2, 1]),
    ],
)
def test_folders_are_a_split_only_where_they_say_so(tmp_path, folders, counts):
    for row, (picture, objects) in enumerate(scenes(len(folders))):
        write(tmp_path / folders[row] / "0.png", picture)
        write(tmp_path / folders[row] / "0.xml", as_voc(objects))
    parts = filter(None, [data := opened(tmp_path), contents_of(data).validation])
    assert [len(boxes_of(part)) for part in parts] == counts


def test_yolos_yaml_states_the_split(tmp_path):
    for path in list(box_folder(tmp_path / "all", "yolo", (3, 2)).glob("*/*")):
        path.rename(path.with_name({"train": "day1", "val": "day2"}[path.name]))
    write(
        tmp_path / "all/data.yaml",
        "train: /home/x/images/day1\nval: [../images/day2]\nnames: [blue, red]",
    )
    write(tmp_path / "all/another.yaml", "train: images/day2\nval: images/day1\nnames: [cat, dog]")
    for name, count in ("", 2), ("data.yaml", 2), ("another.yaml", 3):
        assert len(boxes_of(contents_of(opened(tmp_path / "all" / name)).validation)) == count


def test_vocs_masks_do_not_hide_its_boxes(tmp_path):
    for folder in "SegmentationClass", "SegmentationObject":
        write(
            box_folder(tmp_path, counts=(2, 1)) / folder / "t00.png", np.zeros((48, 64), np.uint8)
        )
    assert len(boxes_of(tmp_path).boxes) == 3

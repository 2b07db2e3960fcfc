"""Pascal VOC, YOLO and COCO, in the folder layouts that labelling tools export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.builders.task_datasets import (
    OBJECT_CLASSES,
    SCENE_SIZE,
    generate_scenes,
    to_coco_json,
    to_voc_xml,
    write_detection_dataset,
    write_file,
)
from tests.builders.task_models import make_ssd
from tests.data.image.test_boxes import get_box_column, open_for_detection
from tests.support import Recorder, require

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
    write_file(tmp_path / "y/data.yaml", "names: [blue]")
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


def count_images(path):
    """Return the number of training images and of validation images."""
    data = open_for_detection(path)
    return len(get_box_column(data)), len(get_box_column(data.validation)) if data.validation else 0


def write_coco_files(root, validation_name="val"):
    """Write three training images and two others to one folder, with a JSON file for each split."""
    scenes = {f"{row}.png": scene for row, scene in enumerate(generate_scenes(5))}
    for name, (image, _) in scenes.items():
        write_file(root / "images" / name, image)
    for split, names in ("train", list(scenes)[:3]), (validation_name, list(scenes)[3:]):
        write_file(root / f"{split}.json", to_coco_json({name: scenes[name][1] for name in names}))
    return root


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("kept_share", [0, 0.1, 0.5, 0.99])
def test_a_cut_off_coco_file_is_refused_by_name(tmp_path, split, kept_share):
    path = write_coco_files(tmp_path) / f"{split}.json"
    text = path.read_text()
    path.write_text(text[: int(kept_share * len(text))])
    with pytest.raises(DataError, match=f"{split}.json, line 1 is not JSON"):
        count_images(tmp_path)


def test_a_syntax_error_in_a_coco_file_is_reported_with_its_line(tmp_path):
    path = write_coco_files(tmp_path) / "train.json"
    lines = json.dumps(json.loads(path.read_text()), indent=1).splitlines()
    lines[19] = "oops"
    path.write_text("\n".join(lines))
    with pytest.raises(DataError, match=r"train.json, line 20 is not JSON"):
        count_images(tmp_path)


@pytest.mark.parametrize("key", ["images", "annotations", "categories"])
def test_a_coco_split_that_lacks_a_list_is_refused(tmp_path, key):
    path = write_coco_files(tmp_path) / "train.json"
    path.write_text(path.read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(DataError, match=r"train.json|has no box"):
        count_images(tmp_path)


@pytest.mark.parametrize("name", ["dev", "eval", "valid", "instances_dev2020"])
def test_a_coco_file_is_held_out_under_any_name_for_validation(tmp_path, name):
    assert count_images(write_coco_files(tmp_path, name)) == (3, 2)


@pytest.mark.parametrize("layout", ["roboflow voc", "roboflow yolo", "roboflow coco"])
def test_a_dev_folder_is_held_out(tmp_path, layout):
    (folder,) = write_detection_dataset(tmp_path, layout, (3, 2)).glob("val*")
    folder.rename(tmp_path / "dev")
    assert count_images(tmp_path) == (3, 2)


def write_yolo_dataset(root, counts=(3, 2), config="names: [blue, red]"):
    write_detection_dataset(root, "yolo", counts)
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\n{config}")
    return root


@pytest.mark.parametrize("name", ["", "data.yaml"])
@pytest.mark.parametrize(
    ("missing", "message"),
    [("labels/val", "none of the 2 validation images"), ("images/val", "has `val: images/val`")],
)
def test_a_declared_validation_split_must_exist(tmp_path, name, missing, message):
    shutil.rmtree(write_yolo_dataset(tmp_path) / missing)
    with pytest.raises(DataError, match=message):
        count_images(tmp_path / name)


@pytest.mark.parametrize("name", ["", "data.yaml"])
@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("opened", ["sets", "."])
def test_the_path_in_a_yolo_yaml_chooses_among_siblings(
    tmp_path, monkeypatch, name, is_absolute, opened
):
    root = tmp_path / "sets"
    write_yolo_dataset(root / "a", (3, 2)).joinpath("data.yaml").unlink()
    config = write_yolo_dataset(root / "b", (5, 1)) / "data.yaml"
    path = root / "b" if is_absolute else "b"
    write_file(root / "data.yaml", f"path: {path}\n{config.read_text()}")
    config.unlink()
    monkeypatch.chdir(root if opened == "." else tmp_path)
    assert count_images(Path(opened, name)) == (5, 1)


@pytest.mark.parametrize(
    "config",
    [
        "path: ../tubes\ntrain: images/train\nval: images/val",
        "train: ../tubes/images/train\nval: ../tubes/images/val",
        "path: /content/tubes\ntrain: images/train\nval: images/val",
    ],
)
@pytest.mark.parametrize("opened", ["configs/mine.yaml", "mine.yaml"])
def test_a_yolo_yaml_may_lie_outside_its_data(tmp_path, monkeypatch, config, opened):
    write_yolo_dataset(tmp_path / "tubes")
    path = write_file(tmp_path / "configs/mine.yaml", f"{config}\nnames: [cat, dog]")
    monkeypatch.chdir(path.parent if opened == path.name else tmp_path)
    assert count_images(opened) == (3, 2)
    assert get_box_column(opened).classes == ["cat", "dog"]


def test_a_folder_whose_yaml_points_to_another_dataset_is_refused(tmp_path):
    write_yolo_dataset(tmp_path / "original", (5, 1))
    write_yolo_dataset(tmp_path / "copy", config="path: ../original\nnames: [blue, red]")
    assert count_images(tmp_path / "copy/data.yaml") == (5, 1)
    with pytest.raises(DataError, match=r"`path: ../original`, which is outside"):
        count_images(tmp_path / "copy")


@pytest.mark.parametrize("name", ["", "data.yaml"])
def test_a_yolo_yaml_without_names_gives_the_splits_and_the_class_count(tmp_path, name):
    write_yolo_dataset(tmp_path)
    write_file(tmp_path / "data.yaml", "train: images/val\nval: images/train\nnc: 3")
    assert count_images(tmp_path / name) == (2, 3)
    assert get_box_column(tmp_path / name).classes == ["0", "1", "2"]


@pytest.mark.parametrize("name", ["", "data.yaml"])
def test_a_stray_voc_file_does_not_replace_the_yolo_labels(tmp_path, name):
    write_file(write_yolo_dataset(tmp_path) / "images/train/t00.xml", to_voc_xml([(1, 1, 1, 9, 9)]))
    assert count_images(tmp_path / name) == (3, 2)
    assert get_box_column(tmp_path / name).format_name == "YOLO"


@pytest.mark.parametrize(("layout", "empty"), [("voc", to_voc_xml([])), ("yolo", "")])
def test_only_an_empty_annotation_means_that_an_image_has_no_objects(tmp_path, layout, empty):
    write_detection_dataset(tmp_path, layout, (4,))
    _, second, *others = sorted(p for p in tmp_path.rglob("t0?.*") if p.suffix != ".png")
    for path in others:
        path.unlink()
    second.write_text(empty)
    assert get_box_column(tmp_path).starts.tolist() == [0, 1, 1]
    (left_out,) = open_for_detection(tmp_path).contents.get().left_out
    assert [path.name for path in left_out.files] == ["t02.png", "t03.png"]


@pytest.mark.parametrize("layout", ["voc", "coco"])
@pytest.mark.parametrize("size", [(32, 24), (128, 96), (40, 40)])
def test_boxes_are_scaled_by_the_size_in_their_annotation(tmp_path, layout, size):
    image, objects = next(generate_scenes(1))
    write_file(tmp_path / "a.png", require("PIL.Image").fromarray(image).resize(size))
    if layout == "voc":
        write_file(tmp_path / "a.xml", to_voc_xml(objects))
    else:
        content = json.loads(to_coco_json({"a.png": objects}))
        content["images"][0] |= dict(zip(("width", "height"), SCENE_SIZE, strict=True))
        write_file(tmp_path / "a.json", json.dumps(content))
    assert_boxes_equal(get_box_column(tmp_path), objects)


def test_only_a_yaml_tells_keypoints_from_a_polygon(tmp_path):
    write_file(tmp_path / "a.png", next(generate_scenes(1))[0])
    write_file(tmp_path / "a.txt", "0 0.7 0.7 0.2 0.2 0.65 0.65 0.75 0.75")
    with pytest.raises(DataError, match=r"a.txt, line 1 .* a polygon or a box with keypoints"):
        get_box_column(tmp_path)
    write_file(tmp_path / "data.yaml", "names: [a]\nkpt_shape: [2, 2]")
    np.testing.assert_allclose(get_box_column(tmp_path).boxes, [[0.6, 0.6, 0.8, 0.8]])
    write_file(tmp_path / "data.yaml", "names: [a]")
    np.testing.assert_allclose(get_box_column(tmp_path).boxes, [[0.2, 0.2, 0.75, 0.75]])


def test_polygons_of_different_lengths_need_no_yaml(tmp_path):
    write_file(tmp_path / "a.png", next(generate_scenes(1))[0])
    write_file(tmp_path / "a.txt", "0 .1 .2 .5 .3 .4 .9\n0 .1 .1 .2 .1 .2 .2 .1 .2")
    expected = [[0.2, 0.1, 0.9, 0.5], [0.1, 0.1, 0.2, 0.2]]
    np.testing.assert_allclose(get_box_column(tmp_path).boxes, expected)


def test_coco_may_have_huge_ids_and_fractional_boxes(tmp_path):
    write_file(tmp_path / "a.png", next(generate_scenes(1))[0])
    objects = [(1, 2.5, 3.25, 20.5, 30.75)]
    content = json.loads(to_coco_json({"a.png": objects}))
    content["images"][0]["id"] = content["annotations"][0]["image_id"] = 2**100
    write_file(tmp_path / "a.json", json.dumps(content))
    assert_boxes_equal(get_box_column(tmp_path), objects)


def test_a_relative_path_in_a_yaml_never_stands_for_another_folder(tmp_path):
    write_yolo_dataset(tmp_path)
    write_file(tmp_path / "data.yaml", "train: images/train\nval: holdout/images/train\nnc: 2")
    with pytest.raises(DataError, match="has `val: holdout/images/train`"):
        count_images(tmp_path)


@pytest.mark.parametrize("name", ["", "data.yaml"])
def test_paths_from_another_machine_are_named_with_their_stand_ins(tmp_path, name):
    write_yolo_dataset(tmp_path)
    config = "path: /content/shapes\ntrain: C:\\shapes\\images\\train\nval: images/val\nnc: 2"
    write_file(tmp_path / "data.yaml", config)
    recorder = Recorder()
    history = make_ssd().fit(tmp_path / name, Settings(num_classes="auto", epochs=0), recorder)
    assert (history.info.samples, history.info.validation_samples) == (3, 2)
    assert recorder.said(f"`path: /content/shapes`, which does not exist; {tmp_path} is read")
    assert recorder.said(f"{tmp_path / 'images/train'} is read")


def test_a_coco_file_accounts_for_the_images_beside_it(tmp_path):
    data = Data.open(write_coco_files(tmp_path) / "train.json", exclude="0.png")
    recorder = Recorder()
    history = make_ssd().fit(data, Settings(num_classes="auto", epochs=0), recorder)
    assert history.info.samples == 2
    assert recorder.said("0.png): excluded")
    assert recorder.said("4.png): not in train.json")

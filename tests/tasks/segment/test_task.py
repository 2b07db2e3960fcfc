"""Training segmenters of each output layout, and the class names and colours that they store."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onert_train import Data, Settings, SettingsError, load
from tests.builders.task_datasets import (
    draw_mask,
    generate_scenes,
    write_file,
    write_segmentation_dataset,
)
from tests.builders.task_models import make_segmenter
from tests.support import Recorder, run_litert
from tests.tasks.segment.helpers import MASK_ENCODINGS, make_true_masks, read_batch, resize_nearest

SETTINGS = Settings(num_classes="auto", epochs=25, learning_rate=0.02, batch_size=4, augment=False)
SEGMENTERS = {
    "logits": make_segmenter,
    "softmax": partial(make_segmenter, output_op="SOFTMAX"),
    "argmax": partial(make_segmenter, output_op="ARG_MAX"),
    "smaller output": partial(make_segmenter, output_size=24),
    "channels first": partial(make_segmenter, channels_first=True),
    "one channel, transposed": partial(make_segmenter, 1, "LOGISTIC", is_transposed=True),
}


def compute_iou(a, b):
    return np.sum(a & b) / np.sum(a | b)


@pytest.mark.parametrize("name", SEGMENTERS)
def test_segmenter_learns_and_iou_matches_litert(tmp_path, name):
    model = SEGMENTERS[name]()
    folder = write_segmentation_dataset(tmp_path)
    history = model.fit(folder, SETTINGS)
    model = load(model.to_bytes())

    images, _ = read_batch(folder, model, num_classes=None)
    predicted = run_litert(model.to_bytes(), [images])[0][:, 0]
    if name != "argmax":
        predicted = predicted.argmax(1 if name == "channels first" else -1)
    true_masks = make_true_masks(size=predicted.shape[1])
    ious = [compute_iou(predicted == i, true_masks == i) for i in range(3)]
    assert history.after.outputs[0].class_metrics["iou"] == pytest.approx(ious, abs=2e-3)
    assert history.after.metrics["mean_iou"] > 0.8

    masks = {region.label: region.mask for region in model.predict(folder / "images").answers[1]}
    assert np.mean(masks["class 2"] == (predicted[1] == 2)) > 0.999


def test_one_channel_head_is_kept_for_two_classes(tmp_path):
    recorder = Recorder()
    folder = write_segmentation_dataset(tmp_path, lambda mask: mask == 1)
    history = make_segmenter(1, "LOGISTIC").fit(folder, SETTINGS, recorder)
    assert recorder.said("its head stays")
    assert history.after.metrics["mean_iou"] > 0.85


@pytest.mark.parametrize("encoding", ["colour", "palette per file"])
def test_model_file_stores_the_colour_of_each_class(tmp_path, encoding):
    model = make_segmenter()
    folder = write_segmentation_dataset(tmp_path / "all", MASK_ENCODINGS["colour"])
    model.fit(Data.open(folder, labels=list("abc")), SETTINGS)
    model = load(model.to_bytes())

    image, objects = list(generate_scenes(3))[2]  # This scene lacks the blue class.
    write_file(tmp_path / "red/images/a.png", image)
    write_file(tmp_path / "red/masks/a.png", MASK_ENCODINGS[encoding](draw_mask(objects)))
    assert model.evaluate(tmp_path / "red").outputs[0].class_metrics["iou"][2] > 0.8


def test_labelmap_names_the_classes(tmp_path):
    labelmap = "# label:color_rgb\nground:0,0,0::\nsea:0,128,0::\nfire:128,0,0::"
    write_file(tmp_path / "labelmap.txt", labelmap)
    model = make_segmenter()
    model.fit(
        write_segmentation_dataset(tmp_path, MASK_ENCODINGS["colour"]), replace(SETTINGS, epochs=1)
    )
    assert load(model.to_bytes()).labels == ["ground", "sea", "fire"]


def test_array_targets_get_an_iou_when_the_task_is_set():
    x = np.stack([resize_nearest(image, 48) for image, _ in generate_scenes(12)])
    history = make_segmenter(3).fit(Data(x, make_true_masks()), Settings(task="segment", epochs=1))
    assert 0 < history.after.metrics["mean_iou"] < history.after.accuracy


def test_masks_are_refused_for_another_task(tmp_path):
    with pytest.raises(SettingsError, match="--task is regress, but the targets are for segment"):
        read_batch(write_segmentation_dataset(tmp_path), task="regress")

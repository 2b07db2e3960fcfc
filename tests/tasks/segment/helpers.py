"""Mask encodings, and access to the batches that a segmenter trains on."""

import numpy as np

from onert_train import Data, Settings
from onert_train.data.feed import BatchIndex
from onert_train.tasks.selection import make_context
from onert_train.training.setup import prepare_run
from tests.builders.task_datasets import draw_mask, generate_scenes
from tests.builders.task_models import make_segmenter
from tests.support import require, state_of

Image = require("PIL.Image")
MASK_COLOURS = np.uint8([[0, 0, 0], [0, 128, 0], [128, 0, 0]])
MASK_GREYS = np.uint8([0, 128, 255])


def to_palette_image(mask):
    image = Image.fromarray(mask)
    image.putpalette(MASK_COLOURS[::-1].ravel().tolist())
    return image


MASK_ENCODINGS = {
    "index": lambda mask: mask,
    "16 bits": lambda mask: mask.astype(np.uint16),
    "palette": to_palette_image,
    "grey": lambda mask: MASK_GREYS[mask],
    "grey as RGB": lambda mask: MASK_GREYS[mask][..., None].repeat(3, 2),
    "grey in a palette": lambda mask: Image.fromarray(MASK_GREYS[mask]).convert("P"),
    "colour": lambda mask: MASK_COLOURS[mask],
    "palette per file": lambda mask: Image.fromarray(MASK_COLOURS[mask]).quantize(3),
}


def resize_nearest(array, size):
    return np.asarray(Image.fromarray(array).resize((size, size), Image.Resampling.NEAREST))


def make_true_masks(count=12, size=48):
    return np.stack(
        [resize_nearest(draw_mask(objects), size) for _, objects in generate_scenes(count)]
    )


def read_batch(folder, model=None, batch=None, num_classes="auto", **settings):
    """Return the images and masks that training would read: all of them, unless `batch` is set."""
    settings = Settings(num_classes=num_classes, **settings)
    data = folder if isinstance(folder, Data) else Data.open(folder)
    context = make_context(state_of(model or make_segmenter()), data, settings)
    sampler = prepare_run(context).training
    return [feed.read(batch or BatchIndex(sampler.rows)) for feed in sampler.feeds.values()]

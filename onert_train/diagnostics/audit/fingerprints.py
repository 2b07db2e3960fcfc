"""Fingerprints: short vectors that describe samples without a model, and survive small edits.

A model's features can change much with blur, noise or a typing error, and a fingerprint does not.
"""

import re
import zlib
from typing import Literal

import numpy as np

from ...data.audio.waveforms import AudioColumn
from ...data.feed import BatchIndex, Feed
from ...data.image.column import ImageColumn, find_image_layout
from ...data.sampler import Sampler
from ...kernels.arrays import Array
from .alignment import to_unit_length

MAX_WIDTH = 2048

THUMBNAIL_SIDE = 24
_TEXT_BUCKETS = 512
_TRIGRAM = 3
_AUDIO_RATE = 8000
_MAX_AUDIO_FRAMES = 30 * _AUDIO_RATE
_SPECTRUM_BANDS = 512
_SMOOTHING_BANDS = 9


SampleKind = Literal["numbers", "image", "other"]


def find_sample_kind(sampler: Sampler) -> SampleKind:
    """Return whether the fingerprints are the samples' own numbers, or thumbnails, or neither."""
    columns = [feed.column for feed in sampler.inputs if not feed.is_constant]
    if len(columns) == 1 and isinstance(columns[0], ImageColumn):
        return "image"
    if all(column.has_values and not column.texts for column in columns):
        return "numbers"
    return "other"


def compute_fingerprints(sampler: Sampler, batch: BatchIndex) -> Array:
    """Return a row for each sample of a batch. Equal samples get equal rows."""
    feeds = [feed for feed in sampler.inputs if not feed.is_constant]
    rows = batch.rows.tolist()
    if texts := next((feed.column.texts for feed in feeds if feed.column.texts), None):
        return to_unit_length(np.stack([_count_trigrams(texts[row]) for row in rows]))
    return fold_columns(np.hstack([_fingerprint_feed(feed, batch) for feed in feeds]))


def _fingerprint_feed(feed: Feed, batch: BatchIndex) -> Array:
    column = feed.column
    if isinstance(column, AudioColumn):
        spectra = [_compute_fine_spectrum(column, row) for row in batch.rows.tolist()]
        return to_unit_length(np.stack(spectra))
    values = feed.read(batch).astype(np.float32, copy=False)
    if isinstance(column, ImageColumn):
        return _compute_thumbnails(values)
    return values.reshape(len(values), -1)


def _compute_thumbnails(images: Array) -> Array:
    """Return the pixels of a small grey copy of each image."""
    layout = find_image_layout(images.shape[1:])
    assert layout is not None
    shape, is_channels_first = layout
    # Unequal weights keep images apart that differ only in colour.
    weights = np.linspace(1, 2, shape[2], dtype=np.float32)
    if is_channels_first:
        images = np.moveaxis(images, 1, -1)
    grey = images.reshape(-1, *shape) @ weights
    thumbnails = _make_pooling_matrix(shape[0]) @ grey @ _make_pooling_matrix(shape[1]).T
    return np.asarray(thumbnails.reshape(len(images), -1))


def _make_pooling_matrix(size: int) -> Array:
    """Return the matrix that averages `size` pixels into those of a thumbnail, by triangles."""
    centres = (np.arange(THUMBNAIL_SIDE) + 0.5) * size / THUMBNAIL_SIDE - 0.5
    radius = max(2 * size / THUMBNAIL_SIDE, 1)  # The blur hides how an image was resampled.
    weights = np.maximum(radius - abs(np.arange(size) - centres[:, None]), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _count_trigrams(text: str) -> Array:
    """Hash the triples of characters, ignoring letter case, punctuation and spacing."""
    words = re.findall(r"\w+", text.casefold()) or [text]
    padded = f" {' '.join(words)} "
    trigrams = (padded[start : start + _TRIGRAM] for start in range(len(padded) - 1))
    hashes = np.array([zlib.crc32(trigram.encode(errors="replace")) for trigram in trigrams])
    signs = np.where(hashes >> 31, -1, 1)
    return np.bincount(hashes % _TEXT_BUCKETS, signs, _TEXT_BUCKETS)


def _compute_fine_spectrum(column: AudioColumn, row: int) -> Array:
    """Return the detail of a clip's spectrum, which ignores its level and its position in time."""
    waveform = np.zeros(0, np.float32)
    for chunk in column.decode(row, _AUDIO_RATE, 1):
        waveform = np.r_[waveform, chunk[:, 0]]
        if len(waveform) >= _MAX_AUDIO_FRAMES:
            break
    length = 2 * _SPECTRUM_BANDS * -(-len(waveform) // (2 * _SPECTRUM_BANDS))
    power = abs(np.fft.rfft(waveform, length)[1:]) ** 2
    # The root keeps quiet bands, which noise would change, from counting as much as loud ones.
    bands = power.reshape(_SPECTRUM_BANDS, -1).mean(axis=1) ** 0.25
    smooth = np.convolve(
        np.pad(bands, _SMOOTHING_BANDS // 2, "edge"), np.ones(_SMOOTHING_BANDS), "valid"
    )
    return np.asarray(bands - smooth / _SMOOTHING_BANDS)


def fold_columns(rows: Array) -> Array:
    """Return rows of at most `MAX_WIDTH` values, with about the same distances between them.

    This is a count sketch (Charikar et al. 2002): columns are added up with random signs.
    """
    if rows.shape[1] <= MAX_WIDTH:
        return rows
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), rows.shape[1])
    padded = np.pad(rows * signs, [(0, 0), (0, -rows.shape[1] % MAX_WIDTH)])
    return np.asarray(padded.reshape(len(rows), -1, MAX_WIDTH).sum(axis=1))

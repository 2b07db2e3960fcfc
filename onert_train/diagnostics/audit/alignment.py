"""Compares two thumbnails after undoing any mirroring, slight crop, shift or rotation.

The alignment is Lucas and Kanade's, in the inverse compositional form (Baker and Matthews 2004).
"""

import numpy as np

from ...kernels.arrays import Array, blocks

_ITERATIONS = 7
_MARGIN = 2  # Pixels at each border, which the other image may lack.
_DAMPING = 1e-3
_BLOCK_PAIRS = 128


def measure_aligned_distances(thumbnails: Array, pairs: Array) -> Array:
    """Return how much the edges of each pair differ once they are aligned, from 0 to 2.

    `thumbnails` is [samples, side, side], and `pairs` holds indices as [pairs, 2].
    """
    distances = np.zeros(len(pairs), np.float32)
    for block in blocks(len(pairs), _BLOCK_PAIRS):
        first = thumbnails[pairs[block, 0]]
        second = thumbnails[pairs[block, 1]]
        edges = _compute_edges(_crop(first))
        differences = [
            edges - _compute_edges(aligned)
            for candidate in (second, second[:, :, ::-1])
            for aligned in (_crop(candidate), _align(candidate, first))
        ]
        distances[block] = np.linalg.norm(differences, axis=2).min(axis=0)
    return distances


def compute_outlines(thumbnails: Array) -> Array:
    """Return coarse edges, which are the same for an image and its mirror image."""
    count, side, _ = thumbnails.shape
    halved = thumbnails.reshape(count, side // 2, 2, side // 2, 2).sum(axis=(2, 4))
    return _compute_edges(halved + halved[:, :, ::-1])


def _compute_edges(images: Array) -> Array:
    """Return the gradients of each image as a row of length 1, which ignores its brightness."""
    gradients = [np.diff(images, axis=axis).reshape(len(images), -1) for axis in (1, 2)]
    return to_unit_length(np.hstack(gradients))


def to_unit_length(rows: Array) -> Array:
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 0, norms, 1), np.float32)


def _crop(images: Array) -> Array:
    return images[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


def _standardize(rows: Array) -> Array:
    return to_unit_length(rows - rows.mean(axis=1, keepdims=True))


def _align(images: Array, templates: Array) -> Array:
    """Return the affine transform of each image that looks most like its cropped template."""
    count, side, _ = images.shape
    inner = side - 2 * _MARGIN
    centre = (side - 1) / 2
    offsets = np.indices((inner, inner), np.float32).reshape(2, -1) + _MARGIN - centre
    points = np.vstack([offsets, np.ones((1, inner * inner), np.float32)])
    target = _standardize(_crop(templates).reshape(count, -1))
    slopes = np.stack(np.gradient(target.reshape(count, inner, inner), axis=(1, 2)), axis=1)
    jacobian = (slopes.reshape(count, 2, 1, -1) * points).reshape(count, 6, -1)
    hessian = jacobian @ jacobian.transpose(0, 2, 1) + _DAMPING * np.eye(6, dtype=np.float32)
    solver = np.linalg.inv(hessian) @ jacobian
    warps = np.tile(np.eye(3, dtype=np.float32), (count, 1, 1))
    for _ in range(_ITERATIONS):
        warped = _sample(images, warps[:, :2] @ points + centre)
        step = (solver @ (_standardize(warped) - target)[..., None]).reshape(count, 2, 3)
        warps -= warps[:, :, :2] @ step  # The first-order inverse of the step.
    return _sample(images, warps[:, :2] @ points + centre).reshape(count, inner, inner)


def _sample(images: Array, positions: Array) -> Array:
    """Interpolate each image at its positions, which are [images, row and column, points]."""
    count, side, _ = images.shape
    positions = positions.clip(0, side - 1.001)
    corners = np.floor(positions)
    down, right = (positions - corners).transpose(1, 0, 2)
    starts = np.arange(count)[:, None] * side * side
    index = starts + (corners[:, 0] * side + corners[:, 1]).astype(np.intp)
    flat = images.ravel()
    top = flat[index] * (1 - right) + flat[index + 1] * right
    bottom = flat[index + side] * (1 - right) + flat[index + side + 1] * right
    return np.asarray(top * (1 - down) + bottom * down)

"""Anomaly labels: optional targets that say which samples are normal."""

import math

import numpy as np

from ...data.columns import Column
from ...data.labels import encode_labels, find_class_names
from ...kernels.arrays import Array

UNLABELLED = -1
NORMAL = 0
ANOMALY = 1  # In a dataset that also has normal samples. It does not count for the loss.
ANOMALY_WITHOUT_NORMALS = 2  # In a dataset of anomalies only. It counts, as nothing else would.

_NORMAL_CLASS_NAMES = ("normal", "good", "ok", "healthy", "nominal", "0")


def read_anomaly_flags(column: Column) -> Array | None:
    """Return whether each sample is an anomaly, or None if the targets do not say.

    The targets must be 0 for normal and 1 for an anomaly, or class names with one such as "normal".
    """
    if math.prod(column.shape[1:]) != 1 or not column.has_values:
        return None
    if names := find_class_names(column):
        is_normal_class = np.array([name.casefold() in _NORMAL_CLASS_NAMES for name in names])
        if not is_normal_class.any():
            return None
        return ~is_normal_class[encode_labels(column, names).read_all()].ravel()
    values = encode_labels(column, ()).read_all()
    if not np.isin(values, (NORMAL, ANOMALY)).all():
        return None
    return values.ravel().astype(bool)


def make_anomaly_labels(column: Column | None, sample_count: int) -> Array:
    """Return one of this module's four labels for each sample, as float32."""
    is_anomaly = None if column is None else read_anomaly_flags(column)
    if is_anomaly is None:
        return np.full(sample_count, UNLABELLED, np.float32)
    anomaly_label = ANOMALY_WITHOUT_NORMALS if is_anomaly.all() else ANOMALY
    return np.where(is_anomaly, anomaly_label, NORMAL).astype(np.float32)


def are_anomalies(labels: Array) -> Array:
    return np.isin(labels, (ANOMALY, ANOMALY_WITHOUT_NORMALS))

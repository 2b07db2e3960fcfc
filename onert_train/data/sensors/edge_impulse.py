"""Reads a recording in Edge Impulse's data acquisition format, which is JSON or CBOR."""

import json
from pathlib import Path

import numpy as np

from ...errors import DataError, import_extra
from ..columns import translate_read_errors
from ..text_files import read_beginning, read_text
from .recording import Recording


def is_edge_impulse_recording(path: Path) -> bool:
    if path.suffix.lower() == ".json":
        beginning = read_beginning(path)
        return (
            '"payload"' in beginning and '"protected"' in beginning
        ) or '"interval_ms"' in beginning
    return path.suffix.lower() == ".cbor"


def read_edge_impulse_recording(path: Path) -> Recording:
    """Return the file's readings, with times in milliseconds and without a label."""
    errors: tuple[type[Exception], ...] = (KeyError, TypeError, ValueError, RecursionError)
    try:
        if path.suffix.lower() == ".cbor":
            cbor2 = import_extra("cbor2", "sensors", "Reading CBOR")
            errors += (cbor2.CBORError,)
            with translate_read_errors(path):
                payload = cbor2.loads(path.read_bytes())["payload"]
        else:
            payload = json.loads(read_text(path))["payload"]
        names = tuple(str(sensor["name"]) for sensor in payload["sensors"])
        values = np.asarray_chkfinite(payload["values"], np.float32)
        values = values.reshape(len(values), len(names))
        times = np.arange(len(values)) * float(payload["interval_ms"])
    except errors as error:
        raise DataError(f"{path} is not a recording from Edge Impulse ({error!r})") from None
    if not values.size:
        raise DataError(f"{path} has no readings")
    return Recording(path, values, names, times)

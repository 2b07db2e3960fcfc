"""Saves and loads a language model's LoRA adapters as a safetensors file, without the base model.

An adapter is the factors `up` and `down`, and perhaps a `sketch`: statistics of the layer's inputs,
for rounding the merged weights. docs/reference/file-formats.md describes the format.
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ModelError, SettingsError, WriteError, import_extra
from ...files import PathLike, write_file
from ...graph.ir import Tensor
from ...graph.ops.lora import LoRAFactors
from ...state import ModelState
from ..trainable import TrainableGraph
from .merging import merge_adapters, with_merged_weights

FORMAT_VERSION = "1"
_ARRAY_NAMES = ("up", "down", "sketch")  # What the file calls each field of `LoRAFactors`.
_METADATA_KEY = "onert_train_adapter"


def require_only_adapters(trainable: TrainableGraph) -> None:
    """Check, before training, that an adapter file will be able to hold all that is trained."""
    _import_safetensors("safetensors")
    if any(parameter.tensor not in trainable.deferred_merges for parameter in trainable.parameters):
        raise SettingsError(
            "--save-adapter needs a language model with float activations, and a --lora-rank above "
            "0 and below the sizes of its matrices"
        )


def save_adapter(state: ModelState, path: PathLike) -> None:
    """Write the adapters trained since the model was loaded. Nothing else may have changed."""
    adapters = state.adapters
    changed = set(state.changed_tensors())
    if not adapters or changed - adapters.keys() or state.master_weights:
        cause = "more than adapters has changed" if changed else "no adapter has been trained"
        raise WriteError(
            f"cannot write {path}: {cause} since {state.name} was read. "
            "Only LoRA on a language model gives an adapter"
        )
    arrays = {
        f"{index}.{stored_name}": np.ascontiguousarray(array)
        for index, factors in adapters.items()
        for stored_name, array in zip(_ARRAY_NAMES, factors, strict=True)
        if array is not None
    }
    metadata = {
        "format": FORMAT_VERSION,
        "base": Path(state.name).name,
        "base_sha256": _base_digest(state),
    }
    safetensors = _import_safetensors("safetensors.numpy")
    write_file(path, [safetensors.save(arrays, {_METADATA_KEY: json.dumps(metadata)})])


def with_adapter(state: ModelState, path: PathLike) -> ModelState:
    """Return the model with the adapters in this file merged into its weights."""
    safetensors = _import_safetensors("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            _check_metadata(metadata, state, path)
            adapters = _read_adapters(file)
        for index, factors in adapters.items():
            if not _fits_tensor(factors, state.graph.tensors[index]):
                raise ValueError(f"its arrays for tensor {index} do not fit")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ModelError(f"{path} is damaged, or is not an adapter file ({error})") from None
    return with_merged_weights(state, merge_adapters(state, adapters))


def _import_safetensors(module: str) -> Any:
    return import_extra(module, "text", "An adapter's file")


def _base_digest(state: ModelState) -> str:
    """Return the hash of the unchanged model.

    It leaves out any .litertlm bundle around the model, so a bundle and its bare file take the same
    adapters.
    """
    return replace(state, graph=state.file.graph).digest()


def _check_metadata(metadata: dict[str, str], state: ModelState, path: PathLike) -> None:
    """Raise `ModelError` unless the metadata is that of an adapter for exactly this model."""
    if not metadata:
        raise ModelError(f"{path} is not an adapter that onert-train has written")
    if metadata["format"] != FORMAT_VERSION:
        raise ModelError(f"{path} has format {metadata['format']}; upgrade onert-train")
    if metadata["base_sha256"] != state.digest():
        raise ModelError(
            f"{path} was trained on another model, {metadata['base']}, "
            f"and not on {state.name} as it is now"
        )


def _read_adapters(file: Any) -> dict[int, LoRAFactors]:
    """Read the arrays of an open safetensors file, named like `12.up`, grouped by tensor index."""
    arrays = defaultdict[int, dict[str, np.ndarray]](dict)
    for name in file.keys():  # noqa: SIM118 - the file is not a dictionary
        index, part = name.split(".")
        field = LoRAFactors._fields[_ARRAY_NAMES.index(part)]
        arrays[int(index)][field] = file.get_tensor(name)
    if not arrays:
        raise ValueError("it has no arrays")
    return {index: LoRAFactors(**arrays[index]) for index in sorted(arrays)}


def _fits_tensor(factors: LoRAFactors, tensor: Tensor) -> bool:
    """Return whether the factors are finite float matrices of the right shapes for the tensor."""
    up, down, sketch = factors
    arrays = [array for array in factors if array is not None]
    return bool(
        all(a.dtype.kind == "f" and a.ndim == 2 and np.isfinite(a).all() for a in arrays)
        and tensor.data is not None
        and (len(up), down.shape[1]) == tensor.shape
        and up.shape[1] == len(down)
        and (sketch is None or (sketch.shape[1] == down.shape[1] and sketch[0].all()))
    )

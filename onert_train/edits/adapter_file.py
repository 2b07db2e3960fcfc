"""A language model's adapters alone, as safetensors. docs/formats.md has the format."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import ModelError, SettingsError, WriteError, import_extra
from ..files import PathLike, write_file
from ..graph.ops.adapters import Factors
from ..state import ModelState
from .merging import merge, with_merged
from .trainable import Trainable

FORMAT = "1"
_KEY = "onert_train_adapter"


def _base_digest(state: ModelState) -> str:
    """Of the model alone, so that a bundle and its bare file take the same adapters."""
    return replace(state, graph=state.file.graph).digest()


def require_only_adapters(trainable: Trainable) -> None:
    import_extra("safetensors", "text", "An adapter's file")
    if {parameter.tensor for parameter in trainable.parameters}.difference(trainable.late):
        raise SettingsError(
            "--save-adapter needs a language model with float activations, and a --lora-rank above "
            "0 and below the sizes of its matrices"
        )


def save_adapter(state: ModelState, path: PathLike) -> None:
    changed, adapters = set(state.changed_tensors()), state.adapters
    if not adapters or changed - adapters.keys() or state.masters:
        raise WriteError(
            f"cannot write {path}: "
            + ("more than adapters has changed" if changed else "no adapter has been trained")
            + f" since {state.name} was read. Only LoRA on a language model gives one"
        )
    arrays = {
        f"{index}.{part}": np.ascontiguousarray(array)
        for index, factors in adapters.items()
        for part, array in factors._asdict().items()
        if array is not None
    }
    stated = {"format": FORMAT, "base": Path(state.name).name, "base_sha256": _base_digest(state)}
    library = import_extra("safetensors.numpy", "text", "An adapter's file")
    write_file(path, [library.save(arrays, {_KEY: json.dumps(stated)})])


def with_adapter(state: ModelState, path: PathLike) -> ModelState:
    library = import_extra("safetensors", "text", "An adapter's file")
    try:
        with library.safe_open(path, "numpy") as file:
            if not (stated := json.loads((file.metadata() or {}).get(_KEY, "{}"))):
                raise ModelError(f"{path} is no adapter that onert-train has written")
            if stated["format"] != FORMAT:
                raise ModelError(f"{path} has format {stated['format']}; upgrade onert-train")
            if stated["base_sha256"] != state.digest():
                raise ModelError(
                    f"{path} was trained on another model, {stated['base']}, "
                    f"and not on {state.name} as it is now"
                )
            parts = dict[int, dict[str, np.ndarray]]()
            for name in file.keys():  # noqa: SIM118 - it is no dictionary
                index, part = name.split(".")
                parts.setdefault(int(index), {})[part] = file.get_tensor(name)
        if not parts:
            raise ValueError("it has no arrays")
        factors = {
            index: _fitting(state, index, Factors(**own)) for index, own in sorted(parts.items())
        }
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except (library.SafetensorError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ModelError(f"{path} is damaged, or no adapter ({error})") from None
    return with_merged(state, merge(state, factors))


def _fitting(state: ModelState, index: int, factors: Factors) -> Factors:
    tensor, (up, down, sketch) = state.graph.tensors[index], factors
    arrays = [array for array in factors if array is not None]
    fits = (
        all(a.dtype.kind == "f" and a.ndim == 2 and np.isfinite(a).all() for a in arrays)
        and tensor.data is not None
        and (len(up), down.shape[1]) == tensor.shape
        and up.shape[1] == len(down)
        and (sketch is None or (sketch.shape[1] == down.shape[1] and sketch[0].all()))
    )
    if not fits:
        raise ValueError(f"its arrays for tensor {index} do not fit")
    return factors

"""The list of starter models, and `new`, which builds one of them."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal

from ..builder import GraphBuilder, build_state
from ..errors import ModelError, SettingsError
from ..files import PathLike
from ..kernels.arrays import Shape
from ..model import Model
from ..settings import MAX_INPUT_SIDE
from ..transforms.export import reload_as_saved
from . import minilm, mobilenet, untrained
from .base import WEIGHTS_FILE, Starter
from .hub import download_files

_MOBILENET_V2 = Starter(
    purpose="Images",
    build=mobilenet.build_mobilenet_v2,
    input_size=(224, 224),
    input_unit="height x width",
    min_input_size=(32, 32),
    max_input_size=(MAX_INPUT_SIDE, MAX_INPUT_SIDE),
    megabytes=13.3,
    repository="timm/mobilenetv2_100.ra_in1k",
    files=[WEIGHTS_FILE],
)
STARTERS = {
    "mobilenetv2": _MOBILENET_V2,
    "mobilenetv3-small": _MOBILENET_V2._replace(
        build=mobilenet.build_mobilenet_v3_small,
        megabytes=9.7,
        repository="timm/mobilenetv3_small_100.lamb_in1k",
    ),
    "minilm": Starter(
        purpose="English texts",
        build=minilm.build_minilm,
        input_size=(64,),
        input_unit="tokens",
        min_input_size=(4,),
        max_input_size=(512,),
        megabytes=85.8,
        repository="sentence-transformers/all-MiniLM-L6-v2",
        files=[WEIGHTS_FILE, minilm.TOKENIZER_FILE],
    ),
    "keywords": Starter(
        purpose="Spoken keywords",
        build=untrained.build_keyword_spotter,
        input_size=(untrained.SAMPLE_RATE,),
        input_unit="samples at 16 kHz",
        min_input_size=(untrained.SAMPLE_RATE // 10,),
        max_input_size=(untrained.SAMPLE_RATE * 60,),
        megabytes=0.38,
    ),
    "sensor": Starter(
        purpose="Sensor windows",
        build=untrained.build_sensor_classifier,
        input_size=(100, 6),
        input_unit="time steps x channels",
        min_input_size=(1, 1),
        max_input_size=(100_000, 1000),
        megabytes=0.03,
    ),
}


def new(
    name: str,
    *,
    format: Literal["tflite", "circle"] = "tflite",
    input_size: int | Sequence[int] | None = None,
    weights: PathLike | None = None,
) -> Model:
    """Return a starter model, such as "mobilenetv2", with its preprocessing stored in it.

    Pretrained weights come from the Hugging Face Hub, or from the folder `weights`.
    """
    starter = STARTERS.get(str(name).lower())
    if starter is None:
        raise SettingsError(f"there is no starter model '{name}'; they are {', '.join(STARTERS)}")
    if format not in ("tflite", "circle"):
        raise SettingsError(f"format must be tflite or circle, not {format}")
    size = _resolve_input_size(name, starter, input_size)
    files = {}
    if starter.repository:
        files = download_files(
            starter.repository, starter.files, Path(weights) if weights else None
        )
    elif weights:
        raise SettingsError(f"{name} is untrained, so it takes no --weights")
    builder = GraphBuilder()
    try:
        network = starter.build(builder, size, files)
    except KeyError as error:
        raise ModelError(
            f"{files[WEIGHTS_FILE]} lacks {error}, so it is not from {starter.repository}"
        ) from None
    state = build_state(builder.make_graph(network.output), format, name)
    return Model(
        reload_as_saved(state.with_metadata({}, {network.input: network.preprocessing}, {}))
    )


def _resolve_input_size(name: str, starter: Starter, given: int | Sequence[int] | None) -> Shape:
    """Return the input size. One number stands for all axes."""
    if given is None:
        return starter.input_size
    size = tuple(given) if isinstance(given, Sequence) else (given,)
    if len(size) == 1 and len(set(starter.input_size)) == 1:
        size *= len(starter.input_size)
    limits = zip(starter.min_input_size, size, starter.max_input_size, strict=False)
    fits = all(isinstance(n, Integral) and low <= n <= high for low, n, high in limits)
    if len(size) != len(starter.input_size) or not fits:
        raise SettingsError(
            f"--input-size of {name} is its {starter.input_unit}, from "
            f"{format_input_size(starter.min_input_size)} to "
            f"{format_input_size(starter.max_input_size)}, not {format_input_size(size)}"
        )
    return size


def format_input_size(size: Shape) -> str:
    return "x".join(map(str, size))

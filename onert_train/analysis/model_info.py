"""`ModelInfo`: what kind of model a file holds, worked out once."""

from collections.abc import Sequence
from functools import cached_property

from ..graph.decoder import has_kv_cache
from ..graph.ir import Tensor
from ..kernels.arrays import Shape
from ..state import ModelState
from .detectors import Detector
from .embeddings import find_sequence_logits
from .parameters import Parameter, classify_constants
from .ssd import match_metadata_anchors, match_ssd
from .yolo import match_yolo

_MAX_AUDIO_CHANNELS = 2


def find_detector(state: ModelState) -> Detector | None:
    """Return the model's detector structure, or None if it is not a detector of a known kind."""
    if len(state.graph.inputs) != 1 or state.report.list_unsupported(
        state.graph, state.graph.outputs
    ):
        return None
    return match_ssd(state) or match_metadata_anchors(state) or match_yolo(state)


class ModelInfo:
    """Facts about one state of a model. Each is computed when it is first read."""

    def __init__(self, state: ModelState) -> None:
        self.state = state

    @cached_property
    def detector(self) -> Detector | None:
        """How boxes and scores are decoded, if the model is an object detector."""
        return find_detector(self.state)

    @cached_property
    def parameters(self) -> Sequence[Parameter]:
        """The constants that could be trained."""
        return classify_constants(self.state.graph).parameters

    @cached_property
    def sequence_logits(self) -> int | None:
        """The output that has vocabulary logits for each input token, if there is one."""
        return find_sequence_logits(self.state)

    @property
    def is_language_model(self) -> bool:
        return has_kv_cache(self.state.graph) or self.sequence_logits is not None

    @property
    def input_sample_shape(self) -> Shape:
        """The shape of the first input without its batch axis. A 1-D shape is kept whole."""
        shape = self._first_input.shape
        return shape[1:] or shape

    @property
    def takes_tokens(self) -> bool:
        """Whether the first input looks like token ids: 32- or 64-bit integers, at most 2-D."""
        tensor = self._first_input
        return not tensor.is_real and tensor.dtype.itemsize > 2 and len(tensor.shape) <= 2

    @property
    def could_take_audio(self) -> bool:
        """Whether the first input has a front end, or the shape of a mono or stereo waveform."""
        if self.state.input_preprocessing(self.state.graph.inputs[0]).frontend:
            return True
        sizes = [size for size in self.input_sample_shape if size != 1]
        return len(sizes) < 2 or (len(sizes) == 2 and min(sizes) <= _MAX_AUDIO_CHANNELS)

    @property
    def _first_input(self) -> Tensor:
        graph = self.state.graph
        return graph.tensors[graph.inputs[0]]

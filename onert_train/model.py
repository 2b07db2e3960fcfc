"""`load`, `Model` and `Stepper`: the library as its users see it."""

import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from .calls import arguments, as_inputs
from .data.columns import silent
from .data.given import Data, Sources
from .edits import adapter_file, changes, export, pickling
from .edits.entering import View, entered, seen_as, signatures_of, view_of
from .edits.named_weights import named_weights, with_weights
from .edits.trainable import require_parameters
from .errors import DataError, Error, ModelError, SettingsError, WriteError
from .files import PathLike
from .kernels.arrays import Array, Shape
from .settings import Settings
from .state import ModelState
from .tasks.answers import Predictions
from .tasks.figures import Evaluation
from .tasks.language.generating import Prompt, Sampling, Speaker
from .training import evaluation, prediction
from .training.check import check_gradients, require_agreement
from .training.fit import Hooks, fit
from .training.learner import Learner
from .training.problem import pose
from .training.results import History, Observer
from .training.stepping import Steps, vet_for_steps


def load(path: PathLike | bytes | bytearray | memoryview | BinaryIO) -> "Model":
    """Reads and validates a circle file, a TFLite file, an nnpackage or a LiteRT-LM bundle.

    It takes a path, the file's bytes or an open binary file. None is needed afterwards.
    """
    source: Path | bytes
    if isinstance(path, str | os.PathLike):
        name, source = os.fspath(path), Path(path)
    else:
        name = str(getattr(path, "name", "the model"))
        if isinstance(path, io.TextIOBase):
            raise ModelError(f"{name} is open as text; open it with 'rb'")
        source = bytes(path if isinstance(path, bytes | bytearray | memoryview) else path.read())
        if not source:
            raise ModelError(f"{name}: there is nothing to read; an open file may stand at its end")
    return Model(ModelState.open(name, source))


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """An input or output as the file declares it. `real = scale * (stored - zero_point)`."""

    name: str
    shape: Shape
    signature: Shape  # The shape with -1 where a size is open.
    dtype: np.dtype[Any]
    quantization: tuple[float, int] | None  # The scale and the zero point.
    labels: Sequence[str] = ()


class Model:
    """A model file in memory. Get one from `load` or `GraphBuilder.build`."""

    def __init__(self, _state: ModelState) -> None:
        if not isinstance(_state, ModelState):
            raise ModelError("a Model comes from onert_train.load(path)")
        self._become(_state)

    def _become(self, state: ModelState | Callable[[], ModelState], author: object = None) -> None:
        """A function is called when the model is next read, so that a step costs no copy."""
        self._latest, self._author = state, author
        self._speakers: dict[object, Speaker] = {}  # The last one, while it is not speaking.

    @property
    def _state(self) -> ModelState:
        if not isinstance(self._latest, ModelState):
            self._latest = self._latest()
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        return pickling.as_plain(self._state)

    def __setstate__(self, plain: dict[str, Any]) -> None:
        self._become(pickling.from_plain(plain))

    def copy(self) -> "Model":
        """A model of its own. It costs nothing until one of the two changes."""
        return Model(self._state)

    @property
    def inputs(self) -> list[TensorInfo]:
        return [_describe(self._state, index) for index in self._state.graph.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        state = self._state
        return [replace(_describe(state, i), labels=state.labels(i)) for i in state.graph.outputs]

    @property
    def labels(self) -> list[str]:
        """The class names of the first output that has any."""
        return next((list(output.labels) for output in self.outputs if output.labels), [])

    @property
    def signatures(self) -> list[str]:
        """The names that `Settings.signature` can take."""
        return signatures_of(self._state.graph)

    def _entered(self, settings: Settings) -> ModelState:
        return entered(self._state, settings.signature, tuple(settings.state))

    def weights(self) -> dict[str, Array]:
        """Copies of all parameters, in float32 and by unique name."""
        return named_weights(self._state)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces these of the parameters. If one does not fit, none changes."""
        self._become(with_weights(self._state, weights))

    def replace_head(self, classes: int, *, seed: int = 0, loss_at: str | None = None) -> None:
        """Gives the model a fresh last layer with that many outputs."""
        self._become(changes.with_new_head(self._state, loss_at, classes, seed))

    def dequantize(self) -> None:
        """Makes this a plain float32 model."""
        self._become(changes.dequantized(self._state))

    def fit(
        self,
        data: Data | PathLike | None = None,
        settings: Settings | None = None,
        observer: Observer | None = None,
    ) -> History:
        """Trains, with a fresh optimizer. Without data it is a smoke run on synthetic samples."""
        return fit_model(self, *arguments("fit", data, settings, observer), Hooks())

    def stepper(
        self, settings: Settings | None = None, observer: Observer | None = None
    ) -> "Stepper":
        """For a training loop of your own. The observer gets its notes and steps."""
        return Stepper(self, *arguments("stepper", None, settings, observer)[1:])

    def evaluate(
        self,
        data: Data | PathLike,
        settings: Settings | None = None,
        observer: Observer | None = None,
        *,
        top_k: int = 5,
        mistakes: bool = False,
    ) -> Evaluation:
        """Loss and metrics of the model as `save` would write it, and on request its mistakes."""
        data, settings, observer = arguments("evaluate", data, settings, observer)
        return next(
            evaluation.evaluate(self._entered(settings), data, settings, observer, top_k, mistakes)
        )

    def predict(
        self,
        data: Data | Sources,
        settings: Settings | None = None,
        observer: Observer | None = None,
        *,
        min_score: float | None = None,
    ) -> Predictions:
        """One array per output, with the samples on axis 0. Quantized outputs are real values.

        The list also has the `samples` and `answers`, where a detector's reach `min_score` (0.3).
        """
        data = as_inputs(data)
        data, settings, observer = arguments("predict", data, settings, observer)
        return prediction.predict(self._entered(settings), data, settings, observer, min_score)

    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[False] = False, **options: Any
    ) -> str: ...

    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[True], **options: Any
    ) -> Iterator[str]: ...

    def generate(  # type: ignore[misc]
        self,
        prompt: Prompt,
        *,
        stream: bool = False,
        max_tokens: int = Sampling.max_tokens,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
        tokenizer: PathLike | None = None,
        settings: Settings | None = None,
    ) -> str | Iterator[str]:
        """A language model's answer to a text or a list of messages, or with `stream` its pieces.

        It is greedy unless `temperature`, `top_k` or `top_p` is given. A `raw` text is continued
        as it is, without the chat template.
        """
        sampling, settings = (
            Sampling(max_tokens, temperature, top_k, top_p, seed),
            settings or Settings(),
        )
        file, idle = Path(tokenizer) if tokenizer else None, self._speakers
        speaker = idle.pop((file, settings), None) or Speaker(
            self._entered(settings), file, settings
        )
        answer = speaker.answer(prompt, sampling, raw)

        def pieces() -> Iterator[str]:
            yield from answer
            idle.clear()
            idle[file, settings] = speaker

        return pieces() if stream else "".join(pieces())

    def save_adapter(self, path: PathLike) -> None:
        """Writes what LoRA has taught a language model since it was loaded, as safetensors."""
        adapter_file.save_adapter(self._state, path)

    def apply_adapter(self, path: PathLike) -> None:
        """Merges an adapter into the model that it was trained on. Any other is refused."""
        self._become(adapter_file.with_adapter(self._state, path))

    def check(self, data: Data | PathLike | None = None, settings: Settings | None = None) -> float:
        """Compares the gradient, through the loss, with finite differences on two samples.

        Returns the largest relative error, and raises an `Error` if that is above 1e-4.
        """
        data, settings, _ = arguments("check", data, settings, None)
        state = self._entered(settings)
        problem = pose(state, data, settings, silent)
        require_parameters(problem.trainable, state.name, settings.train_bias_only)
        return require_agreement(problem, check_gradients(problem, settings))

    def to_bytes(self) -> bytes:
        """The model file, as `save` writes it. Of an nnpackage, that is its model alone."""
        return b"".join(export.as_read(self._state))

    def save(self, path: PathLike) -> None:
        """Writes the model atomically, in the format and types that it was read in.

        A path that ends in `.zip` or a slash gets an nnpackage, and one in `.tflite` a bundle's
        model alone.
        """
        if not isinstance(path, str | os.PathLike):
            raise WriteError("save takes a path; for an open file, write `to_bytes()` to it")
        export.save(self._state, path)


def _describe(state: ModelState, index: int) -> TensorInfo:
    tensor, shape = state.graph.tensors[index], state.survey.shapes[index]
    grid = tensor.quantization
    return TensorInfo(
        name=state.graph.names(index)[0],
        shape=shape,
        signature=tensor.signature or shape,
        dtype=tensor.dtype,
        quantization=(float(grid.scale[0]), int(grid.zero_point[0])) if grid else None,
    )


def state_of(model: Model) -> ModelState:
    """For the command line's listings, and for upstream's formats."""
    return model._state


def fit_model(
    model: Model, data: Data, settings: Settings, observer: Observer, hooks: Hooks
) -> History:
    """While it runs, the model follows the learner. However it ends, the model lets go of it."""
    file = model._state.file
    learned, home = list[Learner](), view_of(model._state)

    def publish(result: Learner | ModelState) -> None:
        nonlocal home
        if isinstance(result, ModelState) and result.file is not file:  # It has been converted.
            home = view_of(entered(result, None, ()))
        learned[:] = [result] if isinstance(result, Learner) else []
        model._become(
            _later(result.export, home) if isinstance(result, Learner) else seen_as(result, home)
        )

    try:
        return fit(model._entered(settings), data, settings, observer, hooks, publish)
    finally:
        for learner in learned:
            # What stays if the data can no longer be read.
            model._become(_later(learner.uncalibrated(), home))
            with suppress(Error):
                model._become(seen_as(learner.export(shared=True), home))


def _later(state: Callable[[], ModelState], home: View) -> Callable[[], ModelState]:
    """A run's signature and states do not become the model's own."""
    return lambda: seen_as(state(), home)


class Stepper:
    """One update per call, with the optimizer's state carried from call to call."""

    def __init__(self, model: Model, settings: Settings, observer: Observer) -> None:
        vet_for_steps(settings, observer)
        self._model, self._settings, self._observer = model, settings, observer
        self._steps: Steps | None = None
        self._count = 0

    def step(
        self, inputs: Sources | Data, targets: Sources = (), *, learning_rate: float | None = None
    ) -> float:
        """Trains on these samples as one batch. Returns their mean loss from before the update.

        As a `Data`, the first batch also states the class names and the scaling of all.
        """
        data = inputs if isinstance(inputs, Data) else Data(inputs, targets)
        model = self._model
        if data is inputs and not (isinstance(targets, tuple) and not targets):
            raise DataError("a Data has its own targets; write step(Data(x, y)) or step(x, y)")
        if self._steps is None:
            self._steps = Steps(
                model._entered(self._settings), data, self._settings, self._observer
            )
            self._latest = _later(self._steps.latest, view_of(model._state))
            model._author = self._latest
        loss = self._own_steps().take(data, learning_rate)
        model._become(self._latest, self._latest)
        self._count += 1
        self._observer.on_step(self._count, loss)
        return loss

    def _own_steps(self) -> Steps:
        if self._steps is None:
            raise SettingsError(
                "the first step decides what trains; take one, at the rate 0 if need be"
            )
        if self._model._author is not self._latest:
            raise SettingsError(
                "the model has been changed since this stepper's last step; make a new one"
            )
        return self._steps

    def weights(self) -> dict[str, Array]:
        """Copies of just what trains. A low-rank adapter is NAME.up and NAME.down."""
        return self._own_steps().weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces these of `weights()`. The optimizer's state stays."""
        self._own_steps().set_weights(weights)
        self._model._become(self._latest, self._latest)

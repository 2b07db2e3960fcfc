"""`load`, `Model` and `Stepper`: the main entry points of the Python API."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from .analysis.signatures import list_signatures
from .analysis.weight_names import get_named_weights
from .call_arguments import Observers, normalize_arguments, to_prediction_data
from .data.text.chats import Tools, make_prompt
from .data.user_data import Data, Sources
from .diagnostics.audit.audit import audit
from .diagnostics.audit.results import Audit
from .diagnostics.compare.compare import compare
from .diagnostics.compare.results import Comparison
from .diagnostics.gradient_check import check_gradients, require_agreement
from .diagnostics.targets.check import TargetReport, check_target
from .errors import DataError, ModelError, SettingsError, WriteError
from .files import PathLike
from .history import History, publish_history
from .inference.evaluate import evaluate
from .inference.predict import predict
from .kernels.arrays import Array, Shape
from .messages import Notifier
from .settings import DEFAULT_MAX_DROP, Settings, TargetName
from .state import ModelState
from .tasks.base import Purpose, TaskContext
from .tasks.generation import Prompt, Sampling
from .tasks.metrics.results import Evaluation
from .tasks.prediction import Predictions
from .tasks.selection import make_context, make_generator
from .training.live_model import LiveModel
from .training.results import Observer
from .training.setup import prepare_run
from .training.stepping import BatchTrainer, validate_step_settings
from .transforms import changes, export, pickling
from .transforms.entry_point import get_entry_point
from .transforms.head.append import ensure_head
from .transforms.lora import adapter_file
from .transforms.set_weights import with_weights
from .transforms.trainable import require_parameters


def load(path: PathLike | bytes | bytearray | memoryview | BinaryIO) -> "Model":
    """Read and validate a circle file, a TFLite file, an nnpackage or a LiteRT-LM bundle.

    An nnpackage is Samsung ONE's folder or zip with a model and a manifest. A bundle holds a
    language model with its tokenizer. `path` may also be the file's bytes or an open binary file.
    The model does not need the file or the buffer afterwards.
    """
    source: Path | bytes
    if isinstance(path, str | os.PathLike):
        name = os.fspath(path)
        source = Path(path)
    else:
        name = str(getattr(path, "name", "the model"))
        if isinstance(path, io.TextIOBase):
            raise ModelError(f"{name} is open as text; open it with 'rb'")
        source = bytes(path if isinstance(path, bytes | bytearray | memoryview) else path.read())
        if not source:
            raise ModelError(f"{name}: there is nothing to read; an open file may be at its end")
    return Model(ModelState.open(name, source))


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """A model input or output, as the file declares it.

    A quantized tensor's values stand for `scale * (stored value - zero_point)`.
    """

    name: str
    shape: Shape
    signature: Shape  # The shape with -1 for dynamic dimensions.
    dtype: np.dtype[Any]
    quantization: tuple[float, int] | None  # The scale and the zero point.
    labels: Sequence[str] = ()  # An output's class names.


class Model:
    """A model that can be trained, evaluated, run and saved.

    Get one from `load` or `GraphBuilder.build`. Methods change it in memory only: no model file
    is written until `save`. Wherever a method takes `data`, a path stands for `Data.open(path)`.
    Its `options` are fields of `Settings`, as in `fit(data, epochs=2)`, and `observer` may be a
    list.
    """

    def __init__(self, _state: ModelState) -> None:
        if not isinstance(_state, ModelState):
            raise ModelError("a Model comes from onert_train.load(path)")
        self._live = LiveModel(_state)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.state_to_dict(self._live.state)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._live = LiveModel(pickling.state_from_dict(pickled))

    def copy(self) -> "Model":
        """Return an independent copy. The two models share memory until one of them changes."""
        return Model(self._live.state)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The name, shape, type and quantization of each input."""
        state = self._live.state
        return [_describe_tensor(state, index) for index in state.graph.inputs]

    @property
    def outputs(self) -> list[TensorInfo]:
        """The name, shape, type, quantization and class names of each output."""
        state = self._live.state
        return [
            replace(_describe_tensor(state, index), labels=state.labels(index))
            for index in state.graph.outputs
        ]

    @property
    def labels(self) -> list[str]:
        """The class names of the first output that has any."""
        return next((list(output.labels) for output in self.outputs if output.labels), [])

    @property
    def signatures(self) -> list[str]:
        """The names of the model's entry points, which `Settings.signature` accepts."""
        return list_signatures(self._live.state.graph)

    def weights(self) -> dict[str, Array]:
        """Return float32 copies of all parameters, each under a unique name."""
        return get_named_weights(self._live.state)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace some or all of `weights()`. If any array does not fit, nothing changes."""
        self._live.update(with_weights(self._live.state, weights))

    def replace_head(self, classes: int, *, seed: int = 0, loss_at: str | None = None) -> None:
        """Replace the last layer with a newly initialized one that has `classes` outputs.

        A model that ends in features keeps all its layers, and gets the new one after them.
        `loss_at` names the tensor to treat as the model's output, as `--loss-at` does.
        """
        state = self._live.state if loss_at else ensure_head(self._live.state, may_pool=False)
        self._live.update(changes.with_new_head(state, loss_at, classes, seed))

    def dequantize(self) -> None:
        """Convert a quantized or float16 model to float32, in place."""
        self._live.update(changes.dequantize_model(self._live.state))

    def fit(
        self,
        data: Data | PathLike | None = None,
        settings: Settings | None = None,
        observer: Observers = None,
        **options: Any,
    ) -> History:
        """Train the model in place, with a new optimizer state, and return the run's history.

        Nothing is printed unless an observer is a `ProgressBar`. Without `data`, this is a smoke
        run on synthetic samples, which only tests that the model can train.
        """
        arguments = normalize_arguments("fit", data, settings, observer, options)
        return publish_history(self._live.fit(*arguments))

    def stepper(
        self, settings: Settings | None = None, observer: Observers = None, **options: Any
    ) -> "Stepper":
        """Return a `Stepper` for a custom training loop. `observer` gets its messages and steps."""
        _, settings, observer = normalize_arguments("stepper", None, settings, observer, options)
        return Stepper(self._live, settings, observer)

    def evaluate(
        self,
        data: Data | PathLike,
        settings: Settings | None = None,
        observer: Observers = None,
        *,
        top_k: int = 5,
        mistakes: bool = False,
        min_score: float | None = None,
        **options: Any,
    ) -> Evaluation:
        """Return the loss and metrics of the model as `save` would write it.

        `top_k` is the K of the top-k accuracy. With `mistakes`, the result also lists the samples
        that the model gets wrong. Below `min_score`, a classifier answers "unknown". A validation
        set inside `data` is not evaluated.
        """
        data, settings, observer = normalize_arguments(
            "evaluate", data, settings, observer, options
        )
        context = self._make_context(data, settings, observer, "evaluate", min_score)
        return next(evaluate(context, observer, top_k, mistakes))

    def compare(
        self,
        new: "Model",
        data: Data | PathLike,
        settings: Settings | None = None,
        observer: Observers = None,
        *,
        max_drop: float = DEFAULT_MAX_DROP,
        min_score: float | None = None,
        **options: Any,
    ) -> Comparison:
        """Evaluate this model and a `new` one on the data's held-out split, or else on all of it.

        The result has `passed` unless the main metric or a class falls by over `max_drop` points.
        """
        if not isinstance(new, Model):
            raise ModelError("compare takes the new Model first: write old.compare(new, data)")
        data, settings, observer = normalize_arguments("compare", data, settings, observer, options)
        old_context = self._make_context(data, settings, observer, "compare", min_score)
        new_context = new._make_context(data, settings, observer, "compare", min_score)
        return compare(old_context, new_context, observer, max_drop)

    def audit(
        self,
        data: Data | PathLike,
        settings: Settings | None = None,
        observer: Observers = None,
        **options: Any,
    ) -> Audit:
        """Find duplicates, leaks between splits and likely wrong labels in the data."""
        data, settings, observer = normalize_arguments("audit", data, settings, observer, options)
        return audit(self._make_context(data, settings, observer), observer)

    def predict(
        self,
        data: Any,
        settings: Settings | None = None,
        observer: Observers = None,
        *,
        min_score: float | None = None,
        max_tokens: int | None = None,
        timeline: bool = False,
        **options: Any,
    ) -> Predictions:
        """Run the model, and return a list with one array per output and the samples on axis 0.

        `data` may also be arrays, texts, Pillow images, uint8 RGB frames of any size, or paths of
        images, audio files and folders. Quantized outputs are dequantized. The list has two more
        attributes: `samples`, the file name or text of each sample, and `answers`, its predicted
        classes, boxes, masks or text. Classes and boxes below `min_score` are omitted. With
        `timeline`, the answers are each recording's events, and there are no arrays.
        """
        graph = self._live.state.graph
        data = to_prediction_data(data, [graph.tensors[index] for index in graph.inputs])
        data, settings, observer = normalize_arguments("predict", data, settings, observer, options)
        purpose: Purpose = "timeline" if timeline else "predict"
        context = self._make_context(data, settings, observer, purpose, min_score)
        return predict(replace(context, max_tokens=max_tokens), observer)

    def _make_context(
        self,
        data: Data,
        settings: Settings,
        observer: Observer,
        purpose: Purpose = "train",
        min_score: float | None = None,
    ) -> TaskContext:
        notifier = Notifier(observer.on_note)
        return make_context(
            self._live.enter(settings), data, settings, notifier, purpose, min_score
        )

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
        tools: Tools | None = None,
        tokenizer: PathLike | None = None,
        settings: Settings | None = None,
    ) -> str | Iterator[str]:
        """Return a language model's answer to a text or to a list of chat messages.

        Decoding is greedy unless `temperature`, `top_k` or `top_p` is set. With `stream`, the
        result is an iterator over pieces of the answer. With `raw`, the prompt is continued as
        plain text, without the chat template. `tools` are the JSON schemas of functions that the
        model may call. `tokenizer` is for a model that includes none.
        """
        sampling = Sampling(max_tokens, temperature, top_k, top_p, seed)
        settings = settings or Settings()
        tokenizer_path = Path(tokenizer) if tokenizer else None
        key = tokenizer_path, settings
        # Compiling takes a while, so the last generator is reused unless it is still streaming.
        idle_generators = self._live.cache
        generator = idle_generators.pop(key, None)
        if generator is None:
            idle_generators.clear()
            generator = make_generator(self._live.enter(settings), tokenizer_path, settings)
        answer = generator.generate(make_prompt(prompt, tools) if tools else prompt, sampling, raw)

        def yield_pieces() -> Iterator[str]:
            yield from answer
            idle_generators.clear()
            idle_generators[key] = generator

        return yield_pieces() if stream else "".join(yield_pieces())

    def save_adapter(self, path: PathLike) -> None:
        """Write the LoRA adapter trained since the language model was loaded, as safetensors."""
        adapter_file.save_adapter(self._live.state, path)

    def apply_adapter(self, path: PathLike) -> None:
        """Merge a saved LoRA adapter. It is refused if it was trained on another base model."""
        self._live.update(adapter_file.with_adapter(self._live.state, path))

    def check(self, data: Data | PathLike | None = None, settings: Settings | None = None) -> float:
        """Compare the gradients of the loss with finite differences, on two samples.

        Return the largest relative error, or raise an `Error` if it is above 1e-4.
        """
        data, settings, observer = normalize_arguments("check", data, settings, None)
        # Gradients can be checked even on targets that no training could reach.
        settings = replace(settings, allow_worse=True)
        setup = prepare_run(self._make_context(data, settings, observer))
        require_parameters(setup.trainable, setup.state.name, settings.train_bias_only)
        return require_agreement(setup, check_gradients(setup, settings))

    def check_target(
        self,
        target: TargetName,
        data: Data | PathLike | None = None,
        settings: Settings | None = None,
    ) -> TargetReport:
        """Measure the model in a real runtime. With `data`, also evaluate it there."""
        has_data = data is not None
        data, settings, observer = normalize_arguments("check_target", data, settings, None)
        return check_target(self._make_context(data, settings, observer), target, has_data)

    def to_bytes(self) -> bytes:
        """Return the file that `save` writes. For an nnpackage, return only its model file."""
        return b"".join(export.serialize_with_bundle(self._live.state))

    def save(self, path: PathLike) -> None:
        """Write the model atomically, in the file format and tensor types that it was read in.

        A path that ends in `.zip` or a slash is written as an nnpackage. For a LiteRT-LM bundle,
        a path that ends in `.tflite` gets only the model, without the rest of the bundle. A path
        that ends in `.h` or `.cc` gets a C array.
        """
        if not isinstance(path, str | os.PathLike):
            raise WriteError("save takes a path; for an open file, write `to_bytes()` to it")
        export.save(self._live.state, path)


def _describe_tensor(state: ModelState, index: int) -> TensorInfo:
    tensor = state.graph.tensors[index]
    shape = state.report.shapes[index]
    scale_and_zero_point = None
    if quantization := tensor.quantization:
        scale_and_zero_point = float(quantization.scale[0]), int(quantization.zero_point[0])
    return TensorInfo(
        name=state.graph.names(index)[0],
        shape=shape,
        signature=tensor.signature or shape,
        dtype=tensor.dtype,
        quantization=scale_and_zero_point,
    )


class Stepper:
    """Trains a model one batch at a time, and keeps the optimizer state between batches.

    Get one from `Model.stepper`. Each step updates that model in place.
    """

    def __init__(self, _model: LiveModel, settings: Settings, observer: Observer) -> None:
        self._notifier = Notifier(observer.on_note)
        validate_step_settings(settings, self._notifier)
        self._model = _model
        self._settings = settings
        self._observer = observer
        self._trainer: BatchTrainer | None = None
        self._step_count = 0

    def step(
        self, inputs: Sources | Data, targets: Sources = (), *, learning_rate: float | None = None
    ) -> float:
        """Train on these samples as one batch, and return their mean loss from before the update.

        If the first batch is a `Data`, its class names and input scaling hold for all batches.
        """
        if not isinstance(inputs, Data):
            batch = Data(inputs, targets)
        elif isinstance(targets, tuple) and not targets:
            batch = inputs
        else:
            raise DataError("a Data has its own targets; write step(Data(x, y)) or step(x, y)")
        if self._trainer is None:
            state = self._model.enter(self._settings)
            self._trainer = BatchTrainer(state, batch, self._settings, self._notifier)
            self._entry_point = get_entry_point(self._model.state)
            self._model_version = self._model.version
        trainer = self._require_trainer()
        loss = trainer.step(batch, learning_rate)
        self._update_model(trainer)
        self._step_count += 1
        self._observer.on_step(self._step_count, loss)
        return loss

    def weights(self) -> dict[str, Array]:
        """Return copies of the trainable weights. A LoRA adapter is NAME.up and NAME.down."""
        return self._require_trainer().copy_weights()

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace some or all of `weights()`, and keep the optimizer state."""
        trainer = self._require_trainer()
        trainer.set_weights(weights)
        self._update_model(trainer)

    def _require_trainer(self) -> BatchTrainer:
        """Return the trainer. Raise before the first step, or if others have changed the model."""
        if self._trainer is None:
            raise SettingsError(
                "the first step decides what trains; call step(), with learning_rate=0 if needed"
            )
        if self._model.version != self._model_version:
            raise SettingsError(
                "the model has been changed since this stepper's last step; make a new one"
            )
        return self._trainer

    def _update_model(self, trainer: BatchTrainer) -> None:
        """Make the model take the trainer's weights when it is next read."""
        self._model.update_lazily(trainer.export, self._entry_point)
        self._model_version = self._model.version

"""`Trainer`: the weights, the optimizer and the compiled model, updated one step at a time.

A `Sampler` holds the samples, and `rows` are indices into its dataset. The *recipe* is the
optimizer's settings and the learning rate schedule. The *draft* is what is needed to export the
model.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..compiler.bindings import Bindings
from ..compiler.observers import TensorObserver, make_moments_observer
from ..compiler.passes import Passes
from ..data.feed import Feed
from ..data.sampler import Sampler
from ..errors import DivergedError, SettingsError
from ..graph.ops.base import op_label
from ..kernels.arrays import Array
from ..kernels.backend import load_backend
from ..machine import format_size
from ..messages import Notifier
from ..random_streams import Subsample
from ..runtime.executable import Executable
from ..runtime.memory import release_unused_memory
from ..runtime.step_hooks import Profiler
from ..runtime.tensor_statistics import collect_statistics
from ..tasks.scoring.scoring import Scoring
from ..transforms.quantization.requantize import QuantizationOverrides, with_quantization_overrides
from .batch_losses import compute_batch_losses
from .config import RunConfig
from .draft import ModelDraft
from .measurement import sum_scores
from .memory_plan import SampleReuse, plan_memory
from .optimizers import Optimizer
from .recipe import Recipe
from .setup import TrainingSetup
from .snapshot import Snapshot
from .step_scaling import (
    InputCentering,
    InputMoments,
    compute_step_scale,
    list_measurable_layers,
    summarize_moments,
)
from .weights import Weights

_MOMENT_SAMPLES = 32
_MAX_STEP = 1e30  # Leaves float32 enough room that an update cannot overflow a weight.


class _CompiledTask(NamedTuple):
    """A model at one input size, with the losses and the input feeds that go with that size."""

    executable: Executable
    scoring: Scoring
    inputs: tuple[Feed, ...]


class Trainer:
    """Computes gradients and applies them. It knows nothing of epochs, validation or files."""

    def __init__(
        self,
        setup: TrainingSetup,
        config: RunConfig,
        reuse: SampleReuse = "once",
        *,
        passes: Passes = Passes(),  # noqa: B008 - frozen
        float_type: type[np.floating] = np.float32,
    ) -> None:
        """Compile the model and start with `config.recipe`. In float64, nothing is quantized."""
        state, task, trainable = setup.state, setup.task, setup.trainable
        self.setup = setup
        self.config = config
        self._cluster = config.hardware.cluster
        quantizes = float_type is np.float32
        backend = load_backend(config.hardware.backend) if quantizes else None
        self.weights = Weights(
            trainable, state.master_weights, config.seed, np.dtype(float_type), backend
        )
        state.release_mapped_pages()
        self._frozen_channels = self._list_frozen_channels()
        self.draft = ModelDraft(task.annotate(state), trainable, self.weights, task.outputs)
        # The scales and zero points that training has changed.
        self.quantization: QuantizationOverrides = {}
        self.graph = trainable.graph  # It has the `quantization`, but not the trained weights.
        # With streamed samples: the last batch's extreme values for each of `draft.open_ranges`.
        self.range_extents: Sequence[Array] = ()

        training_task = task.for_training(
            setup.training, config.label_smoothing, config.class_weights
        )
        self.scoring = training_task.make_scoring(keep_extra_outputs=reuse == "streamed")
        limits = plan_memory(setup, config, self.weights, self.draft.is_lossy, reuse)
        bindings = Bindings(
            self.weights.forward_weights,
            adapters=self.weights.adapters,
            float_type=np.dtype(float_type),
            open_ranges=self.draft.open_ranges,
            rounds_activations=quantizes,
        )
        self.executable = Executable(
            trainable.graph,
            task.ports,
            setup.training,
            replace(limits, passes=passes),
            bindings,
            self.weights.slices,
        )
        self.plan = self.executable.plan_gradient(self.scoring)
        self._low_resolution: _CompiledTask | None = None
        self.optimizer = Optimizer(self.executable.backend, self.weights.flat)
        self.start_recipe(config.recipe)

    def start_recipe(self, recipe: Recipe) -> None:
        """Continue from the current weights with this recipe and a fresh optimizer state."""
        self.recipe = recipe
        self.step_count = 0
        self.optimizer_reset_step = 0  # Adam's bias correction counts steps from here.
        self.profiler = Profiler() if self.config.profile else None
        moments = self._measure_layer_inputs() if recipe.step_scale == "centered" else []
        self.centering = InputCentering(self.weights, moments, self.executable.backend)
        compute_scale = partial(compute_step_scale, self.setup, self.weights, moments, recipe)
        self.optimizer.restart(recipe, compute_scale, self._list_new_weights())
        if recipe.weight_decay or recipe.l2_sp or self._cluster.size > 1:
            # The optimizer skips weights that have never had a gradient in this process. Weight
            # decay and other ranks' gradients change those too.
            self.executable.mark_all_weights_touched()

    def _list_new_weights(self) -> list[slice]:
        """Return the places in the flat weights of a head that is new, or was trained anew."""
        if not (self.setup.state.has_untrained_head or self.recipe.head_first):
            return []
        head = self.setup.trainable.restrict_to_head().parameters
        return [self.weights.slices[parameter.tensor] for parameter in head]

    def use_low_resolution(self, is_on: bool) -> Sampler | None:
        """Return the training samples at the smaller input size, and accept them in steps.

        With `is_on` False, free that model and its cached features, and return None.
        """
        setup = self.setup.low_resolution
        if not (is_on and setup):
            self._low_resolution = None
            return None
        if self._low_resolution is None:
            config, samples = self.config, setup.training
            graph = with_quantization_overrides(setup.trainable.graph, self.quantization)
            executable = self.executable.make_variant(graph, setup.task.ports, samples)
            task = setup.task.for_training(samples, config.label_smoothing, config.class_weights)
            scoring = task.make_scoring()
            executable.plan_gradient(scoring)
            self._low_resolution = _CompiledTask(executable, scoring, samples.inputs)
        return setup.training

    def _get_compiled_task(self, sampler: Sampler) -> _CompiledTask:
        if self._low_resolution and self._low_resolution.inputs == sampler.inputs:
            return self._low_resolution
        return _CompiledTask(self.executable, self.scoring, sampler.inputs)

    def _measure_layer_inputs(self) -> list[InputMoments]:
        layers = list_measurable_layers(self.setup)
        observers = {
            layer.input: make_moments_observer(self.graph.tensors[layer.weights].shape[-1])
            for layer in layers
        }
        seed = self.config.seed + Subsample.INPUT_MOMENTS
        samples = self.setup.training.random_subset(_MOMENT_SAMPLES, seed)
        return summarize_moments(layers, self.measure_tensors(samples, observers) if layers else {})

    def measure_tensors(
        self, sampler: Sampler, observers: Mapping[int, TensorObserver]
    ) -> dict[int, Array]:
        """Return statistics of inner tensors. All ranks get rank 0's, so that they decide alike."""
        return self._cluster.broadcast_object(
            collect_statistics(self.executable, sampler, observers)
        )

    def reset_optimizer(self) -> None:
        """Clear the optimizer's moments, but keep counting steps."""
        for array in self.optimizer.state:
            array.fill(0)
        self.optimizer_reset_step = self.step_count

    def compute_gradient(self, sampler: Sampler, rows: Array) -> tuple[Array | None, Array]:
        """Return the flat gradient and the sums of losses and metrics, over all ranks.

        The gradient is None if none of the rows counts for a loss.
        """
        executable, scoring, _ = self._get_compiled_task(sampler)
        batch = sampler.make_batch(self._cluster.take_share(rows))
        sample_weights = sampler.get_weights(batch.rows)
        sums = scoring.make_sums()
        self.range_extents = ()
        # What each loss's mean divides by: the number of rows, or the sum of their weights.
        totals = [len(rows)] * len(scoring.loss_weights)
        if scoring.ignores_targets or sampler.sample_weights is not None:
            weight_sums = np.array(
                [shares.sum() for shares in scoring.compute_sample_weights(sampler, batch)]
            )
            self._cluster.all_reduce(weight_sums)
            totals = weight_sums.tolist()
        if not any(totals):
            return None, sums
        is_mean = self.config.reduction == "mean"
        factors = [
            sample_weights * (weight / total if is_mean and total else weight)
            for weight, total in zip(scoring.loss_weights, totals, strict=True)
        ]
        with self.executable.limit_threads():
            batch_losses = compute_batch_losses(executable, scoring, sampler, batch, self._cluster)
            for position, loss in batch_losses.items():
                factors[position] = factors[position][:, None] * loss.gradient
            gradient, results = executable.compute_gradient(
                sampler, batch, scoring, factors, self.profiler
            )
            if results:  # A rank may have no sample of a small batch.
                for position, loss in batch_losses.items():
                    results[position] = loss.rows
            self.weights.mask_sparse_gradient(gradient)
            for place, is_frozen in self._frozen_channels:
                gradient[place].reshape(len(is_frozen), -1)[is_frozen] = 0
            scoring.accumulate(sums, results, sample_weights)
        # `results` has an array for each loss, and then any extra outputs.
        self.range_extents = results[len(factors) :]
        self._cluster.all_reduce(gradient)
        self._cluster.all_reduce(sums)
        return gradient, sums

    def _list_frozen_channels(self) -> list[tuple[slice, Array]]:
        """Return the places in the flat weights of layers with frozen filters, and their masks."""
        return [
            (self.weights.slices[tensor], is_frozen)
            for objective in self.setup.task.objectives
            for tensor, is_frozen in objective.frozen_channels.items()
            if tensor in self.weights.slices and tensor not in self.setup.trainable.lora_ranks
        ]

    @contextmanager
    def _keep_frozen_channels(self) -> Iterator[None]:
        """Undo an update's changes to frozen filters. Weight decay needs no gradient."""
        layers = [
            (self.weights.flat[place].reshape(len(is_frozen), -1), is_frozen)
            for place, is_frozen in self._frozen_channels
        ]
        saved = [filters[is_frozen] for filters, is_frozen in layers]
        yield
        for (filters, is_frozen), values in zip(layers, saved, strict=True):
            filters[is_frozen] = values

    def step(self, sampler: Sampler, rows: Array, learning_rate: float) -> Array:
        """Make one update. Return the sums of losses and metrics from before it."""
        with self.executable.limit_threads():
            gradient, sums = self.compute_gradient(sampler, rows)
            if gradient is None:
                return sums
            started = time.perf_counter()
            norm = self.compute_norm(gradient)
            clip_factor = self.recipe.get_clip_factor(norm)
            is_finite = math.isfinite(sum(sums.tolist())) and norm < math.inf
            if not (is_finite and learning_rate * max(1, norm * clip_factor) < _MAX_STEP):
                raise self._explain_divergence(sampler.with_rows(rows), gradient)
            self.step_count += 1
            optimizer_step = self.step_count - self.optimizer_reset_step
            update = partial(
                self.optimizer.apply, gradient, optimizer_step, learning_rate, clip_factor
            )
            self.optimizer.add_penalty(gradient)
            self.centering.center_gradient(gradient)
            with (
                self._keep_frozen_channels(),
                self.centering.use_centered_biases(self.weights.flat),
            ):
                self.executable.for_each_weight_slice(update)
            self.mark_weights_changed()
        if self.profiler:
            seconds = time.perf_counter() - started
            # It is listed as backward time, summed over the workers like the operators' times.
            self.profiler.add("optimizer", True, seconds * self.plan.workers)
        return sums

    def compute_norm(self, gradient: Array) -> float:
        """Return the L2 norm. It is infinite if a square overflows, as it would in Adam too."""
        squares: list[float] = []

        def add_slice(part: slice, active: Array) -> None:
            total = np.zeros(1, gradient.dtype)
            self.executable.backend.sum_squares(gradient[part], active, total)
            squares.append(total.item())

        self.executable.for_each_weight_slice(add_slice)
        return math.sqrt(math.fsum(squares))

    def compute_loss(self, sampler: Sampler) -> float:
        """Return the loss that a step would see on these samples, or infinity if it is NaN."""
        sums = sum_scores(self.executable, self.scoring, sampler, self._cluster)
        return self.scoring.get_total_loss(sums) if np.isfinite(sums).all() else math.inf

    def _explain_divergence(self, batch: Sampler, gradient: Array) -> DivergedError:
        """Return an error that names the first operator with a result that is not finite."""
        factors = [weight / len(batch) for weight in self.scoring.loss_weights]
        gradients = self.weights.split_by_tensor(gradient)
        magnitudes = {
            parameter: np.abs(gradients[parameter.tensor]).max()
            for parameter in self.setup.trainable.parameters
            if parameter.tensor in gradients
        }
        # Rerun the samples one by one, with the backward pass.
        executable, scoring, _ = self._get_compiled_task(batch)
        location = executable.locate_non_finite(batch, scoring, factors, True)
        if magnitudes and not location:
            operation, _ = max(magnitudes, key=magnitudes.__getitem__).uses[0]
            location = f"first in the update of {op_label(operation)}"
        return DivergedError(
            f"in step {self.step_count + 1} the loss or a gradient is not finite, "
            f"{location or 'in its sum'}. Try a lower --learning-rate or --clip-norm, and check "
            "the scale of the inputs"
        )

    def mark_weights_changed(self) -> None:
        """Update all that is derived from the weights. Call it after writing to `weights.flat`."""
        if self.weights.has_derived:
            with self.executable.limit_threads():
                self.weights.refresh()
        self.draft.invalidate()

    def set_quantization(self, overrides: QuantizationOverrides) -> None:
        """Continue with these scales and zero points. The float master weights stay as they are."""
        if overrides == self.quantization:
            return
        self.quantization = overrides
        self.graph = with_quantization_overrides(self.setup.trainable.graph, overrides)
        self.weights.set_graph(self.graph)
        self.draft.set_graph(self.graph)
        self.executable.set_graph(self.graph)
        self.plan = self.executable.plan_gradient(self.scoring)
        if self._low_resolution and (setup := self.setup.low_resolution):
            graph = with_quantization_overrides(setup.trainable.graph, overrides)
            self._low_resolution.executable.set_graph(graph)
        self.mark_weights_changed()

    def snapshot(self) -> Snapshot:
        return Snapshot(self.weights.flat, self.quantization)

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.restore(self.weights.flat)
        self.set_quantization(snapshot.quantization)
        self.mark_weights_changed()

    def copy_weights(self) -> dict[int, Array]:
        """Return copies of the trained weights by tensor index."""
        views = self.weights.split_by_tensor(self.weights.flat)
        return {index: view.copy() for index, view in views.items()}

    def assign_weights(self, tensors: Mapping[int, Array]) -> None:
        views = self.weights.split_by_tensor(self.weights.flat)
        for index, values in tensors.items():
            views[index][...] = values
        self.mark_weights_changed()

    def release_memory(self) -> None:
        """Free the activations' memory until the next step, to make room for other work."""
        self.executable.free_arenas()
        release_unused_memory(self.setup.state)


def make_trainer_within_budget(
    setup: TrainingSetup, config: RunConfig, reuse: SampleReuse, notifier: Notifier
) -> Trainer:
    """Return a trainer. It does without the automatic step scale only if that would not fit."""
    frugal = replace(config, has_room_for_step_scale=False)
    if not config.hardware.memory_budget or frugal.may_scale_steps == config.may_scale_steps:
        return Trainer(setup, config, reuse)
    with suppress(SettingsError):
        return Trainer(setup, config, reuse)
    trainer = Trainer(setup, frugal, reuse)
    if config.epochs and not setup.task.is_synthetic:
        notifier.warn(
            "--memory-budget leaves no room for --step-scale centered, so the model may learn "
            f"much less. That needs about {format_size(trainer.weights.flat.nbytes)} more."
        )
    return trainer

"""`InputPipeline`: matches a dataset's columns to a model's inputs, and builds their feeds.

A column holds one input of all samples, and a feed converts it to batches of the shape and type
that the model takes. A `Port` describes an input, and a `Field` is the key of a feed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...analysis.model_info import ModelInfo
from ...analysis.preprocessing import find_resize_convention
from ...circle.dataset_metadata import InputScaling, Preprocessing
from ...data.arrays.feed import ArrayFeed
from ...data.audio.feed import AudioFeed, AudioLayout
from ...data.audio.waveforms import AudioColumn
from ...data.columns import Column
from ...data.dataset import DataOptions, Dataset
from ...data.feed import Feed
from ...data.image.column import ImageColumn
from ...data.image.feed import ImageFeed, require_image_input
from ...data.inputs import make_input_feed
from ...data.ports import Port, match_columns_to_tensors
from ...data.sampler import Field
from ...data.sensors.column import RecordingColumn
from ...data.sensors.feed import RecordingFeed
from ...data.synthetic import RandomColumn
from ...data.tabular.numeric_table import reorder_features
from ...data.text.labelled_texts import TextColumn
from ...errors import DataError
from ...graph.ir import format_shape
from ...messages import SILENT, Notifier
from ...settings import Resizing
from .audio import open_noise
from .normalization import (
    Normalization,
    choose_normalization,
    find_stated_normalization,
    make_user_normalization,
    report_normalization,
)
from .range_checks import find_mismatch, sample_values
from .text import TextEncoder


@dataclass(frozen=True, eq=False, kw_only=True)
class InputPipeline:
    """The preprocessing of a model's inputs.

    `bind_inputs` builds it from the first dataset. `make_feeds` then prepares any further dataset,
    such as the validation data, in the same way. All mappings are keyed by an input's tensor index.
    """

    model: ModelInfo
    model_inputs: Mapping[int, Port]  # All of the model's inputs, with the shapes in its file.
    shape_inputs: Sequence[int]  # The inputs whose values decide the shapes of other tensors.
    text_encoder: TextEncoder
    options: DataOptions  # The user's, for the first dataset.
    # The order of a table's features: the one that the model was trained on, or the first table's.
    feature_names: Mapping[int, Sequence[str]]
    is_strict: bool = True  # Whether data that does not fit its preprocessing is refused.

    audio: Mapping[int, AudioLayout] = field(default_factory=dict)  # For inputs that get audio.

    # These are set by `with_ports`.
    ports: Sequence[Port] = ()  # The inputs that take samples.
    table_sizes: Mapping[int, int] = field(default_factory=dict)  # For inputs that index a table.
    stated: Mapping[int, Normalization | None] = field(default_factory=dict)  # The model's own.
    given: Mapping[int, Normalization | None] = field(default_factory=dict)  # From `options`.

    # These are set by `adapt_to`.
    preprocessing_to_store: Mapping[int, Preprocessing] = field(default_factory=dict)
    # The inputs that have one value for all samples. Later datasets may leave them out.
    constant_feeds: Mapping[int, Feed] = field(default_factory=dict)

    def with_ports(
        self, ports: Sequence[Port], table_sizes: Mapping[int, int], columns: Mapping[int, Column]
    ) -> "InputPipeline":
        """Return the pipeline for inputs with concrete shapes, and the first dataset's columns."""
        return replace(
            self,
            ports=ports,
            table_sizes=table_sizes,
            stated={port.index: find_stated_normalization(self.model, port) for port in ports},
            given={
                port.index: make_user_normalization(self.options, columns[port.index], port)
                for port in ports
                if port.index in columns
            },
        )

    def make_feeds(self, dataset: Dataset) -> dict[Field, Feed]:
        """Return the feeds of the model's inputs for a further dataset."""
        return self.make_feeds_from_columns(self.match_columns(dataset), dataset.options)

    def match_columns(self, dataset: Dataset, notifier: Notifier = SILENT) -> dict[int, Column]:
        """Return the dataset's column for each input that it has data for. Texts are tokenized."""
        entries = dataset.inputs
        if len(entries) == 1 and isinstance(entries[0].column, TextColumn):
            return self.text_encoder.encode(entries[0].column, self.ports, notifier, self.is_strict)

        column_names = [name for name, _ in entries]
        input_names = {index: port.names for index, port in self.model_inputs.items()}
        if len(entries) < len(input_names) and not any(column_names):
            # Unnamed columns are matched in order, skipping the inputs that have a value already.
            for index in self.constant_feeds:
                del input_names[index]
        indices = match_columns_to_tensors(input_names, column_names, "input")
        return {
            index: reorder_features(self.feature_names.get(index, ()), entry.column)
            for index, entry in zip(indices, entries, strict=True)
        }

    def make_feeds_from_columns(
        self, columns: Mapping[int, Column], options: DataOptions
    ) -> dict[Field, Feed]:
        """Return the feeds for matched columns. A mean or std in `options` takes precedence."""
        has_texts = any(column.texts for column in columns.values())
        feeds: dict[Field, Feed] = {}
        for port in self.ports:
            # One input must give the number of samples, even if there is only one sample.
            must_count_samples = (
                port is self.ports[-1]
                and port.is_batched
                and all(feed.is_constant for feed in feeds.values())
            )
            # If so, a column with the input's own shape is taken as one value for all samples.
            may_be_constant = not (must_count_samples or has_texts)
            feeds[Field("input", port.index)] = self._make_feed(
                port, columns.get(port.index), options, may_be_constant
            )
        return feeds | self.make_shape_feeds(columns)

    def make_shape_feeds(self, columns: Mapping[int, Column]) -> dict[Field, Feed]:
        """Return the feeds of the inputs whose values decide shapes."""
        feeds: dict[Field, Feed] = {}
        for index in self.shape_inputs:
            port = self.model_inputs[index]
            feed: Feed
            if index in columns:
                feed = make_input_feed(
                    columns[index], port, scaling=None, may_be_constant=True, table_size=None
                )
            else:
                feed = self._get_constant_feed(port, ", which decides shapes")
            feeds[Field("shape", index)] = feed
        return feeds

    def adapt_to(self, feeds: Mapping[Field, Feed], notifier: Notifier) -> "InputPipeline":
        """Check and report the first dataset's feeds, and return a pipeline that repeats them."""
        to_store = {}
        for port in self.ports:
            feed = feeds[Field("input", port.index)]
            if isinstance(feed, ArrayFeed) and not isinstance(feed.column, RandomColumn):
                to_store[port.index] = self._describe_preprocessing(port, feed, notifier)
        names = {index: steps.columns for index, steps in to_store.items() if steps.columns}
        return replace(
            self,
            preprocessing_to_store=to_store,
            feature_names={**self.feature_names, **names},
            constant_feeds={key.tensor: feed for key, feed in feeds.items() if feed.is_constant},
        )

    def _make_feed(
        self, port: Port, column: Column | None, options: DataOptions, may_be_constant: bool
    ) -> Feed:
        """Return the feed of one input, which depends on the kind of its column."""
        if column is None:
            return self._get_constant_feed(port)
        if isinstance(column, RandomColumn):
            return ArrayFeed(column, port.sample_shape, port.dtype)
        if isinstance(column, ImageColumn):
            require_image_input(column, port)  # Before the user is asked for a pixel range.

        normalization = self._choose_normalization(port, column, options)
        scaling = normalization.scaling if normalization else None
        if isinstance(column, ImageColumn):
            return ImageFeed(column, port, scaling, self._choose_resizing(port))
        if isinstance(column, AudioColumn):
            if port.index not in self.audio:
                raise DataError(f"{column.origin} holds audio, unlike the training data")
            noise = open_noise(column, self.options)
            return AudioFeed(column, port, self.audio[port.index], scaling, noise)
        if isinstance(column, RecordingColumn):
            return RecordingFeed(column, port, self.feature_names[port.index], scaling)
        table_size = self.table_sizes.get(port.index)
        return make_input_feed(column, port, scaling, may_be_constant, table_size)

    def _get_constant_feed(self, port: Port, explanation: str = "") -> Feed:
        """Return the first dataset's constant for an input without data, or raise an error."""
        if port.index not in self.constant_feeds:
            raise DataError(
                f"there is no data for the input '{port.name}' {format_shape(port.shape)}"
                f"{explanation}; give it with --input {port.name}=FILE"
            )
        return self.constant_feeds[port.index]

    def _choose_normalization(
        self, port: Port, column: Column, options: DataOptions
    ) -> Normalization | None:
        """Return a column's normalization. `options` are those of its own dataset."""
        given = self.given.get(port.index)
        if options.has_scaling:
            merged = replace(
                options,
                mean=self.options.mean if options.mean is None else options.mean,
                std=self.options.std if options.std is None else options.std,
            )
            given = make_user_normalization(merged, column, port)
        return choose_normalization(self.model.state, column, port, given, self.stated[port.index])

    def _choose_resizing(self, port: Port) -> Resizing:
        stored = self.model.state.input_preprocessing(port.index)
        usual = find_resize_convention(self.model)
        return Resizing(
            self.options.resize or stored.resize or usual.mode,
            self.options.interpolation or stored.interpolation or usual.interpolation,
        )

    def _describe_preprocessing(
        self, port: Port, feed: ArrayFeed, notifier: Notifier
    ) -> Preprocessing:
        """Check and report an input's feed. Return what the model's file does not yet say of it."""
        state = self.model.state
        steps = self.text_encoder.describe_preprocessing() if feed.column.texts else Preprocessing()
        if port.tensor.is_real and len(feed.column) and math.prod(feed.shape):
            steps = steps._replace(scaling=self._check_scaling(port, feed, notifier))
        if isinstance(feed, ImageFeed):
            if feed.framing.mode != "stretch":
                notifier.info(f"Images keep their aspect ratio: --resize {feed.framing.mode}.")
            steps = steps._replace(
                resize=self.options.resize, interpolation=self.options.interpolation
            )
        if isinstance(feed, RecordingFeed):
            notifier.info(feed.describe_windows())
            return steps._replace(columns=tuple(feed.channel_names))
        if isinstance(feed, AudioFeed) and feed.layout.features:
            steps = steps._replace(frontend=feed.layout.features.frontend.name)
            notifier.info(f"Audio goes through the front end {steps.frontend}.")
        elif isinstance(feed, AudioFeed) and not state.description.sample_rates.get(port.index):
            steps = steps._replace(sample_rate=self.options.sample_rate)
        return steps._replace(columns=tuple(feed.column.names))

    def _check_scaling(
        self, port: Port, feed: ArrayFeed, notifier: Notifier
    ) -> InputScaling | None:
        """Check that an input's values fit its scaling. Return the scaling if it must be stored."""
        state = self.model.state
        stated = self.stated[port.index]
        chosen = self._choose_normalization(port, feed.column, DataOptions())
        if not (chosen or port.tensor.quantization):
            return None
        values = sample_values(feed)
        stored = state.input_preprocessing(port.index).scaling
        if mismatch := find_mismatch(feed, values, port, chosen, stated, stored):
            if mismatch.is_certain and self.is_strict:
                raise DataError(mismatch.message)
            notifier.warn(f"{mismatch.message}.")
        if chosen is None:
            return None
        report_normalization(feed.column, chosen, stated, notifier)

        if chosen is self.given.get(port.index):
            # Options for arrays in other units must not replace what apps apply to pixels.
            is_new = chosen.is_for_pixels or not (stated and stated.is_for_pixels)
        else:  # A dequantized input no longer shows its range.
            is_new = not stored and "dequantize" in state.edits and bool(port.tensor.quantization)
        if not is_new:
            return None
        return InputScaling(
            mean=tuple(np.ravel(chosen.scaling.mean).tolist()),
            std=tuple(np.ravel(chosen.scaling.std).tolist()),
            data_mean=float(f"{values.mean():.4g}"),
            data_std=float(f"{values.std():.4g}"),
            is_for_pixels=chosen.is_for_pixels,
        )

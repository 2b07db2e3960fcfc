"""`InputPipeline`: matches a dataset's columns to a model's inputs, and builds their feeds.

A column holds one input of all samples, and a feed converts it to batches of the shape and type
that the model takes. A `Port` describes an input, and a `Field` is the key of a feed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...circle.dataset_metadata import InputScaling
from ...data.arrays.feed import ArrayFeed
from ...data.audio.waveforms import AudioColumn, AudioFeed
from ...data.columns import Column
from ...data.dataset import DataOptions, Dataset
from ...data.feed import Feed
from ...data.image.column import ImageColumn
from ...data.image.feed import ImageFeed
from ...data.inputs import make_input_feed
from ...data.ports import Port, match_columns_to_tensors
from ...data.sampler import Field
from ...data.scaling import ChannelValues, Scaling, make_scaling
from ...data.synthetic import RandomColumn
from ...data.tabular.numeric_table import reorder_features
from ...data.text.labelled_texts import TextColumn
from ...errors import DataError
from ...graph.ir import format_shape
from ...messages import SILENT, Notifier
from ...state import ModelState
from .normalization import (
    ExpectedScaling,
    choose_array_scaling,
    choose_image_scaling,
    make_scaling_record,
    report_scaling_change,
    sample_values,
)
from .range_checks import describe_range_mismatch
from .text import TextEncoder


@dataclass(frozen=True, eq=False, kw_only=True)
class InputPipeline:
    """The preprocessing of a model's inputs.

    `bind_inputs` builds it from the first dataset. `make_feeds` then prepares any further dataset,
    such as the validation data, in the same way. All mappings are keyed by an input's tensor index.
    """

    state: ModelState
    model_inputs: Mapping[int, Port]  # All of the model's inputs, with the shapes in its file.
    shape_inputs: Sequence[int]  # The inputs whose values decide the shapes of other tensors.
    text_encoder: TextEncoder
    # The user's options for the first dataset.
    mean: ChannelValues
    std: ChannelValues
    sample_rate: int | None

    # These are set once the inputs have concrete shapes.
    ports: Sequence[Port] = ()  # The inputs that take samples.
    table_sizes: Mapping[int, int] = field(default_factory=dict)  # For inputs that index a table.
    expected: Mapping[int, ExpectedScaling] = field(default_factory=dict)

    # These are set by `adapt_to`.
    # The scaling of arrays if the user gives no mean or standard deviation.
    array_scalings: Mapping[int, Scaling | None] = field(default_factory=dict)
    # The scalings to record in the trained model's file.
    scalings_to_store: Mapping[int, InputScaling] = field(default_factory=dict)
    # The order of the features, for inputs that come from a table with a header.
    feature_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    # The inputs that have one value for all samples. Later datasets may leave them out.
    constant_feeds: Mapping[int, Feed] = field(default_factory=dict)

    def make_feeds(self, dataset: Dataset, notifier: Notifier = SILENT) -> dict[Field, Feed]:
        """Return the feeds of the model's inputs for a dataset."""
        return self.make_feeds_from_columns(self.match_columns(dataset), dataset.options, notifier)

    def match_columns(self, dataset: Dataset, notifier: Notifier = SILENT) -> dict[int, Column]:
        """Return the dataset's column for each input that it has data for. Texts are tokenized."""
        entries = dataset.inputs
        if len(entries) == 1 and isinstance(entries[0].column, TextColumn):
            return self.text_encoder.encode(entries[0].column, self.ports, notifier)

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
        self, columns: Mapping[int, Column], options: DataOptions, notifier: Notifier
    ) -> dict[Field, Feed]:
        """Return the feeds for matched columns. A mean or std in `options` takes precedence."""
        mean = self.mean if options.mean is None else options.mean
        std = self.std if options.std is None else options.std
        has_texts = any(column.texts for column in columns.values())
        feeds: dict[Field, Feed] = {}
        for port in self.ports:
            user_scaling = None
            if port.tensor.is_real and (mean is not None or std is not None):
                user_scaling = make_scaling(port, mean, std)
            # One input must give the number of samples, even if there is only one sample.
            must_count_samples = (
                port is self.ports[-1]
                and port.is_batched
                and all(feed.is_constant for feed in feeds.values())
            )
            # If so, a column with the input's own shape is taken as one value for all samples.
            may_be_constant = not (must_count_samples or has_texts)
            feeds[Field("input", port.index)] = self._make_feed(
                port, columns.get(port.index), user_scaling, may_be_constant, notifier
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
        """Return a pipeline that repeats the choices made for the first dataset's feeds.

        It also warns if that dataset's values are not in the range that the model expects.
        """
        array_scalings: dict[int, Scaling | None] = {}
        scalings_to_store = {}
        for port, feed in self._iterate_real_inputs(feeds):
            if not isinstance(feed, ImageFeed):
                has_stored_scaling = self.expected[port.index].stored is not None
                array_scalings[port.index] = feed.scaling if has_stored_scaling else None
            if record := self._check_scaling(port, feed, notifier):
                scalings_to_store[port.index] = record
        return replace(
            self,
            array_scalings=array_scalings,
            scalings_to_store=scalings_to_store,
            feature_names={key.tensor: feed.column.names for key, feed in feeds.items()},
            constant_feeds={key.tensor: feed for key, feed in feeds.items() if feed.is_constant},
        )

    def _make_feed(
        self,
        port: Port,
        column: Column | None,
        user_scaling: Scaling | None,
        may_be_constant: bool,
        notifier: Notifier,
    ) -> Feed:
        """Return the feed of one input, which depends on the kind of its column."""
        expected = self.expected[port.index]
        if column is None:
            return self._get_constant_feed(port)
        if isinstance(column, RandomColumn):
            return ArrayFeed(column, port.sample_shape, port.dtype)
        if isinstance(column, ImageColumn):
            scaling = user_scaling or choose_image_scaling(port, expected, notifier)
            return ImageFeed(column, port, scaling)
        if isinstance(column, AudioColumn):
            stored = expected.stored
            stored_scaling = make_scaling(port, stored.mean, stored.std) if stored else None
            sample_rate = self._choose_sample_rate(port, notifier)
            return AudioFeed(column, port, sample_rate, user_scaling or stored_scaling)

        if user_scaling:
            scaling = user_scaling
        elif port.index in self.array_scalings:
            scaling = self.array_scalings[port.index]
        else:
            scaling = choose_array_scaling(column, port, expected.stored, notifier)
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

    def _choose_sample_rate(self, port: Port, notifier: Notifier) -> int | None:
        """Return the sample rate of an audio input: the user's, or else that in the metadata."""
        metadata_rate = self.state.description.sample_rates.get(port.index)
        if self.sample_rate and metadata_rate and self.sample_rate != metadata_rate:
            notifier.warn(
                f"the model states a sample rate of {metadata_rate} Hz, but --sample-rate is "
                f"{self.sample_rate}. That option is for the model's input; audio files are "
                "resampled to it."
            )
        return self.sample_rate or metadata_rate

    def _iterate_real_inputs(self, feeds: Mapping[Field, Feed]) -> Iterator[tuple[Port, ArrayFeed]]:
        """Yield the float and quantized inputs that get the user's arrays or images."""
        for port in self.ports:
            feed = feeds[Field("input", port.index)]
            if not (port.tensor.is_real and isinstance(feed, ArrayFeed)):
                continue
            is_empty = len(feed.column) == 0 or math.prod(feed.shape) == 0
            if not is_empty and not isinstance(feed.column, RandomColumn):
                yield port, feed

    def _check_scaling(
        self, port: Port, feed: ArrayFeed, notifier: Notifier
    ) -> InputScaling | None:
        """Warn if an input's values look wrongly scaled, and return the scaling to store, if any.

        A scaling is stored if the user chose it, if images go in unscaled, or if the data does not
        fit the scaling that the file has stored so far.
        """
        expected = self.expected[port.index]
        is_unscaled_image = isinstance(feed, ImageFeed) and not feed.scaling
        is_new_scaling = self.mean is not None or self.std is not None or is_unscaled_image
        if not (is_new_scaling or expected.is_known or port.tensor.quantization):
            return None
        values = sample_values(feed)
        mismatch = describe_range_mismatch(feed, values, port, expected)
        if mismatch:
            notifier.warn(mismatch)
        if not (is_new_scaling or (mismatch and expected.stored)):
            return None
        record = make_scaling_record(feed, values)
        if expected.stored:
            report_scaling_change(port, expected.stored, record, notifier)
        return record

"""Which column of the data feeds which input of the model, and how."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..circle.memo import InputScaling
from ..data import inputs, synthetic
from ..data.columns import Column, Notify, silent
from ..data.given import Data, contents_of, request_of
from ..data.images import ImageColumn
from ..data.inputs import ArrayFeed, ImageFeed, Numbers, Scaling
from ..data.ports import Port, assign
from ..data.sounds import SoundColumn, SoundFeed
from ..data.source import Feed, Field
from ..data.tables import in_order_of
from ..data.texts import TextColumn
from ..errors import DataError
from ..graph.ir import show
from . import scaling
from .text_inputs import TextInputs


@dataclass(frozen=True, eq=False)
class Feeding:
    """Decided on the first data, and then the same for all further data."""

    offered: Mapping[int, Port]  # All of the model's inputs.
    shape_inputs: Sequence[int]
    mean: Numbers
    std: Numbers
    texts: TextInputs
    sample_rate: Callable[[Port, Notify], int | None]
    ports: Sequence[Port] = ()  # The inputs that take samples.
    table_sizes: Mapping[int, int] = field(default_factory=dict)  # For inputs that index a table.
    expected: Mapping[int, scaling.Expected] = field(default_factory=dict)
    for_arrays: Mapping[int, Scaling | None] = field(default_factory=dict)  # Without a given one.
    learned: Mapping[int, InputScaling] = field(default_factory=dict)  # For the file to remember.
    headers: Mapping[int, Sequence[str]] = field(default_factory=dict)  # For inputs from tables.
    standing: Mapping[int, Feed] = field(default_factory=dict)  # Given once, for all samples.

    def feeds(self, data: Data, notify: Notify = silent) -> dict[Field, Feed]:
        return self.feeds_of(self.columns(data), data, notify)

    def columns(self, data: Data, notify: Notify = silent) -> dict[int, Column]:
        entries = contents_of(data).inputs
        if len(entries) == 1 and isinstance(entries[0].column, TextColumn):
            return self.texts.columns(entries[0].column, notify)
        names, known = [name for name, _ in entries], {i: p.names for i, p in self.offered.items()}
        if len(entries) < len(known) and not any(names):
            known = {index: known[index] for index in known if index not in self.standing}
        indices = zip(assign(known, names, "input"), entries, strict=True)
        return {i: in_order_of(self.headers.get(i, ()), entry.column) for i, entry in indices}

    def _standing(self, port: Port, why: str = "") -> Feed:
        if port.index not in self.standing:
            raise DataError(
                f"there is no data for the input '{port.name}' {show(port.shape)}{why}; "
                f"give it with --input {port.name}=FILE"
            )
        return self.standing[port.index]

    def shape_feeds(self, columns: Mapping[int, Column]) -> dict[Field, Feed]:
        return {
            Field("shape", index): inputs.array_feed(
                columns[index], self.offered[index], None, True, None
            )
            if index in columns
            else self._standing(self.offered[index], ", which decides shapes")
            for index in self.shape_inputs
        }

    def feeds_of(
        self, columns: Mapping[int, Column], data: Data, notify: Notify
    ) -> dict[Field, Feed]:
        own = request_of(data)
        mean = self.mean if own.mean is None else own.mean
        std = self.std if own.std is None else own.std
        feeds: dict[Field, Feed] = {}
        for port in self.ports:
            column, expected = columns.get(port.index), self.expected[port.index]
            is_scaled = port.tensor.is_real and (mean is not None or std is not None)
            given = inputs.scaling_for(port, mean, std) if is_scaled else None
            if column is None:
                feed = self._standing(port)
            elif isinstance(column, ImageColumn):
                feed = ImageFeed(
                    column, port, given or scaling.for_pictures(port, expected, notify)
                )
            elif isinstance(column, SoundColumn):
                known = expected.remembered
                learned = known and inputs.scaling_for(port, known.mean, known.std)
                feed = SoundFeed(column, port, self.sample_rate(port, notify), given or learned)
            elif isinstance(column, synthetic.RandomColumn):
                feed = ArrayFeed(column, port.sample_shape, port.dtype)
            else:
                # One input must count the samples, even if there is only one sample.
                must_count = port is self.ports[-1] and port.is_batched
                may_hold = not must_count or any(not feed.holds_for_all for feed in feeds.values())
                may_hold &= not any(other.texts for other in columns.values())
                chosen = given or self._for_array(column, port, notify)
                limit = self.table_sizes.get(port.index)
                feed = inputs.array_feed(column, port, chosen, may_hold, limit)
            feeds[Field("input", port.index)] = feed
        return feeds | self.shape_feeds(columns)

    def _for_array(self, column: Column, port: Port, notify: Notify) -> Scaling | None:
        if port.index in self.for_arrays:
            return self.for_arrays[port.index]
        return scaling.for_arrays(column, port, self.expected[port.index].remembered, notify)

    def _real_samples(self, feeds: Mapping[Field, Feed]) -> Iterator[tuple[Port, ArrayFeed]]:
        """The inputs of real numbers that the user has given values for."""
        for port in (port for port in self.ports if port.tensor.is_real):
            feed = feeds[Field("input", port.index)]
            has_values = len(feed.column) * math.prod(feed.shape)
            is_own = not isinstance(feed.column, synthetic.RandomColumn)
            if isinstance(feed, ArrayFeed) and has_values and is_own:
                yield port, feed

    def settled_on(self, feeds: Mapping[Field, Feed], notify: Notify) -> "Feeding":
        """With what the first data has decided. It warns if that data does not fit."""
        standing = {field.tensor: feed for field, feed in feeds.items() if feed.holds_for_all}
        headers = {field.tensor: feed.column.names for field, feed in feeds.items()}
        for_arrays, learned = dict[int, Scaling | None](), {}
        is_given = self.mean is not None or self.std is not None
        for port, feed in self._real_samples(feeds):
            expected, is_picture = self.expected[port.index], isinstance(feed, ImageFeed)
            is_news = is_given or (is_picture and not feed.scaling)
            if not is_picture:
                for_arrays[port.index] = feed.scaling if expected.remembered else None
            if is_news or any(expected) or port.tensor.quantization:
                values = scaling.look_at(feed)
                if warning := scaling.misfit(feed, values, port, expected):
                    notify(warning)
                if is_news or (warning and expected.remembered):
                    learned[port.index] = new = scaling.to_remember(feed, values)
                    if change := scaling.replacement(port, expected.remembered, new):
                        notify(change)
        return replace(
            self, standing=standing, headers=headers, for_arrays=for_arrays, learned=learned
        )

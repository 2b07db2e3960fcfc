"""LiteRT-LM's bundles: a header, and sections with a model, its tokenizer and its template."""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import ModelError, import_extra
from .tree import Chunk, Layout, Table, parse, serialize

MAGIC, SUFFIX = b"LITERTLM", ".litertlm"
_VERSION, _HEADER_AT, _BLOCK = 1, 32, 16 << 10
_MOST_TOKENIZER_BYTES = 256 << 20
_MODEL, _SENTENCEPIECE, _METADATA, _TOKENIZER_JSON, _WEIGHTS = range(3, 8)
_MAIN = "tf_lite_prefill_decode"
_EMBEDDERS = {
    "tf_lite_embedder": "embeddings",
    "tf_lite_per_layer_embedder": "per_layer_embeddings",
}

_STRING = 9
_VALUE = {_STRING: Layout("StringValue", 1, {0: "u1"})}
_PAIRS = {0: [Layout("Pair", 3, {0: "u1", 2: lambda kind: _VALUE.get(kind, Layout("Number", 1))})]}
_SECTIONS = Layout("Sections", 1, {0: [Layout("Section", 4, _PAIRS, most=1000)]})
_HEADER = Layout("Header", 2, {0: Layout("System", 1, _PAIRS), 1: _SECTIONS})
_BEGIN, _END, _KIND = 1, 2, 3


class Section(NamedTuple):
    kind: int
    model_type: str
    start: int
    stop: int


Token = str | Sequence[int]


class Conventions(NamedTuple):
    """How a model is talked to. Each may be missing."""

    start: Token = ()
    stops: Sequence[Token] = ()
    template: str = ""
    affixes: dict[str, tuple[str, str]] | None = None  # By role, in place of a template.


@dataclass(frozen=True, eq=False)
class Bundle:
    data: memoryview
    sections: Sequence[Section]
    main: Section

    def content(self, section: Section) -> memoryview:
        return self.data[section.start : section.stop]

    def _first(self, *kinds: int) -> Section | None:
        return next((section for section in self.sections if section.kind in kinds), None)

    def embedders(self) -> dict[str, memoryview]:
        """The models that fill inputs of the main one, by those inputs' names."""
        found = (s for s in self.sections if s.kind == _MODEL and s.model_type in _EMBEDDERS)
        return {_EMBEDDERS[section.model_type]: self.content(section) for section in found}

    def tokenizer(self) -> bytes | None:
        """A tokenizer.json or a SentencePiece model."""
        if not (section := self._first(_TOKENIZER_JSON, _SENTENCEPIECE)):
            return None
        if section.kind == _SENTENCEPIECE:
            return bytes(self.content(section))
        try:
            unpacker = zlib.decompressobj()
            content = unpacker.decompress(self.content(section)[8:], _MOST_TOKENIZER_BYTES)
        except zlib.error as error:
            raise ModelError(f"its tokenizer is damaged ({error})") from None
        if not unpacker.eof:
            raise ModelError("its tokenizer is cut short, or beyond the limit of 256 MB")
        return content

    def conventions(self) -> Conventions:
        if not (section := self._first(_METADATA)):
            return Conventions()
        schema = import_extra(
            "litert_lm_builder.runtime.proto.llm_metadata_pb2", "text", "A bundle"
        )
        try:
            stated = schema.LlmMetadata.FromString(bytes(self.content(section)))
        except import_extra("google.protobuf.message", "text", "A bundle").DecodeError:
            raise ModelError(
                "its section with the chat template and stop tokens is damaged"
            ) from None

        def token(union: Any) -> Token:
            return str(union.token_str) or list(union.token_ids.ids)

        roles = {
            role: getattr(stated.prompt_templates, role) for role in ("user", "model", "system")
        }
        affixes = {role: (own.prefix, own.suffix) for role, own in roles.items()}
        return Conventions(
            token(stated.start_token),
            list(map(token, stated.stop_tokens)),
            stated.jinja_prompt_template,
            affixes if any(map(any, affixes.values())) else None,
        )


def is_bundle(data: bytes | memoryview) -> bool:
    return bytes(data[: len(MAGIC)]) == MAGIC


def _header(data: memoryview) -> tuple[Table, list[Table]]:
    if len(data) < _HEADER_AT:
        raise ModelError("its header lies outside the file")
    (end,) = struct.unpack_from("<Q", data, _HEADER_AT - 8)
    root = parse(data[_HEADER_AT:end], _HEADER)
    return root, (root.table(1) or Table()).tables(0)


def _section(table: Table) -> Section:
    items = {pair.text(0): (pair.table(2) or Table()).text(0) for pair in table.tables(0)}
    span = table.get(_BEGIN, "Q"), table.get(_END, "Q")
    return Section(table.get(_KIND, "B"), items.get("model_type", _MAIN).lower(), *span)


def read_bundle(data: memoryview) -> Bundle:
    try:
        sections = list(map(_section, _header(data)[1]))
        end = _HEADER_AT
        for section in sorted(sections, key=lambda section: section.start):
            if not end <= section.start <= (end := section.stop) <= len(data):
                raise ModelError(
                    f"a section lies at bytes {section.start:,} to {section.stop:,}, which "
                    + ("overlap another" if end <= len(data) else f"are beyond its {len(data):,}")
                )
    except ModelError as error:
        raise ModelError(f"the bundle is damaged or cut short: {error}") from None
    if (version := struct.unpack_from("<I", data, len(MAGIC))[0]) != _VERSION:
        raise ModelError(f"the bundle has format {version}, and only {_VERSION} is supported")
    if any(s.kind == _WEIGHTS and s.model_type == _MAIN for s in sections):
        raise ModelError(
            "the bundle keeps its weights apart from its model, which is not supported"
        )
    main = next((s for s in sections if (s.kind, s.model_type) == (_MODEL, _MAIN)), None)
    if not main:
        raise ModelError(f"the bundle has no model of the type {_MAIN}")
    return Bundle(data, sections, main)


def bundled(bundle: Bundle, model: Sequence[Chunk]) -> list[Chunk]:
    """The bundle with this main model. If its size differs, the sections behind it move."""
    data, (_, _, start, stop), size = bundle.data, bundle.main, sum(map(len, model))
    if size == stop - start:
        return [data[:start], *model, data[stop:]]
    root, tables = _header(data)
    following = min((s.start for s in bundle.sections if s.start >= stop), default=len(data))
    padding = -(start + size) % _BLOCK * (following < len(data))
    for table, section in zip(tables, bundle.sections, strict=True):
        shift = (start + size + padding - following) * (section.start >= stop)
        end = start + size if section is bundle.main else section.stop + shift
        table.set(_BEGIN, "Q", section.start + shift).set(_END, "Q", end)
    header, first = b"".join(serialize(root, b"")), min(s.start for s in bundle.sections)
    lead = bytes(data[: _HEADER_AT - 8]) + struct.pack("<Q", _HEADER_AT + len(header)) + header
    if len(lead) > first:
        raise ModelError("the bundle's header has no room for the new size of its model")
    return [lead.ljust(first, b"\0"), data[first:start], *model, bytes(padding), data[following:]]

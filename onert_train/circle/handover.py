"""A file on its way to Google's quantizer and back."""

from collections.abc import Iterator

from . import schema
from .attachments import append_zip, read_attachments
from .indexed import BY_POSITION
from .reader import operator_number
from .tree import Table, Vector, parse
from .versions import RELEASE_ENTRY
from .writer import laid_out


def _tensors(root: Table) -> Iterator[tuple[Table, list[Table]]]:
    for subgraph in root.tables(schema.Model.SUBGRAPHS):
        yield subgraph, subgraph.tables(schema.Subgraph.TENSORS)


def for_quantizer(data: memoryview) -> tuple[bytes, list[list[str]]]:
    """The file, and its tensors' names by subgraph.

    The quantizer knows a tensor by its name, and an operator only by the newer of its two codes.
    """
    root, taken, names = parse(data, schema.MODEL), set[str](), list[list[str]]()
    for code in root.tables(schema.Model.OPERATOR_CODES):
        code.set(schema.OperatorCode.CODE, "i", operator_number(code))
    for _, tensors in _tensors(root):
        names.append([])
        for tensor in tensors:
            name = tensor.text(schema.Tensor.NAME) or "tensor"
            while name in taken:
                name = f"{name}/{len(taken)}"
            taken.add(name)
            names[-1].append(name)
            tensor.children[schema.Tensor.NAME] = Vector.text(name)
    return b"".join(laid_out(data, root)), names


def from_quantizer(converted: memoryview, original: memoryview) -> bytes:
    """With the original's names at its inputs and outputs, and with its appended files."""
    root, old = parse(converted, schema.MODEL), parse(original, schema.MODEL)
    for (subgraph, tensors), (before, earlier) in zip(_tensors(root), _tensors(old), strict=True):
        for side in schema.Subgraph.INPUTS, schema.Subgraph.OUTPUTS:
            for now, then in zip(subgraph.numbers(side), before.numbers(side), strict=True):
                name = earlier[then].text(schema.Tensor.NAME)
                tensors[then].children[schema.Tensor.NAME] = Vector.text(f"{name}/quantized")
                tensors[now].children[schema.Tensor.NAME] = Vector.text(name)
        _leave_open(subgraph, tensors, len(earlier))
    stale, entries = {*BY_POSITION, RELEASE_ENTRY}, root.editable_tables(schema.Model.METADATA)
    entries[:] = [entry for entry in entries if entry.text(schema.Entry.NAME) not in stale]
    return b"".join(append_zip(laid_out(converted, root), read_attachments(original)))


def _leave_open(subgraph: Table, tensors: list[Table], first_new: int) -> None:
    """The results of its conversions lose the open sizes of their operands."""
    sides = schema.Operator.INPUTS, schema.Operator.OUTPUTS
    for operator in subgraph.tables(schema.Subgraph.OPERATORS):
        operands, results = (operator.numbers(slot) for slot in sides)
        for index in (index for index in results if index >= first_new):
            if signature := tensors[operands[0]].vector(schema.Tensor.SIGNATURE):
                tensors[index].children[schema.Tensor.SIGNATURE] = signature

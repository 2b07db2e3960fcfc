"""Models as C arrays, the form in which microcontroller firmware holds them."""

import re
from pathlib import Path

from ..errors import ModelError
from . import schema

HEADER_SUFFIXES = (".h", ".hh", ".hpp")
C_SUFFIXES = (*HEADER_SUFFIXES, ".c", ".cc", ".cpp", ".cxx")

_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|//[^\n]*", re.DOTALL)
# A name, its brackets, any attributes, and the initializer.
_ARRAY = re.compile(r"\b(\w+)\s*\[[^\][]*\][^=;{}[\]]*=\s*\{([^{}]*)(\}?)")
_INTEGER = re.compile(r"(-?(?:0[xX][0-9a-fA-F]+|[1-9][0-9]*|0))[uU]?")
_BYTES_PER_LINE = 16
_ALIGNMENT = 16  # tflite-micro's kernels read the weights in place.
# The keywords of C and C++, predefined macros, and names that every sketch has.
_RESERVED_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum
    explicit export extern false float for friend goto if inline int linux long loop main
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
    register reinterpret_cast requires restrict return setup short signed sizeof static
    static_assert static_cast std struct switch template tflite this thread_local throw true try
    typedef typeid typename typeof union unix unsigned using virtual void volatile wchar_t while
    xor xor_eq
"""


def is_c_source(path: Path) -> bool:
    return path.suffix.lower() in C_SUFFIXES


def read_c_array(path: Path) -> tuple[str, bytes]:
    """Return the name and the bytes of the one array in a C file that holds a model."""
    source = _COMMENT.sub(" ", path.read_text(encoding="utf-8", errors="replace"))
    models = {}
    for name, initializer, closing_brace in _ARRAY.findall(source):
        cells = initializer.replace(",", " ").split()
        start = _parse_bytes(cells[:8])
        if start and schema.read_identifier(memoryview(start)) in (schema.TFLITE, schema.CIRCLE):
            content = _parse_bytes(cells)
            if content is None or not closing_brace:
                raise ModelError(f"its array {name} is cut short, or holds more than bytes")
            models[name] = content
    if not models:
        raise ModelError(
            "it has no array with a TFLite or circle model. If it only declares one, give the file "
            "that defines it"
        )
    if len(models) > 1:
        raise ModelError(f"it holds several models ({', '.join(models)}); give each its own file")
    return models.popitem()


def _parse_bytes(cells: list[str]) -> bytes | None:
    """Return the values of C integer literals, or None if any is not a signed or unsigned byte."""
    values = {}
    for cell in set(cells):
        literal = _INTEGER.fullmatch(cell)
        if not literal or not -128 <= int(literal[1], 0) <= 255:
            return None
        values[cell] = int(literal[1], 0) % 256
    return bytes(map(values.__getitem__, cells))


def choose_array_name(path: Path) -> str:
    """Return the name of the model in an existing file, or else an identifier like the file's."""
    try:
        return read_c_array(path)[0]  # The firmware refers to it.
    except (OSError, ModelError):
        name = re.sub("[^A-Za-z0-9]+", "_", path.stem).strip("_")
    if not name:
        return "model"
    return f"model_{name}" if name[0].isdigit() or name in _RESERVED_WORDS.split() else name


def has_other_code(path: Path) -> bool:
    """Return whether a path is an existing C file with anything that `format_c_array` lacks."""
    if not (is_c_source(path) and path.is_file()):
        return False
    try:
        name, content = read_c_array(path)
    except ModelError:
        return True
    is_header = path.suffix.lower() in HEADER_SUFFIXES
    return path.read_bytes() != format_c_array(content, name, is_header)


def format_c_array(content: bytes, name: str, is_header: bool) -> bytes:
    """Return C and C++ source that defines the aligned array `name`, and `name_len`."""
    lines = ["#pragma once", ""] if is_header else []
    lines += ["#ifndef __cplusplus", "#include <stdalign.h>", "#endif", ""]
    array = f"const unsigned char {name}[]"
    length = f"const unsigned int {name}_len"
    if is_header:
        array, length = f"static {array}", f"static {length}"
    else:  # In C++, other files see a constant only if it is declared so.
        lines += [f"alignas({_ALIGNMENT}) extern {array};", f"extern {length};", ""]
    lines.append(f"alignas({_ALIGNMENT}) {array} = {{")
    for start in range(0, len(content), _BYTES_PER_LINE):
        digits = content[start : start + _BYTES_PER_LINE].hex(" ")
        lines.append(f"  0x{digits.replace(' ', ', 0x')},")
    lines += ["};", f"{length} = {len(content)};", ""]
    return "\n".join(lines).encode()

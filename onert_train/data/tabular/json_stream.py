"""Reading one list of a large JSON file item by item, so that memory does not grow with it."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import DataError, import_extra
from ..columns import translate_read_errors
from ..text_files import open_text

_MAX_PART_LENGTH = 1 << 16  # A whole file may be one line.


def iterate_json_list(path: Path, key: str) -> Iterator[Any]:
    """Yield the items of the list under a top-level key, or nothing if there is no such list.

    Fractions are `Decimal`s, since ijson's option for floats refuses integers beyond 64 bits.
    """
    ijson = import_extra("ijson", "images", "Reading COCO's JSON")
    with translate_read_errors(path), open_text(path) as text:
        file = codecs.EncodedFile(text.buffer, "utf-8", text.encoding, errors="replace")
        try:
            yield from ijson.items(file, f"{key}.item")
        except ijson.JSONError as error:
            reason = str(error).splitlines()[0].strip(" .")
            location = f"{path}, line {_find_error_line(ijson, path)}"
            raise DataError(f"{location} is not JSON, or is cut short ({reason})") from None


def _find_error_line(ijson: Any, path: Path) -> int:
    """Parse a damaged file again, line by line, and return the line at which that fails."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events)
    number = 1
    with open_text(path) as text, suppress(ijson.JSONError):
        while part := text.readline(_MAX_PART_LENGTH):
            parser.send(part.encode())
            events.clear()
            number += part.endswith("\n")
        parser.close()
    return number

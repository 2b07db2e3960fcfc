"""Parses the XML files of labelling tools."""

from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from ....errors import DataError


def parse_xml(path: Path, text: str) -> Element:
    """Parse XML with lower-case tags, giving each element the attribute "line" for messages.

    ElementTree's own parser keeps no line numbers.
    """
    parser = expat.ParserCreate()
    builder = TreeBuilder()

    def start_element(tag: str, attributes: Mapping[str, str]) -> None:
        builder.start(tag.casefold(), {**attributes, "line": str(parser.CurrentLineNumber)})

    parser.StartElementHandler = start_element
    parser.CharacterDataHandler = builder.data
    parser.EndElementHandler = lambda tag: builder.end(tag.casefold())
    try:
        parser.Parse(text.rstrip("\0"), True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        raise DataError(f"{path}, line {error.lineno} is not valid XML ({reason})") from None
    return builder.close()

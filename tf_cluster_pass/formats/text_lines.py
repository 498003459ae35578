"""Feeds text to protobuf's parser line by line, with long strings cut into short ones.

The parser matches a string with a regular expression that needs about 100 bytes for each character,
so 20 MB of weights on one line would cost 2 GB. Strings that follow one another are joined by the
format, so the cuts change nothing as long as none falls inside an escape.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator

_LONG_LINE = 2**14
_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_LINE_END = re.compile(r"\r\n?|\n")
_STRING_START = re.compile(r'\s*\w+\s*:\s*"')
_ESCAPE = r"\\(?:[0-7]{1,3}|x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_STRING_PIECE = re.compile(rf'(?:[^"\\]{{1,16}}|{_ESCAPE}){{1,1024}}')


def line_at(text: str, position: int) -> int:
    return 1 + sum(1 for _ in _LINE_END.finditer(text, 0, position))


class TextLines:
    def __init__(self, text: str) -> None:
        self._text = text
        self._count = 0  # of the lines given out
        self._added: list[int] = []  # the numbers of those that only continue a string

    def __iter__(self) -> Iterator[str]:
        for match in _LINE.finditer(self._text):
            self._count += match.end() > match.start()
            start, end = match.span(1)
            opening = end - start > _LONG_LINE and _STRING_START.match(self._text, start, end)
            if opening:
                yield from self._cut(opening, end)
            else:
                yield match[1]

    def _cut(self, opening: re.Match[str], end: int) -> Iterator[str]:
        head, position = opening[0], opening.end()
        while piece := _STRING_PIECE.match(self._text, position, end):
            yield f'{head}{piece[0]}"'
            self._count += 1
            self._added.append(self._count)
            head, position = '"', piece.end()
        yield head + self._text[position:end]

    def line_in_file(self, parser_line: int | None) -> int:
        """The file's number for a line as the parser counts, or else for the last one given."""
        line = parser_line or self._count
        return line - bisect_right(self._added, line)

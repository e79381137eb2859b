"""Finds where a CSV or TSV file can be cut: at line ends outside quotes.

As spreadsheets and Python's `csv` read it, a quote opens a field only at the field's start, and is
plain text elsewhere. So whether a line end is quoted depends on the dialect, which the file does
not state. It is never guessed: a cut must lie outside quotes in every dialect that is possible.

It also depends on all that comes before. But if the bytes just before a cut leave the same state
whether they began inside quotes or outside, nothing earlier can matter. Only where that test fails,
as it does far from any quote, is the file read from the last cut on.
"""

import codecs
import re

from crail.client.core.splits.records import Pread

_FIRST_WINDOW = 4 << 10
_LOOK_BACK = 64 << 10
_LARGEST_WINDOW = 4 << 20
_SEPARATORS = b",", b";", b"\t", b"|"
_ANY_LINE_END = re.compile(rb"\r\n|\r|\n")
# Spreadsheets may put blank lines, or a line that names the separator, above the header.
_ABOVE_HEADER = re.compile(rb'(?:"?sep=.?"?)?[\r\n]*', re.IGNORECASE)
# The meaning of these depends on the next byte, so a scan never pauses after one.
_UNDECIDED = b'"\\'
# How many bytes before a quote decide whether it opens a field.
_CONTEXT = 2


class _Dialect:
    """`openers` are what can stand before a field's opening quote."""

    def __init__(self, openers: list[bytes], has_backslash_escapes: bool) -> None:
        text, escaped = (rb'[^"\\]*+', rb'""|\\.') if has_backslash_escapes else (rb'[^"]*+', b'""')
        rest = rb'%s(?:(?:%s)%s)*"(?!")' % (text, escaped, text)
        stray = b"".join(b"(?<!%s)" % re.escape(opener) for opener in openers) + b'"'
        self._stray_quote = re.compile(stray)
        self._rest_of_field = re.compile(rest, re.DOTALL)
        self._closed_fields = re.compile(rb'(?:[^"]++|%s|"%s)*' % (stray, rest), re.DOTALL)

    def ends_in_quotes(self, data: bytes, start: int, end: int, starts_in_quotes: bool) -> bool:
        if starts_in_quotes:
            if not (closed := self._rest_of_field.match(data, start, end)):
                return True
            start = closed.end()
        fields = self._closed_fields.match(data, start, end)
        return fields is None or fields.end() < end

    def first_record(self, data: bytes, line_end: re.Pattern[bytes]) -> tuple[int | None, bool]:
        """Where it ends in `data`, if it does, and whether it has a quote out of place."""
        marks = re.compile(b'"|' + line_end.pattern)
        position, has_stray_quote = _CONTEXT, False
        while mark := marks.search(data, position):
            position = mark.end()
            if mark[0] != b'"':
                return position, has_stray_quote
            if self._stray_quote.match(data, mark.start()):
                has_stray_quote = True
            elif closed := self._rest_of_field.match(data, position):
                position = closed.end()
                if not (data.startswith(_SEPARATORS, position) or line_end.match(data, position)):
                    has_stray_quote = True
            else:
                break
        return None, has_stray_quote


class CsvScanner:
    """Moves forward through a file. `sample` is its first bytes, and `separator` its usual one."""

    def __init__(
        self, pread: Pread, size: int, sample: bytes, separator: bytes, delimiter: bytes
    ) -> None:
        self._pread = pread
        self._size = size
        self._delimiter = delimiter
        self._is_by_lines = delimiter in (b"\n", b"\r\n", b"\r")
        self._line_end = _ANY_LINE_END if self._is_by_lines else re.compile(re.escape(delimiter))
        self._dialects = _possible_dialects(sample, separator, delimiter)
        self._first = len(codecs.BOM_UTF8) if sample.startswith(codecs.BOM_UTF8) else 0
        self._position = self._first
        # For each dialect, whether the position is inside quotes.
        self._in_quotes = [False] * len(self._dialects)

    async def header_size(self) -> int:
        """Where the first record ends. Call it once, before `cuts`."""
        start = self._first
        while (end := await self._next_record(start + 1)) < self._size:
            if not _ABOVE_HEADER.fullmatch(await self._pread(min(end - start, 16), start)):
                break
            start = end
        if end < self._size:
            end = await self._end_of_header(start, end)
        if self._is_by_lines:
            # Readers differ on whether a lone CR or LF ends a record, so go by the header's end.
            ending = await self._pread(min(2, end), max(0, end - 2))
            if ending == self._delimiter == b"\r\n":
                self._line_end = re.compile(b"\r\n")
            elif ending.endswith(b"\n"):
                self._line_end = re.compile(b"\n")
        return end

    async def cuts(self, split_size: int) -> list[int]:
        """The start of the first record at or after each multiple of `split_size`, once each."""
        cuts, target = [], split_size
        while target < self._size:
            cut = self._position if self._position >= target else await self._next_record(target)
            if cut >= self._size:
                break
            cuts.append(cut)
            target = cut - cut % split_size + split_size
        return cuts

    async def _end_of_header(self, start: int, end: int) -> int:
        """All dialects end a record at `end`, but in the file's own that may not be the first.

        Too long a header would repeat rows in every split. So where the dialects differ, only those
        count in which it has no stray quote. If that does not settle it, the file is not cut.
        """
        data, base = await self._read(start, min(end, start + _LARGEST_WINDOW))
        readings = [dialect.first_record(data, self._line_end) for dialect in self._dialects]
        if len({found for found, _ in readings}) == 1:
            return end
        ends = {found for found, has_stray_quote in readings if found and not has_stray_quote}
        if len(ends) == 1:
            return base + ends.pop()
        self._position = self._size
        return self._size

    async def _next_record(self, target: int) -> int:
        """Moves to the first record that begins at or after `target`, or to the file's end."""
        overlap = len(self._delimiter) + 1
        await self._move_near(target - overlap)
        window = _FIRST_WINDOW
        while True:
            data, base = await self._read(self._position, self._position + window)
            is_last = base + len(data) >= self._size
            is_all_quoted = any(self._in_quotes) and data.find(b'"', _CONTEXT) < 0
            began_at = self._position
            for found in () if is_all_quoted else self._line_end.finditer(data, _CONTEXT):
                # A CR at the window's end may be half of a CRLF.
                if target <= base + found.end() and (found.end() < len(data) or is_last):
                    self._scan(data, base, found.end())
                    if not any(self._in_quotes):
                        return self._position
            self._scan(data, base, len(data[:-overlap].rstrip(_UNDECIDED)))
            if is_last or (self._position == began_at and window == _LARGEST_WINDOW):
                self._position = self._size
                return self._size
            window = min(2 * window, _LARGEST_WINDOW)

    async def _move_near(self, target: int) -> None:
        """Moves to `target`, or to a little before it."""
        if target - self._position > _LOOK_BACK and await self._jump(target):
            return
        while (began_at := self._position) < target:
            data, base = await self._read(began_at, min(target, began_at + _LARGEST_WINDOW))
            self._scan(data, base, len(data.rstrip(_UNDECIDED)))
            if self._position == began_at:
                return

    async def _jump(self, target: int) -> bool:
        """Moves near `target`, if the bytes just before it settle the state there."""
        data, base = await self._read(target - _LOOK_BACK, target)
        start = len(data) - len(data[_CONTEXT:].lstrip(_UNDECIDED)) + 1
        end = len(data.rstrip(_UNDECIDED))
        if start >= end:
            return False
        from_outside, from_inside = (
            [dialect.ends_in_quotes(data, start, end, in_quotes) for dialect in self._dialects]
            for in_quotes in (False, True)
        )
        if from_outside == from_inside:
            self._position, self._in_quotes = base + end, from_outside
        return from_outside == from_inside

    def _scan(self, data: bytes, base: int, end: int) -> None:
        """Moves forward to `end` in `data`, which lies at `base` in the file."""
        if (start := self._position - base) < end:
            if _may_change_state(data, start, end):
                self._in_quotes = [
                    dialect.ends_in_quotes(data, start, end, in_quotes)
                    for dialect, in_quotes in zip(self._dialects, self._in_quotes, strict=True)
                ]
            self._position = base + end

    async def _read(self, start: int, end: int) -> tuple[bytes, int]:
        """The bytes with their context, and where that begins. Before the text, it is newlines."""
        base = start - _CONTEXT
        first = max(base, self._first)
        return b"\n" * (first - base) + await self._pread(end - first, first), base


def _may_change_state(data: bytes, start: int, end: int) -> bool:
    """A pair of quotes never does: it is an empty field, an escaped quote or plain text."""
    if data.find(b'"', start, end) < 0:
        return False
    are_all_paired = data.count(b'"', start, end) == 2 * data.count(b'""', start, end)
    return not are_all_paired or data.find(b'\\"', start, end) >= 0


def _possible_dialects(sample: bytes, usual: bytes, delimiter: bytes) -> list[_Dialect]:
    choices = []
    for separator in [each for each in _SEPARATORS if each == usual or each in sample]:
        choices.append([separator])
        if separator + b' "' in sample:
            choices.append([separator, separator + b" "])
    line_ends = list({b"\r", b"\n", delimiter[-1:]})
    return [_Dialect(line_ends + each, escapes) for each in choices for escapes in (False, True)]

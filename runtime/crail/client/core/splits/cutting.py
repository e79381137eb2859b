"""Decides, when a set is created, how a file is cut if its delimiter alone cannot say."""

import functools
import posixpath
import re

from crail.client.core.splits.csv import CsvScanner
from crail.client.core.splits.records import pread
from crail.client.core.version import FileVersion
from crail.wire import limits
from crail.wire.splits import CUT, FileCuts

_SAMPLE_BYTES = 64 << 10
_SEPARATORS = {".csv": b",", ".tsv": b"\t"}
# Formats whose bytes mean nothing without the rest of the file. These have no reliable signature.
_WHOLE_SUFFIXES = {".br", ".deflate", ".lz4", ".lzma", ".lzo", ".orc", ".snappy", ".tar", ".zz"}
_WHOLE_SIGNATURES = (
    b"\x1f\x8b",  # gzip
    b"\x1f\x9d",  # compress
    b"BZh",
    b"\xfd7zXZ\0",
    b"\x28\xb5\x2f\xfd",  # Zstandard
    b"\x50\x2a\x4d\x18",  # Zstandard, as pzstd writes it
    b"\x04\x22\x4d\x18",  # LZ4
    b"\xff\x06\0\0sNaPpY",
    b"PK\3\4",  # zip, and so xlsx
    b"7z\xbc\xaf\x27\x1c",
    b"PAR1",
    b"ARROW1",
    b"Obj\1",  # Avro
    b"\x89HDF",
    b"\xff\xfe",  # The byte order marks of UTF-16 and UTF-32.
    b"\xfe\xff",
    b"\0\0\xfe\xff",
)
# UTF-16 or UTF-32 without a byte order mark, where a line end is more than its one byte.
_WIDE_LINE_END = re.compile(rb"[\r\n]\0|\0[\r\n]")


async def find_cuts(file: FileVersion, split_size: int, delimiter: bytes) -> FileCuts | None:
    """None for a file in which any delimiter ends a record. Its workers then find the cuts."""
    read = functools.partial(pread, file)
    suffix = posixpath.splitext(file.path)[1].lower()
    sample = await read(_SAMPLE_BYTES, 0)
    is_wide = delimiter[-1] in b"\r\n" and _WIDE_LINE_END.search(sample)
    if is_wide or suffix in _WHOLE_SUFFIXES or sample.startswith(_WHOLE_SIGNATURES):
        return FileCuts(file.inode, file.size, 0, b"")
    if suffix not in _SEPARATORS:
        return None
    if (count := file.size // split_size) > limits.SPLITS:
        raise ValueError(f"{count} splits are over the limit of {limits.SPLITS}; raise their size")
    scanner = CsvScanner(read, file.size, sample, _SEPARATORS[suffix], delimiter)
    header_size = await scanner.header_size()
    starts = b"".join(map(CUT.pack, await scanner.cuts(split_size)))
    return FileCuts(file.inode, file.size, header_size, starts)

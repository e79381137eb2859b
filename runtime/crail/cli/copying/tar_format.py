"""Opens a tar file, and corrects `tarfile` where it would give a wrong list without an error."""

import importlib
import io
import sys
import tarfile
from typing import IO, Self, cast

from crail.cli.copying.backend import read_chunks
from crail.wire.errors import describe

_DECOMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x5d\0\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
    b"\x04\x22\x4d\x18": "lz4.frame",
}
_MAGIC, _PREFIX = slice(257, 265), slice(345, 500)


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Goes by the first bytes, since a name such as `.tgz` or a URL may not tell."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    module = next((name for magic, name in _DECOMPRESSORS.items() if start.startswith(magic)), None)
    if module is None or start[_MAGIC].startswith(b"ustar"):
        return file
    try:
        stream: IO[bytes] = importlib.import_module(module).open(file)
    except ImportError:
        package = module.removesuffix(".frame")
        raise ImportError(f"its compression needs a package: pip install {package}") from None
    return stream


def open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    file = cast(IO[bytes], _Recorder(stream))
    return tarfile.TarFile(fileobj=file, tarinfo=_Header, encoding="utf-8")


def check_rest(stream: IO[bytes]) -> None:
    """Reads on from the last member to the end, where a compressed archive has its checksum.

    A block of zeros ends a tar, so a zeroed header would hide all the members after it.
    """
    for chunk in read_chunks(stream):
        places = range(_MAGIC.start, len(chunk), tarfile.BLOCKSIZE)
        if any(chunk.startswith(b"ustar", place) for place in places):
            raise tarfile.ReadError(
                "members follow its end, so it is damaged, or is several archives joined; "
                "`tar --ignore-zeros` unpacks those"
            )


class _Recorder(io.RawIOBase):
    """Remembers the last block that was read, since `tarfile` does not keep a member's header."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.last_block = b""
        self._stream = stream

    def read(self, size: int = -1, /) -> bytes:
        data = self._stream.read(size)
        self.last_block = data[: tarfile.BLOCKSIZE]
        return data

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            member = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            # `tarfile` would take a bad or missing header for the archive's end.
            what = "it is damaged or cut short" if archive.offset else "it is not a tar file"
            raise tarfile.ReadError(f"{what}: {describe(error)}") from None
        # An incremental GNU archive has a time where POSIX has the start of a long name.
        header = cast(_Recorder, archive.fileobj).last_block
        time = header[_PREFIX].partition(b"\0")[0]
        if header[_MAGIC] == tarfile.GNU_MAGIC and time.isdigit():
            member.name = member.name.removeprefix(f"{time.decode()}/")
        return member

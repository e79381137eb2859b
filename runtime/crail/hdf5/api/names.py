"""Names are stored as bytes. Users give and get them as text wherever that is possible."""


def to_bytes(name: object) -> bytes:
    if isinstance(name, str):
        return name.encode()
    if isinstance(name, bytes):
        return bytes(name)
    raise TypeError(f"a name is a str or bytes, not {type(name).__name__}")


def to_text(name: bytes) -> str | bytes:
    """As in h5py, a name that is not UTF-8 stays bytes."""
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name


def is_utf8(name: bytes) -> bool:
    return not name.isascii() and name.decode(errors="ignore").encode() == name

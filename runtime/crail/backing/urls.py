"""Opens a bucket by its URL."""

import importlib.util
from collections.abc import Callable

import fsspec

from crail.backing.bucket import Bucket
from crail.backing.credentials import Redactor
from crail.backing.directory import DirectoryBucket
from crail.backing.filesystem import FileSystemBucket
from crail.backing.retries import Retrier
from crail.wire.urls import URL_EXAMPLE, parse_url


def open_bucket(
    text: str,
    patience: float = 60.0,
    on_trouble: Callable[[str | None], None] | None = None,
    write_back: bool = False,
) -> Bucket:
    """Makes no request yet. A request is retried until it has got no further for `patience`."""
    whole, url, secrets = parse_url(text)
    retrier, redactor = Retrier(patience, on_trouble), Redactor(secrets)
    scheme = url.partition("://")[0]
    if scheme == "file":
        return DirectoryBucket(url, retrier, follows_links=not write_back)
    if scheme == "s3":
        if importlib.util.find_spec("s3fs") is None:
            raise ValueError("S3 support needs s3fs: pip install '.[s3]' in Crail's checkout")
        from crail.backing.s3 import S3Bucket

        return S3Bucket(url, retrier, redactor)
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ValueError(f"{url} needs a package that is not installed: {error}") from None
    except ValueError:
        raise ValueError(f"fsspec knows no {scheme}://; {URL_EXAMPLE}") from None
    return FileSystemBucket(url, retrier, redactor, whole)

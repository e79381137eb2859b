import errno
import os
import secrets
import shutil
from pathlib import Path, PurePosixPath

import click

import crail
from crail.cli.options import is_in_store, store_path
from crail.wire.paths import join, normalize

_CHUNK = 8 << 20


@click.command()
@click.option("-r", "--recursive", is_flag=True, help="Copy a directory with all that it holds.")
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DST")
def cp(recursive: bool, source: str, target: str) -> None:
    """Copy to or from the store, whose side is written crail:///path.

    As with cp, SRC goes inside DST if that is a directory.
    """
    if is_in_store(source) == is_in_store(target):
        raise click.UsageError("one of SRC and DST must be in the store, as crail:///path")
    with crail.connect() as fs:
        if is_in_store(target):
            path = normalize(store_path(target))
            (found,) = fs.stat_many([path])
            if found and found.is_dir:
                path = join(path, os.path.basename(source.rstrip("/")))
            _upload(fs, Path(source), path, recursive)
        else:
            path, local = normalize(store_path(source)), Path(target)
            _download(
                fs, path, local / PurePosixPath(path).name if local.is_dir() else local, recursive
            )


def _upload(fs: crail.Client, local: Path, path: str, recursive: bool) -> None:
    if local.is_dir():
        _require(recursive, str(local))
        fs.mkdir(path)
        for child in local.iterdir():
            _upload(fs, child, join(path, child.name), recursive)
    else:
        with local.open("rb") as reader, fs.open(path, "wb") as writer:
            shutil.copyfileobj(reader, writer, _CHUNK)


def _download(fs: crail.Client, path: str, local: Path, recursive: bool) -> None:
    if fs.stat(path).is_dir:
        _require(recursive, path)
        local.mkdir(parents=True, exist_ok=True)
        for name in fs.listdir(path):
            _download(fs, join(path, name), local / name, recursive)
        return
    partial = local.with_name(f".crail-{secrets.token_hex(6)}")
    try:
        with fs.open(path) as reader, partial.open("xb") as writer:
            shutil.copyfileobj(reader, writer, _CHUNK)
        partial.replace(local)
    finally:
        partial.unlink(missing_ok=True)


def _require(recursive: bool, directory: str) -> None:
    if not recursive:
        raise IsADirectoryError(errno.EISDIR, "Is a directory; copy it with -r", directory)

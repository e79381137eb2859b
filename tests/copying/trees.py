"""Trees of files, as mappings from relative paths to bytes."""

import os

from crail.cli.copying.backend import Operand
from crail.cli.copying.mirror import Mirror, list_source
from crail.cli.copying.transfer import Transfer
from crail.cli.copying.walk import Links, Walker
from crail.cli.failures import PathErrors
from tests.data import noise

DATA = noise(9_000_000)
TREE = {
    "empty": b"",
    "a b%20#*[x]": b"odd",
    "日本語/-r": DATA[:20_000],
    "sub/deep/large": DATA,
    "sub/medium": DATA[:300_000],
    **{f"many/{n}": b"%d" % n for n in range(600)},
}


def plant(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def put_tree(fs, root, files):
    fs.put_many({f"{root}/{name}": data for name, data in files.items()})


def on_disk(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def stored(fs, root="/"):
    files = (path for path, stat in fs.walk(root) if not stat.is_dir)
    return {os.path.relpath(path, root): fs.get(path) for path in files}


def ids(fs, root):
    """A file's id changes whenever it is written."""
    return {os.path.relpath(path, root): stat.id for path, stat in fs.walk(root) if not stat.is_dir}


def sync_here(source, source_path, target, target_path):
    """Does `sync --delete` in this process, between backends that the test has made."""
    origin = Operand(source_path, source, source_path, "", source_path)
    destination = Operand(target_path, target, target_path, "", target_path)
    with PathErrors() as errors:
        tree = list_source(origin, destination, Walker(target, Links.INSIDE, errors))
        Mirror(tree, destination, True, Transfer(target, 4, errors), errors, True).apply()


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]

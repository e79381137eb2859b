"""A container of any format opens for good, and the newest sample leaves nothing out."""

import errno
import typing
import zipfile

import pytest

from crail import h5
from crail.hdf5.container.directory import ContainerDirectory
from crail.hdf5.container.head import FORMAT
from crail.hdf5.iod import records, types
from crail.hdf5.transfer.exporting import export_file
from crail.hdf5.transfer.transfers import Progress
from crail.wire.framing import decode
from tests.cluster import Cluster
from tests.compat.container import USER_BLOCK
from tests.compat.sample import SAMPLES
from tests.process.hdf5.h5same import compare


@pytest.fixture(scope="module")
def fs():
    with Cluster(datanodes=1) as cluster:
        cluster.add_objectserver()
        yield cluster.connect()


def restore(fs, number, folder):
    with zipfile.ZipFile(SAMPLES / f"container-{number}.zip") as archive:
        archive.extract("expected.h5", folder)
        fs.put_many({f"/{folder.name}/{name}": archive.read(name) for name in archive.namelist()})
    return f"/{folder.name}/container"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_it_is_read_and_written_on(fs, tmp_path, number):
    path, exported = restore(fs, number, tmp_path), tmp_path / "exported.h5"
    with h5.File(path, "a", client=fs) as f:
        f["grid"][0] = 0
        del f["shuffled"]
    with h5.File(path, version="sample", client=fs) as f:
        export_file(f, exported, Progress())
    assert compare(tmp_path / "expected.h5", exported) == []
    assert exported.read_bytes().startswith(USER_BLOCK)


def test_a_newer_format_is_refused_and_left_alone(fs, tmp_path):
    path = restore(fs, FORMAT, tmp_path)
    head = fs.get(f"{path}/head")
    newer = fs.put(f"{path}/head", head[:8] + (FORMAT + 1).to_bytes(4) + head[12:])
    for mode in "r", "a", "w", "x":
        with pytest.raises(OSError, match=f"has format {FORMAT + 1}.*upgrade") as raised:
            h5.File(path, mode, client=fs)
        assert raised.value.errno == errno.ENOTSUP
    assert fs.stat(f"{path}/head").id == newer


def within(value):
    """A record and all that it holds, the types that it describes included."""
    yield value
    if isinstance(value, records.Properties | records.Attribute) and value.type:
        yield from within(types.unpack(value.type))
    for part in value if isinstance(value, tuple) else ():
        yield from within(part)


def test_the_newest_sample_holds_every_kind_of_record(fs, tmp_path):
    directory = ContainerDirectory(fs, restore(fs, FORMAT, tmp_path))
    _, head = directory.read_head()
    assert head.sessions
    assert {attempt.failure is None for attempt in head.attempts} == {True, False}
    assert directory.node(head.newest.root).level > 0

    tables = {t.tag: t for t in vars(records).values() if isinstance(t, records.Table)}
    rows = [
        (key[records.ID_BYTES :][:1], value)
        for key, value in directory.tree(head.newest.root).scan(b"")
    ]
    assert {tag for tag, _ in rows} == tables.keys()
    held = [part for tag, value in rows for part in within(tables[tag].parse(decode(value)))]

    def values(record, field):
        return [getattr(part, field) for part in held if isinstance(part, record)]

    assert set(map(type, held)) >= {
        *typing.get_args(types.Type),
        records.DataExtent,
        records.Filter,
    }
    for record, field in (
        (records.Properties, "kind"),
        (records.LinkRecord, "kind"),
        (records.Fragment, "codec"),
    ):
        assert set(values(record, field)) == set(typing.get_args(record.__annotations__[field]))
    assert set(map(type, values(records.Fragment, "data"))) == {
        bytes,
        records.DataExtent,
        type(None),
    }
    assert any(region.mask for region in values(records.Fragment, "region"))
    assert any(values(records.Layout, "virtual"))
    assert any(values(records.Tile, "recent_writes"))
    assert any(values(records.Dataspace, "shrinks"))

"""The fixed properties of a dataset, in the form that reads and writes need."""

from h5py import h5d

from crail.hdf5.api.values import cells, codecs
from crail.hdf5.api.values.cells import Cells
from crail.hdf5.iod.records import Properties


class ArraySpec:
    """What never changes about a dataset: its id, its layout and its codec."""

    def __init__(self, id: bytes, properties: Properties) -> None:
        if properties.layout is None:
            raise TypeError(f"the object is a {properties.kind}, not a dataset")
        self.id = id
        self.layout = properties.layout
        self.codec = codecs.for_description(properties.type)

    def fill(self, unwritten: bool = True) -> Cells:
        """Returns what elements read as before they are written.

        That is zero if the dataset's fill time is "never". With `unwritten=False` it is the fill
        value even then.
        """
        ignored = unwritten and self.layout.fill_time == h5d.FILL_TIME_NEVER
        cell = b"" if ignored else self.layout.fill or b""
        return cells.from_list([cell], self.codec.cell).reshape(())

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crail.hdf5.iod.regions import LARGEST_TILE, Region, choose_tile, union


@st.composite
def regions(draw):
    start, shape = (draw(st.tuples(*[st.integers(least, 4)] * 2)) for least in (0, 1))
    bits = draw(st.lists(st.booleans(), min_size=math.prod(shape), max_size=math.prod(shape)))
    return draw(
        st.sampled_from([Region(start, shape), Region.masked(start, np.reshape(bits, shape))])
    )


def elements(region):
    return {tuple(point) for point in np.argwhere(region.bits()) + region.start}


@given(regions(), regions())
def test_regions_behave_as_sets(a, b):
    assert a.overlaps(b) == bool(elements(a) & elements(b))
    assert elements(union([a, b])) == elements(a) | elements(b)
    assert not a.covers(b) or elements(a) >= elements(b)
    assert a.fits((4, 5)) == all(row < 4 and column < 5 for row, column in elements(a))


def test_tiles_join_small_chunks_and_cut_huge_ones():
    assert choose_tile((8192, 8192), (8192, 8192), (512, 512), 4) == (512, 512)
    assert choose_tile((0, 8), (None, None), (1, 8), 8) == (1024, 8)
    assert choose_tile((1000, 1000), (1000, 1000), None, 8) == (131, 1000)
    assert math.prod(choose_tile((10**5,) * 2, (None,) * 2, (10**4,) * 2, 8)) * 8 <= LARGEST_TILE
    assert choose_tile((3,), (3,), None, 10**8) == (1,)

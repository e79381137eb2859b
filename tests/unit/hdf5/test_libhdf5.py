"""What `libhdf5.py` assumes about h5py's private parts and about libhdf5's structures."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import h5py
import pytest
from h5py import h5a, h5o, h5t

from crail.hdf5.api.values import libhdf5


@pytest.fixture
def file():
    with h5py.File("scratch", "w", driver="core", backing_store=False) as file:
        file.attrs["a"] = 1
        yield file


def lock_is_free():
    """Asks from another thread, because the lock is reentrant."""

    def try_lock():
        if taken := libhdf5.phil.acquire(blocking=False):
            libhdf5.phil.release()
        return taken

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(try_lock).result()


def test_h5py_holds_the_lock_during_its_calls(file):
    seen = []
    h5a.iterate(file["/"].id, lambda name: seen.append(lock_is_free()))
    assert (seen, lock_is_free()) == ([False], True)


def test_our_calls_hold_the_same_lock(file):
    seen = []
    visit = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: seen.append(lock_is_free()) or 0)
    libhdf5.call("H5Aiterate2", file["/"].id, 0, 0, None, visit, None)
    assert (seen, lock_is_free()) == ([False], True)


def test_calls_reach_the_library_that_h5py_uses():
    tid = h5t.STD_I32LE.copy()
    libhdf5.call("H5Tset_precision", tid, ctypes.c_size_t(12))
    assert tid.get_precision() == 12


def test_a_failure_gives_libhdf5s_own_cause():
    with pytest.raises(OSError, match=r"H5Tset_precision failed: .*read-only"):
        libhdf5.call("H5Tset_precision", h5t.STD_I32LE, ctypes.c_size_t(12))


def test_an_address_is_the_one_that_h5py_reports(file):
    for item in file.create_group("g"), file.create_dataset("x", data=1):
        assert libhdf5.address(item.id) == h5o.get_info(item.id).addr

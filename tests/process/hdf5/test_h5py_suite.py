"""Runs the tests that ship with h5py against crail.h5."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import h5py

ROOT = Path(__file__).parents[3]
# Whichever h5py is installed, its tests are run. A release that adds or breaks any fails this one.
COUNTED_WITH, CASES, PASSING = "3.16", 428, 399
REMEDY = (
    f"this is h5py {h5py.__version__}, and the cases were counted with {COUNTED_WITH}. If h5py has "
    "changed, support what is new or add it to LEFT_OUT; update the counts here and in docs/h5py.md"
)
MODULES = "group", "dataset", "attrs", "datatype", "slicing"
LEFT_OUT = {
    "the low-level API": (
        "test_group.test_get_elink_locking_arg",
        "test_dataset.TestCreateLike.test_track_times",
        "test_dataset.TestTrackTimes.test_disable_track_times",
        "test_dataset.TestRegionRefs.test_scalar_dataset",
        "test_dataset.TestLowOpen.test_dapl",
        "test_attrs.TestCreate.test_named",
    ),
    "local files and file objects": (
        "test_group.TestCopy.test_copy_external_links",
        "test_dataset.test_get_chunk_details",
        "test_dataset.test_chunk_iter",
        "test_dataset.test_zero_storage_size",
        "test_dataset.test_dset_chunk_cache",
        "test_dataset.test_vlen_spacepad",
        "test_dataset.test_vlen_nullterm",
    ),
    "values in external files": ("test_dataset.TestExternal",),
    "scale-offset loses nothing until export": (
        "test_dataset.TestCreateScaleOffset.test_float",
        "test_dataset.TestCreateScaleOffset.test_int_with_minbits_lossy",
    ),
}


def test_h5pys_own_tests_pass_but_for_the_known_few(hdf5_cluster, tmp_path):
    files = [Path(h5py.__file__).with_name("tests") / f"test_{name}.py" for name in MODULES]
    options = "-c", os.devnull, "-p", "no:cacheprovider", "-p", "tests.process.hdf5.as_h5py"
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", *options, "--tb=no", f"--junitxml={report}", *files]
    # Only the outcomes are read, so other plugins and rewritten assertions would just cost time.
    lean = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "--assert=plain"}
    subprocess.run(command, cwd=ROOT, env=os.environ | hdf5_cluster.environment | lean, check=False)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [
        f"{case.get('classname').rpartition('tests.')[2]}.{case.get('name')}"
        for case in cases
        if len(case)
    ]
    known = tuple(name for names in LEFT_OUT.values() for name in names)
    assert [name for name in failed if not name.startswith(known)] == [], REMEDY
    assert (len(cases), len(cases) - len(failed)) == (CASES, PASSING), REMEDY

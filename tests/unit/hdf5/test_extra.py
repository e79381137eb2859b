"""An install without the `hdf5` extra works, and says what to install when HDF5 is asked for."""

import subprocess
import sys

import pytest

WITHOUT_A_MODULE = """
import sys
sys.modules[sys.argv[1]] = None
try:
    from crail import h5
except ImportError as error:
    print(error)
"""

PLAIN_USE = """
import sys
import crail
import crail.integrations.fsspec
from crail.cli import main
for name in crail.__all__:
    getattr(crail, name)
for arguments in ["--help"], ["h5", "ls", "--help"], ["objectserver", "--help"]:
    main(arguments, standalone_mode=False)
print(sorted(sys.modules.keys() & {"numpy", "h5py", "crail.hdf5"}))
"""


def last_line_of(program, *arguments):
    output = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    return output.splitlines()[-1]


@pytest.mark.parametrize("missing", ["numpy", "h5py"])
def test_a_missing_module_is_reported_with_its_remedy(missing):
    remedy = "pip install '.[hdf5]' in Crail's checkout"
    assert last_line_of(WITHOUT_A_MODULE, missing) == f"HDF5 support needs {missing}: {remedy}"


def test_the_store_and_the_command_line_import_neither():
    assert last_line_of(PLAIN_USE) == "[]"

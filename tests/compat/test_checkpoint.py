"""A trainer goes on from a checkpoint that an earlier release saved."""

import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from crail.torch import CheckpointReader
from tests.compat.checkpoint import WEIGHTS, make_loader
from tests.compat.sample import SAMPLES


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_it_has_its_weights_and_gets_just_the_samples_that_it_had_not_seen(make_cluster):
    fs = make_cluster(0).connect()
    with zipfile.ZipFile(SAMPLES / "checkpoint-1.zip") as archive:
        fs.put_many({f"/checkpoint/{name}": archive.read(name) for name in archive.namelist()})
    loader = make_loader(fs)
    state = {"weights": torch.zeros(3, 4), "seen": b"", "loader": loader}
    dcp.load(state, storage_reader=CheckpointReader("/checkpoint", client=fs))
    assert torch.equal(state["weights"], WEIGHTS)
    assert len(state["seen"]) == 10
    assert sorted([*state["seen"], *map(int, loader)]) == list(range(20))

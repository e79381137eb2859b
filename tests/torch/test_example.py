"""The manual's program runs. The training example is killed, and goes on."""

import re
import runpy

import torch._dynamo  # noqa: F401 - An optimizer imports it, which takes each rank seconds.

import crail
from tests.manual import DOCS, examples
from tests.torch.jobs import run_ranks

EXAMPLE = runpy.run_path(str(DOCS.parent / "examples/train.py"))


def test_the_manuals_program_trains(fs):
    def program(_):
        exec("\n".join(examples("pytorch.md", "python")), names := {})
        return names["loader"].epoch

    assert run_ranks(1, program, distributed=False) == [2]
    assert fs.exists("/ckpt/latest/.metadata")
    fs.remove_splits("train")


def test_training_goes_on_after_a_kill_with_fewer_ranks(fs, capfd):
    def run(ranks, *arguments):
        options = EXAMPLE["parse_options"](["--kib=128", "--save-every=10", *arguments])
        outcomes = run_ranks(ranks, lambda _: EXAMPLE["train"](options) or "finished")
        return outcomes, capfd.readouterr().out

    outcomes, before = run(2, "--die-at=25")
    assert "finished" not in outcomes
    outcomes, after = run(1, "--workers=0")
    assert outcomes == ["finished"]
    assert re.match("resumed at step [12]0, in epoch 0", after)
    first, *_, last = map(float, re.findall(r"loss (\S+)", before + after))
    assert last < first

    loader = crail.torch.SplitLoader("train", EXAMPLE["read"], None)
    total = sum(1 for _ in loader)
    one, two = map(int, re.findall(r"with (\d+) samples", after))
    assert total <= one < 2 * total
    assert two - one == total

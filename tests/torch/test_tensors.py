"""The client takes CPU tensors wherever it takes buffers."""

import gc
import subprocess
import sys

import pytest
import torch

from crail.client.core.buffers import readable_bytes

DTYPES = ["bfloat16", "float16", "float32", "float8_e4m3fn", "complex64", "int64", "uint8", "bool"]


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (300, 250)])
def test_a_tensor_comes_back_as_it_was(fs, home, dtype, shape):
    tensor = (torch.rand(shape) * 9).floor().to(getattr(torch, dtype))
    fs.put(f"{home}/one", tensor)
    fs.put_many({f"{home}/many": tensor})
    with fs.open(f"{home}/written", "wb") as file:
        file.write(tensor)
    one, many, read = (torch.empty_like(tensor) for _ in range(3))
    assert fs.get_into(f"{home}/one", one) == tensor.nbytes
    assert fs.get_many_into({f"{home}/many": many}) == [tensor.nbytes]
    with fs.open(f"{home}/written") as file:
        file.readinto(read)
    assert bits(one) == bits(many) == bits(read) == bits(tensor)


def test_a_tensor_is_not_copied_and_outlives_its_name():
    tensor = torch.zeros(4, 1 << 20, dtype=torch.bfloat16)
    view = readable_bytes(tensor[2])
    tensor[2] = 1
    del tensor
    gc.collect()
    assert view.tobytes() == b"\x80\x3f" * (1 << 20)


def test_a_view_is_stored_as_its_values(fs, home):
    table = torch.randn(6, 4, dtype=torch.complex64, requires_grad=True)
    for view in table.T, table[1:3], table[:, 1], table.conj(), table.conj().imag:
        fs.put(f"{home}/view", view)
        fs.get_into(f"{home}/view", found := torch.empty(view.shape, dtype=view.dtype))
        assert torch.equal(found, view)


def test_a_parameter_is_filled_in_place_and_can_still_be_freed(fs, home):
    weight = torch.nn.Linear(3, 2).weight
    fs.put(f"{home}/ones", torch.ones(2, 3))
    fs.get_into(f"{home}/ones", weight)
    assert weight.sum() == 6
    weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="freed"):
        fs.put(f"{home}/ones", weight)


def test_a_tensor_that_is_no_plain_memory_is_refused(fs, home):
    fs.put(path := f"{home}/file", bytes(16))
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    for tensor, cause in [
        (torch.ones(4, device="meta"), "on the device meta"),
        (torch.eye(2).to_sparse(), "sparse"),
        (fake, "FakeTensor has no memory"),
    ]:
        for call in fs.put, fs.get_into:
            with pytest.raises(TypeError, match=cause):
                call(path, tensor)
    with pytest.raises(TypeError, match="contiguous"):
        fs.get_into(path, torch.ones(2, 2).T)


def test_the_client_needs_no_torch_and_crail_torch_names_its_extra():
    program = "import sys; sys.modules['torch'] = None; import crail; crail.Client; crail.torch"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.endswith("needs PyTorch: pip install '.[torch]' in Crail's checkout\n")

"""The memory of PyTorch's tensors, which lack the buffer protocol.

This never imports torch: whoever has a tensor has imported it. Nor does it go through
`Tensor.numpy`, which knows no bfloat16 and forbids resizing the tensor ever after.
"""

import ctypes
import functools
import sys
from typing import Any

Tensor = Any


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_memory(tensor: Tensor, writable: bool) -> memoryview:
    """Its elements in row-major order. They are copied only if they do not lie that way."""
    _check_plain(tensor)
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        if writable:
            raise TypeError("the tensor must be contiguous, and no conjugated or negated view")
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if not (size := tensor.nbytes):
        return memoryview(bytearray())
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    # FSDP, for one, frees the storage of parameters that keep their shape.
    if not address or address + size > storage.data_ptr() + storage.nbytes():
        raise TypeError("the tensor's storage has been freed or shrunk")
    memory = _array_type(size).from_address(address)
    memory.owner = storage
    return memoryview(memory).cast("B")


def _check_plain(tensor: Tensor) -> None:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on the device {tensor.device}; use one on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("a sparse, nested or quantized tensor is no plain array; use torch.save")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = type(tensor).__name__
        raise TypeError(f"a {kind} has no memory of its own; use the plain tensor that it wraps")


@functools.lru_cache(maxsize=256)
def _array_type(size: int) -> Any:
    """Making a type takes as long as a small `put`, and ctypes forgets those that are unused."""
    return ctypes.c_ubyte * size

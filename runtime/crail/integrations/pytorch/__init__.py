"""The loader and the checkpoints for PyTorch. `crail.torch` has the public names."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("crail.torch needs PyTorch: pip install '.[torch]' in Crail's checkout")

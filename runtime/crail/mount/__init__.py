"""`crail mount`: the store as a file system, through FUSE."""

import importlib.util

if importlib.util.find_spec("mfusepy") is None:
    raise ModuleNotFoundError(
        "the mount needs mfusepy: pip install '.[mount]' in Crail's checkout", name="mfusepy"
    )

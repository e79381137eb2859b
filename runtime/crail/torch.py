"""PyTorch's data loading and distributed checkpoints, on the store.

loader = crail.torch.SplitLoader("train", read, batch_size=16, num_workers=4)
dcp.save({"loader": loader}, storage_writer=crail.torch.CheckpointWriter("/ckpt/latest"))
"""

from crail.integrations.pytorch.loader import SplitLoader
from crail.integrations.pytorch.reader import CheckpointReader
from crail.integrations.pytorch.writer import CheckpointWriter

__all__ = ["CheckpointReader", "CheckpointWriter", "SplitLoader"]

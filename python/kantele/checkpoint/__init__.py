"""A writer and a reader for torch.distributed.checkpoint. docs/checkpoints.md has the format."""

from ._reader import Reader
from ._writer import Writer

__all__ = ["Reader", "Writer"]

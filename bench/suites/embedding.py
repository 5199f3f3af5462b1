"""asv benchmarks of the table-batched embeddings: forward, backward and update."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from . import lookups


@functools.lru_cache(maxsize=1)
def _steady(optimizer: str, dim: int, distribution: str, device: str) -> Callable[[], None]:
    """Cached, because asv calls `setup` before every sample."""
    if importlib.util.find_spec("truestep.impl.embedding") is None:
        raise NotImplementedError("This commit has no embeddings.")  # asv's way to skip.
    if device != "cpu" and not torch.cuda.is_available():
        raise NotImplementedError("There is no GPU.")
    from truestep.impl.embedding import TableBatchedEmbedding

    module = TableBatchedEmbedding([(lookups.ROWS, dim)] * lookups.TABLES, optimizer, device=device)
    step = lookups.stepper(module, dim, distribution, device)
    step()
    return step


class Embedding:
    version = "1"
    params = (list(lookups.OPTIMIZERS), list(lookups.DIMS), list(lookups.DISTRIBUTIONS), ["cpu", "cuda"])
    param_names = ("optimizer", "dim", "distribution", "device")
    repeat = (3, 10, 3.0)
    timeout = 300

    def setup(self, optimizer: str, dim: int, distribution: str, device: str) -> None:
        self.step = _steady(optimizer, dim, distribution, device)
        self.wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
        self.wait()

    def time_step(self, *case: object) -> None:
        self.step()
        self.wait()

    def peakmem_step(self, *case: object) -> None:
        self.step()

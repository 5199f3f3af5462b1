"""asv benchmarks of one optimizer step, in steady state, on the CPU."""

# Every Optimizer imports this when it is built, which takes seconds. Here, asv's fork server pays once.
# No tensor operation may run at import: torch's threads would hang the forked children.
import torch._dynamo  # noqa: F401

from . import cases
from .workloads import WORKLOADS


class Step:
    # Without a version, asv hashes the source, and editing a comment cuts the history. Raise it when the
    # work that is measured changes.
    version = "1"
    params = (list(cases.OPTIMIZERS), list(cases.BACKENDS), list(WORKLOADS))
    param_names = ("optimizer", "backend", "workload")
    repeat = (3, 10, 3.0)
    timeout = 300

    def setup(self, optimizer: str, backend: str, workload: str) -> None:
        self.optimizer = cases.steady_optimizer(optimizer, backend, workload)

    def time_step(self, *case: str) -> None:
        self.optimizer.step()

    def peakmem_step(self, *case: str) -> None:
        """The whole process at its largest: torch, parameters, gradients, state and temporaries."""
        self.optimizer.step()

"""asv benchmarks of one optimizer step, in steady state."""

# Every Optimizer imports this when it is built, which takes seconds. Here, asv's fork server pays once.
# No tensor operation may run at import: torch's threads would hang the forked children.
import torch._dynamo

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


class CudaStep:
    version = "1"
    params, param_names, repeat, timeout = Step.params, Step.param_names, Step.repeat, Step.timeout

    def setup(self, optimizer: str, backend: str, workload: str) -> None:
        if not torch.cuda.is_available():
            raise NotImplementedError("There is no GPU.")  # asv's way to skip.
        self.optimizer = cases.steady_optimizer(optimizer, backend, workload, "cuda")
        torch.cuda.synchronize()

    def time_step(self, *case: str) -> None:
        self.optimizer.step()
        torch.cuda.synchronize()

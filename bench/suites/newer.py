"""asv benchmarks of the optimizers that torch lacks, and of the storage formats and clipping."""

import torch

from . import cases, step
from .workloads import WORKLOADS


class _Steady:
    version = "1"
    repeat, timeout = step.Step.repeat, step.Step.timeout

    def _start(self, name: str, backend: str, workload: str, device: str, option: str | None = None) -> None:
        if device != "cpu" and not torch.cuda.is_available():
            raise NotImplementedError("There is no GPU.")  # asv's way to skip.
        self.optimizer = cases.steady_optimizer(name, backend, workload, device, option)
        self.wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
        self.wait()

    def _step(self) -> None:
        self.optimizer.step()
        self.wait()


class Optimizers(_Steady):
    params = (list(cases.NEWER), list(cases.BACKENDS), list(WORKLOADS), ["cpu", "cuda"])
    param_names = ("optimizer", "backend", "workload", "device")

    def setup(self, optimizer: str, backend: str, workload: str, device: str) -> None:
        self._start(optimizer, backend, workload, device)

    def time_step(self, *case: str) -> None:
        self._step()

    def peakmem_step(self, *case: str) -> None:
        self._step()


class Muon(_Steady):
    params, param_names = (["cpu", "cuda"],), ("device",)

    def setup(self, device: str) -> None:
        self._start("MuonAdamW", "fused", "small-transformer", device)

    def time_step(self, *case: str) -> None:
        self._step()


class Options(_Steady):
    """Of AdamW's fused step."""

    params = (list(cases.STEP_OPTIONS), list(WORKLOADS), ["cpu", "cuda"])
    param_names = ("option", "workload", "device")

    def setup(self, option: str, workload: str, device: str) -> None:
        self._start("AdamW", "fused", workload, device, option)

    def time_step(self, *case: str) -> None:
        self._step()

    def peakmem_step(self, *case: str) -> None:
        self._step()

    def track_state_bytes(self, *case: str) -> float:
        """For each parameter."""
        states = self.optimizer.state
        held = sum(x.nbytes for state in states.values() for x in state.values() if torch.is_tensor(x))
        return held / sum(param.numel() for param in states)

    track_state_bytes.unit = "bytes"  # type: ignore[attr-defined]

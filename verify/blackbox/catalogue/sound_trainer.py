"""Sound optimizers with more than a step: modes, a wrapped optimizer, sparse gradients, compiled code."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from truestep.verify.blackbox.catalogue.stepping import Closure, Group, RuleOptimizer, State


class AveragingSGD(RuleOptimizer):
    """Schedule-free descent (Defazio et al., 2024). It trains between its iterate and their average, which
    `eval()` swaps in."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.1) -> None:
        super().__init__(params, lr=lr, maximize=False, training=True)

    def share(self, weight: float, total: float) -> float:
        return weight / total if total else 0.0

    def prepare(self, param: Tensor, group: Group) -> None:
        super().prepare(param, group)
        state = self.state[param]
        state["total"] = state.get("total", 0.0) + group["lr"] ** 2

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        iterate = state.get("iterate", weights)
        state["iterate"] = iterate - group["lr"] * grad
        average = (2 * weights - iterate).lerp(state["iterate"], self.share(group["lr"] ** 2, state["total"]))
        return torch.lerp(average, state["iterate"], 0.5)

    @torch.no_grad()
    def swap(self, group: Group, training: bool) -> None:
        group["training"] = training
        for param in group["params"]:
            if iterate := [
                self.read(x) for name, x in self.state.get(param, {}).items() if name == "iterate"
            ]:
                self.write(param, self.read(param).lerp(iterate[0], 0.5 if training else -1.0))

    def train(self) -> None:
        for group in self.param_groups:
            if not group["training"]:
                self.swap(group, True)

    def eval(self) -> None:
        for group in self.param_groups:
            if group["training"]:
                self.swap(group, False)


class PlainMomentum(Optimizer):
    """Heavy-ball descent that updates in place, on dense or sparse gradients and on DTensors."""

    def __init__(self, params: ParamsT, lr: float | Tensor = 0.1) -> None:
        super().__init__(params, {"lr": lr})

    def step(self, closure: Closure | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        self.update(param, self.momentum(param.grad, self.state[param]), group)
        return loss

    def momentum(self, grad: Tensor, state: State) -> Tensor:
        buffer = 0.9 * state["momentum_buffer"] + grad if "momentum_buffer" in state else grad.clone()
        state["momentum_buffer"] = self.compact(buffer)
        return buffer

    def compact(self, buffer: Tensor) -> Tensor:
        return buffer.coalesce() if buffer.is_sparse else buffer

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        param.sub_(direction * float(group["lr"]))


class CountingMomentum(PlainMomentum):
    """Counts its steps in a float32 tensor."""

    def counter(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32)

    def momentum(self, grad: Tensor, state: State) -> Tensor:
        state["step"] = state.get("step", self.counter()) + 1
        return super().momentum(grad, state)


class HalvingWrapper(Optimizer):
    """Takes half of the step of the optimizer that it wraps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer if isinstance(optimizer, Optimizer) else torch.optim.SGD(optimizer)
        super().__init__([dict(group) for group in self.optimizer.param_groups], self.optimizer.defaults)
        self.share_groups()

    def share_groups(self) -> None:
        self.param_groups, self.state = self.optimizer.param_groups, self.optimizer.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)
        self.share_groups()

    def step(self, closure: Closure | None = None) -> Any:
        params = [param for group in self.param_groups for param in group["params"]]
        before = [param.detach().clone() for param in params]
        loss = self.optimizer.step(closure)
        for param, start in zip(params, before, strict=True):
            param.detach().add_(start).div_(2)
        return loss


class CompiledMomentum(PlainMomentum):
    """Limits each update in a helper that it compiles."""

    def limit(self, direction: Tensor) -> Tensor:
        return direction / direction.abs().sum().clamp(min=1)

    def update(self, param: Tensor, direction: Tensor, group: Group) -> None:
        limit = torch.compile(self.limit, fullgraph=True, backend="eager")
        super().update(param, limit(direction.to_dense()), group)

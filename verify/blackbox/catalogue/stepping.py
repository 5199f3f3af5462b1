"""Everything about a step but its arithmetic: back ends, dtypes, loss scaling and checkpoints.

Each method is a hook, so that a subclass can get exactly one thing wrong.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

Group = dict[str, Any]
State = dict[str, Any]
Closure = Callable[[], Any]

HALF = (torch.float16, torch.bfloat16)
BACKENDS = ("foreach", "multi_tensor", "fused", "differentiable")


def tensors(state: State) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def safe_sqrt(tensor: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not infinite."""
    if not tensor.requires_grad:
        return tensor.sqrt()
    zero = tensor == 0
    return tensor.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


class RuleOptimizer(Optimizer):
    """Runs `rule` on real copies of its operands, in float32 at least, and rounds once to store them."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, defaults)

    def rule(self, weights: Tensor, grad: Tensor, state: State, group: Group) -> Tensor:
        """Returns the new weights, and rebinds the entries of `state` that change."""
        raise NotImplementedError

    def initial(self, group: Group) -> dict[str, float]:
        """The state tensors that `rule` expects, with the value each starts from."""
        return {}

    def penalize(self, grad: Tensor, weights: Tensor, group: Group) -> Tensor:
        """Coupled weight decay, for the rules that have it."""
        return grad.add(group["weight_decay"] * weights)

    # Options

    def add_param_group(self, param_group: Group) -> None:
        self.validate(self.defaults | param_group)
        super().add_param_group(param_group)

    def validate(self, group: Group) -> None:
        for name in self.defaults:
            if isinstance(group[name], int | float | Tensor) and not group[name] >= 0:
                raise ValueError(f"Invalid {name}: {group[name]} is negative")
        for name in ("alpha", "rho", "dampening"):
            if group.get(name, 0) > 1:
                raise ValueError(f"Invalid {name}: {group[name]} is above 1")
        if group.get("eps") == 0:
            raise ValueError("Invalid eps: it must be positive")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise ValueError(f"Invalid betas: {group['betas']} must be in [0, 1)")
        if len(chosen := [name for name in BACKENDS if group.get(name)]) > 1:
            raise ValueError(f"{' and '.join(chosen)} are not supported together")

    def options(self, group: Group) -> Group:
        """The group as this step sees it."""
        lr = group["lr"]
        tracked = isinstance(lr, Tensor) and lr.requires_grad and group.get("differentiable")
        return group | {"lr": lr.double().reshape(()) if tracked else float(lr)}

    # The step

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has GradScaler leave unscaling and skipping to the fused back end."""
        return bool(self.defaults.get("fused"))

    def step(self, closure: Closure | None = None) -> Any:
        loss = None if closure is None else self.evaluate(closure)
        if getattr(self, "found_inf", False):
            self.skip()
        else:
            self.step_groups()
        return loss

    def evaluate(self, closure: Closure) -> Any:
        with torch.enable_grad():
            return closure()

    def skip(self) -> None:
        """Runs in place of a step whose scaled gradients overflowed."""

    def step_groups(self) -> None:
        for group in self.param_groups:
            with torch.set_grad_enabled(bool(group.get("differentiable"))):
                self.step_group(self.active(group), self.options(group))

    def active(self, group: Group) -> list[Tensor]:
        params = [param for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param in params):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        return params

    def step_group(self, params: list[Tensor], group: Group) -> None:
        for param in params:
            self.prepare(param, group)
            self.count(param, group)
        if group.get("fused"):
            for bucket in self.buckets(params, group):
                self.fused_step(bucket, group)
        elif group.get("foreach") or group.get("multi_tensor"):
            for bucket in self.buckets(params, group):
                self.foreach_step(bucket, group)
        else:
            for param in params:
                self.single_step(param, group)

    def prepare(self, param: Tensor, group: Group) -> None:
        state = self.state[param]
        state.setdefault("step", 0)
        for name, value in self.initial(group).items():
            if name not in state:
                state[name] = self.allocate(param)
                self.write(state[name], torch.full_like(self.read(param), value))

    def count(self, param: Tensor, group: Group) -> None:
        self.state[param]["step"] += 1

    # Back ends

    def buckets(self, params: list[Tensor], group: Group) -> list[list[Tensor]]:
        buckets: dict[Hashable, list[Tensor]] = {}
        for param in params:
            key = (param.device, param.dtype, self.progress(param) if group.get("fused") else None)
            buckets.setdefault(key, []).append(param)
        return list(buckets.values())

    def progress(self, param: Tensor) -> Hashable:
        """What the parameters of one fused launch must have in common, besides device and dtype."""
        return self.state[param]["step"], frozenset(self.state[param])

    def single_step(self, param: Tensor, group: Group) -> None:
        state = self.read_state(param, group)
        weights = self.rule(self.weights(param, group), self.gradient(param, group), state, group)
        self.write_state(param, state, group)
        self.write_weights(param, weights, group)

    def foreach_step(self, params: list[Tensor], group: Group) -> None:
        states = [self.read_state(param, group) for param in params]
        results = [
            self.rule(self.weights(param, group), self.gradient(param, group), state, group)
            for param, state in zip(params, states, strict=True)
        ]
        for param, weights, state in zip(params, results, states, strict=True):
            self.write_state(param, state, group)
            self.write_weights(param, weights, group)

    def fused_step(self, params: list[Tensor], group: Group) -> None:
        """Applies an elementwise rule once, to all the parameters laid end to end."""
        weights = [self.weights(param, group) for param in params]
        grads = [self.gradient(param, group) for param in params]
        states = [self.read_state(param, group) for param in params]

        def join(parts: list[Tensor]) -> Tensor:
            return torch.cat([part.flatten() for part in parts])

        def split(flat: Tensor) -> list[Tensor]:
            parts = flat.split([like.numel() for like in weights])
            return [part.view(like.shape) for part, like in zip(parts, weights, strict=True)]

        joined = states[0] | {name: join([state[name] for state in states]) for name in tensors(states[0])}
        results = split(self.rule(join(weights), join(grads), joined, group))
        pieces = {name: split(flat) for name, flat in tensors(joined).items()}
        for index, param in enumerate(params):
            self.write_state(param, {name: parts[index] for name, parts in pieces.items()}, group)
            self.write_weights(param, results[index], group)

    # Reading and writing

    def allocate(self, param: Tensor) -> Tensor:
        return torch.zeros_like(param, dtype=torch.float32 if param.dtype in HALF else param.dtype)

    def read(self, tensor: Tensor) -> Tensor:
        real = as_real(tensor)
        return real.float() if real.dtype in HALF else real.clone()

    def write(self, target: Tensor, value: Tensor) -> None:
        if target.is_complex() and not value.is_complex():
            value = torch.complex(*value.unbind(-1))
        target.copy_(value)

    def weights(self, param: Tensor, group: Group) -> Tensor:
        return self.read(param)

    def gradient(self, param: Tensor, group: Group) -> Tensor:
        assert param.grad is not None
        grad = self.unscale(self.read(param.grad))
        return -grad if group["maximize"] else grad

    def unscale(self, grad: Tensor) -> Tensor:
        scale = getattr(self, "grad_scale", None)
        return grad if scale is None else grad / float(scale)

    def read_state(self, param: Tensor, group: Group) -> State:
        state: State = self.state[param]
        return state | {name: self.read(value) for name, value in tensors(state).items()}

    def write_weights(self, param: Tensor, weights: Tensor, group: Group) -> None:
        self.write(param, weights)

    def write_state(self, param: Tensor, state: State, group: Group) -> None:
        stored = self.state[param]
        for name, value in tensors(state).items():
            if name not in stored:
                stored[name] = self.allocate(param)
            self.write(stored[name], value)

    # Checkpoints

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for index, param in zip(saved["params"], group["params"], strict=True):
                for name, value in tensors(state_dict["state"].get(index, {})).items():
                    self.state[param][name] = self.restore(param, value)

    def restore(self, param: Tensor, saved: Tensor) -> Tensor:
        """Undoes torch's cast of loaded state to the parameter's dtype."""
        return saved.detach().to(param.device, self.allocate(param).dtype, copy=True)

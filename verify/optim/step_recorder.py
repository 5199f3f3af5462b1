"""Plays a scenario on a subject one step at a time, and records what each step did."""

import copy
import io
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.impl.optim.options import BACKEND_FLAGS
from truestep.verify import oracle
from truestep.verify.bounds import LIMIT, Array, Bounded, Precision, share
from truestep.verify.bounds.reductions import maybe_rounded
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import flat, real_name
from truestep.verify.optim import snapshots
from truestep.verify.optim.snapshots import Snapshot
from truestep.verify.optim.subject import Subject
from truestep.verify.optim.transition import Transition, joined
from truestep.verify.scenario import Guarded, Scenario, inputs, sparse


@dataclass(frozen=True)
class Checkpoint:
    """All that another optimizer needs to go on from where this one was."""

    subject: Subject
    state_dict: Mapping[str, Any]
    params: Sequence[Tensor]
    snapshots: Sequence[Snapshot]
    counts: Sequence[int]


class StepRecorder:
    def __init__(self, subject: Subject, scenario: Scenario) -> None:
        self.subject, self.scenario = subject, scenario
        starts, *self._grads = inputs(scenario.params, scenario.dtype, scenario.steps, scenario.seed)
        self._guards: dict[str, Guarded] = {}
        self._counts = [0] * len(scenario.params)
        self.latest: list[Snapshot] = []
        """After the last step."""
        self.params = [self._place(f"tensor {i}", starts[i], x.layout) for i, x in enumerate(scenario.params)]
        # A lone group's options go through the constructor, so that both routes are tested.
        lone = len(scenario.groups) == 1
        groups = [{"params": [], **({} if lone else options)} for options in scenario.groups]
        for spec, param in zip(scenario.params, self.params, strict=True):
            groups[spec.group]["params"].append(param)
        with blaming(f"the constructor of {subject}"):
            self.optimizer = subject.build(groups, scenario.groups[0] if lone else {})
        # What the oracle is told comes from the scenario and torch's defaults, never from the subject.
        defaults = subject.entry.defaults
        self._options = [{**defaults, **options} for options in scenario.groups]
        if scenario.tensor_lr:
            for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
                group["lr"] = torch.tensor(options["lr"], dtype=torch.float64)

    def set_up(self, step: int) -> None:
        """Do what the user does before `step`: schedule, disturb the state, and provide gradients."""
        if step:
            self._schedule()
        if step == 1:
            self._disturb_state()
        for i, (spec, param) in enumerate(zip(self.scenario.params, self.params, strict=True)):
            values = self._grads[step][i]
            if step in spec.not_finite:
                values = values.clone()
                values.view(-1)[-1:] = math.inf if step % 2 else math.nan
            if step in spec.missing:
                param.grad = None
            elif self.subject.entry.sparse:
                param.grad = sparse(values, self.scenario.seed + 5 * step + i).to(self.subject.device)
            elif self.scenario.reuse_grads and param.grad is not None:
                param.grad.copy_(values)
            else:
                param.grad = self._place(
                    f"the gradient of tensor {i}", values, spec.grad_layout or spec.layout
                )

    def checkpoint(self, *, through_file: bool = False) -> Checkpoint:
        with blaming(f"saving a checkpoint of {self.subject}"):
            state_dict = self.optimizer.state_dict()
            if through_file:
                torch.save(state_dict, file := io.BytesIO())
                state_dict = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        params = [x.clone() for x in self.params]
        return Checkpoint(self.subject, _copied(state_dict), params, self.snapshots(), list(self._counts))

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take over the parameters, and the state through `load_state_dict`."""
        flags = [{name: group.get(name) for name in BACKEND_FLAGS} for group in self.optimizer.param_groups]
        with blaming(f"load_state_dict of {self.subject}"):
            self.optimizer.load_state_dict(loaded := _copied(checkpoint.state_dict))
        if self.subject.peer:  # torch would go on with the checkpoint's back end.
            for group, own, saved in zip(
                self.optimizer.param_groups, flags, loaded["param_groups"], strict=True
            ):
                group.update(own)
                # And it rounds these to the parameter's dtype, which is a known fault of its own.
                for param, index in zip(group["params"], saved["params"], strict=True):
                    state = checkpoint.state_dict["state"].get(index, {})
                    for key in state.keys() & oracle.SCALAR_STATE:
                        self.optimizer.state[param][key] = state[key].clone()
        self._counts = list(checkpoint.counts)
        for param, saved_param in zip(self.params, checkpoint.params, strict=True):
            param.copy_(saved_param)
        for i, snapshot in enumerate(self.snapshots()):
            if not snapshot.equals(checkpoint.snapshots[i]):
                raise Violation(
                    f"tensor {i}'s state changed in a checkpoint from {checkpoint.subject} to {self.subject}"
                )

    def step(self, take: Callable[[], object] | None = None) -> list[Transition]:
        """Step once, or call `take`. Raises a Violation if anything changed that should not have."""
        before, versions = self.snapshots(), [param._version for param in self.params]
        grads = {i: _read(param.grad) for i, param in enumerate(self.params) if param.grad is not None}
        with blaming(f"step() of {self.subject}"), using_threads(self.scenario.threads):
            (take or self.optimizer.step)()
        after = self.latest = self.snapshots()
        self._check_surroundings(grads)
        norm = self._checked_norm(grads)
        skipped = norm is not None and not np.isfinite(norm.value)

        alike: dict[tuple[int, str, int, object], list[int]] = defaultdict(list)
        for i, param in enumerate(self.params):
            if skipped or i not in grads:
                if not after[i].equals(before[i]):
                    cause = "the gradients' norm is not finite" if skipped else "it has no gradient"
                    raise Violation(f"tensor {i} or its state changed, although {cause}")
                continue
            self._counts[i] += 1
            if after[i].count not in (None, self._counts[i]):
                raise Violation(
                    f"tensor {i} has had {self._counts[i]} steps, but its count is {after[i].count}"
                )
            if param.numel() and np.any(grads[i].get("listed", 1)) and param._version == versions[i]:
                raise Violation(f"tensor {i} was stepped with no new _version, so autograd cannot notice")
            numbers = [before[i].values.get(key, np.empty(0))[:1].tobytes() for key in oracle.SCALAR_STATE]
            alone = None if oracle.is_elementwise(self.subject.entry.oracle, self.options_of(i)) else i
            keys = (frozenset(before[i].values), frozenset(after[i].values), *numbers, alone)
            alike[self.scenario.params[i].group, self.dtype_of(i), self._counts[i], keys].append(i)
        return [
            Transition(
                members={i: self.params[i] for i in members},
                before=joined([before[i].values for i in members]),
                gradient=joined([grads[i] for i in members]),
                after=joined([after[i].values for i in members]),
                options=dict(self._options[index]),
                count=count,
                dtype=dtype,
                norm=norm,
            )
            for (index, dtype, count, _), members in alike.items()
        ]

    def snapshots(self) -> list[Snapshot]:
        state = self.optimizer.state
        return [snapshots.take(x, state.get(x, {}), self.options_of(i)) for i, x in enumerate(self.params)]

    def options_of(self, index: int) -> Mapping[str, Any]:
        return self._options[self.scenario.params[index].group]

    def dtype_of(self, index: int) -> str:
        return real_name(self.params[index].dtype)

    def _check_surroundings(self, grads: Mapping[int, Mapping[str, Array]]) -> None:
        for what, guarded in self._guards.items():
            if not guarded.intact():
                raise Violation(f"the step wrote to memory outside {what}")
        for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
            if float(group["lr"]) != options["lr"]:
                raise Violation(f"the step changed lr from {options['lr']} to {float(group['lr'])}")
        for i, old in grads.items():
            grad = self.params[i].grad
            if grad is None or not np.array_equal(flat(grad.to_dense()), old["grad"], equal_nan=True):
                raise Violation(f"the step changed the gradient of tensor {i}")

    def _checked_norm(self, grads: Mapping[int, Mapping[str, Array]]) -> Bounded | None:
        """The oracle's norm, if a group clips. `grad_norm` must have it, at least as a float32 would."""
        if not grads or all(options.get("max_grad_norm") is None for options in self._options):
            return None
        norm = oracle.grad_norm((x["grad"], Precision(self.dtype_of(i))) for i, x in grads.items())
        seen = getattr(self.optimizer, "grad_norm", None)
        if not isinstance(seen, Tensor) or seen.dim():
            raise Violation(f"grad_norm is {seen!r}, and not a 0-d tensor")
        wrong = share(seen.item(), maybe_rounded(norm, Precision(real_name(seen.dtype)))) > LIMIT
        if wrong or bool(seen.isfinite()) != np.isfinite(norm.value):
            raise Violation(f"grad_norm is {seen.item()}, where the oracle has {norm.value}")
        return norm

    def _schedule(self) -> None:
        for group, options in zip(self.optimizer.param_groups, self._options, strict=True):
            options["lr"] *= self.scenario.lr_factor
            group["lr"] *= self.scenario.lr_factor

    def _disturb_state(self) -> None:
        for i, (spec, param) in enumerate(zip(self.scenario.params, self.params, strict=True)):
            state = self.optimizer.state.get(param, {})
            if self._counts[i] and "step" in state:
                state["step"] += self.scenario.late
                self._counts[i] += self.scenario.late
            for key in state.keys() - {"step", *oracle.SCALAR_STATE} if spec.state_layout else ():
                if state[key].dtype != torch.uint8:  # Codes and scales must be contiguous.
                    state[key] = self._place(f"{key!r} of tensor {i}", state[key], str(spec.state_layout))

    def _place(self, what: str, values: Tensor, layout: str) -> Tensor:
        if self.subject.peer and self.subject.entry.sparse:
            # Adding a sparse tensor to a view, torch counts the view's offset twice and writes outside it.
            return values.to(self.subject.device, copy=True)
        self._guards[what] = Guarded(values, layout, self.subject.device)
        return self._guards[what].tensor


def _read(grad: Tensor) -> dict[str, Array]:
    if not grad.is_sparse:
        return {"grad": flat(grad)}
    listed = torch.zeros(grad.shape, device=grad.device)
    listed[tuple(grad._indices())] = 1
    return {"grad": flat(grad.to_dense()), "listed": flat(listed)}


def _copied(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict shares its tensors with the optimizer that gave it, and with the one that loads it."""
    state = {
        i: {key: x.clone() if isinstance(x, Tensor) else x for key, x in own.items()}
        for i, own in state_dict["state"].items()
    }
    return {"state": state, "param_groups": copy.deepcopy(state_dict["param_groups"])}

"""The deferred mode's handle: a torch optimizer that steps the tables of a model."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.impl.embedding import gradients, passes
from truestep.impl.embedding import settings as checked
from truestep.impl.embedding.deferred import DeferredParameter, register_with_torch
from truestep.impl.embedding.module import TableBatchedEmbedding
from truestep.impl.embedding.untraced import untraced
from truestep.impl.errors import StepRefused

_OPTIONS = ("eps", "weight_decay")
"""What a group holds beside the learning rate."""


class EmbeddingOptimizer(Optimizer):
    """Defers the update of every `TableBatchedEmbedding` in `model` from `backward` to `step()`.

    Accumulation, `GradScaler`, clipping, schedulers and skipped steps then work as with `nn.EmbeddingBag`.
    Each module keeps its rule, and has a parameter group that starts with its `lr`, `eps` and `weight_decay`.

    `dense` is the optimizer of the model's other parameters. If it is given, its groups come first, and this
    optimizer steps, saves and loads both. It may have been built on `model.parameters()`.
    """

    _steps_tables = True

    def __init__(self, model: nn.Module, dense: Optimizer | None = None, *, lr: float | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                "EmbeddingOptimizer takes a TableBatchedEmbedding or a model that has one, not a "
                f"{type(model).__name__}. Pass the module itself, and not its parameters."
            )
        if dense is not None and (not isinstance(dense, Optimizer) or isinstance(dense, EmbeddingOptimizer)):
            raise TypeError(f"dense must be the optimizer of the other parameters, not {dense!r}.")
        modules = [module for module in model.modules() if isinstance(module, TableBatchedEmbedding)]
        if not modules:
            raise ValueError(f"This {type(model).__name__} has no TableBatchedEmbedding.")
        groups = [
            {"params": [module.trainable], "lr": module.lr if lr is None else checked.learning_rate(lr)}
            | {name: getattr(module._settings, name) for name in _OPTIONS}
            for module in modules
        ]
        self.dense, self._modules = dense, modules
        for module in modules:
            module.deferred = True
        # The base class's constructor would reset the state, which is that of the modules and of `dense`.
        self.__setstate__({"defaults": {"lr": groups[0]["lr"]}, "param_groups": groups})
        self._release_tables()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("defaults", "param_groups", "dense", "_modules")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        register_with_torch()
        super().__setstate__({key: x for key, x in state.items() if key not in ("state", "param_groups")})
        self._groups: list[dict[str, Any]] = state["param_groups"][-len(self._modules) :]
        for module, group in zip(self._modules, self._groups, strict=True):
            module._group = group

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._groups if self.dense is None else [*self.dense.param_groups, *self._groups]

    @property  # type: ignore[override]
    def state(self) -> "_State":
        return _State(self)

    @state.setter
    def state(self, value: Mapping[Tensor, Any]) -> None:
        given = dict(value)
        for parameter in self.state.keys() - given.keys():
            del self.state[parameter]
        self.state.update(given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """It goes to `dense`, and so comes before the groups of the tables."""
        if self.dense is None:
            raise ValueError("Other parameters need their own optimizer: EmbeddingOptimizer(model, dense).")
        self.dense.add_param_group(param_group)
        self._release_tables()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The tables' gradient always becomes None, since rows of zeros would still decay."""
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)
        for module in self._modules:
            module.trainable.grad = None

    @untraced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        steps = [_prepared_step(*each) for each in zip(self._modules, self._groups, strict=True)]
        if self.dense is not None:
            self.dense.step()
        for step in filter(None, steps):
            step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The sums of squares are copied into the modules."""
        # As the last of the hooks, this sees what the user's have made of the checkpoint.
        with self.register_load_state_dict_pre_hook(lambda _, saved: self._load_state(saved)):
            super().load_state_dict(state_dict)

    def _load_state(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns what is left for the base class, which would round the sums to the tables' dtype."""
        groups, count = saved["param_groups"], len(self._modules)
        sizes = [[len(group["params"]) for group in x] for x in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The checkpoint's groups have {sizes[0]} parameters, and this optimizer's have {sizes[1]}. "
                "Build it as the saved one was built."
            )
        state = dict(saved["state"])
        sums = [state.pop(group["params"][0], {}) for group in groups[-count:]]
        for module, given in zip(self._modules, sums, strict=True):
            _check_sums(module, given)
        if self.dense is not None:
            self.dense.load_state_dict({"state": state, "param_groups": groups[:-count]})
        for module, given in zip(self._modules, sums, strict=True):
            _set_sums(module, given)
        return {"state": {}, "param_groups": groups}

    def _release_tables(self) -> None:
        """Take the modules' `trainable` out of `dense`, which may have been given all parameters."""
        if self.dense is None:
            return
        trainables = {module.trainable for module in self._modules}
        for group in self.dense.param_groups:
            kept = [parameter not in trainables for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
        for trainable in trainables:
            self.dense.state.pop(trainable, None)


class _State(MutableMapping[Tensor, Any]):
    """A view of the state of `dense` and of the modules. Deleting a module's sums sets them to zero."""

    def __init__(self, optimizer: EmbeddingOptimizer) -> None:
        self._dense: MutableMapping[Tensor, Any] = {} if optimizer.dense is None else optimizer.dense.state
        pairs = zip(optimizer._groups, optimizer._modules, strict=True)
        self._modules = {group["params"][0]: module for group, module in pairs}

    def __getitem__(self, parameter: Tensor) -> Any:
        if (module := self._modules.get(parameter)) is None:
            return self._dense[parameter]
        return dict(zip(module._state_shapes, module.state, strict=True))

    def __setitem__(self, parameter: Tensor, value: Any) -> None:
        if (module := self._modules.get(parameter)) is None:
            self._dense[parameter] = value
        elif value:
            _check_sums(module, value)
            _set_sums(module, value)
        else:
            del self[parameter]

    def __delitem__(self, parameter: Tensor) -> None:
        if (module := self._modules.get(parameter)) is None:
            del self._dense[parameter]
        else:
            for sums in module.state:
                sums.zero_()

    def __contains__(self, parameter: object) -> bool:
        return any(parameter is key for key in self)

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self._dense, *(key for key, module in self._modules.items() if module.state)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]


def _check_sums(module: TableBatchedEmbedding, given: Mapping[str, Any]) -> None:
    shapes = {key: tuple(getattr(x, "shape", ())) for key, x in given.items()}
    if shapes != module._state_shapes:
        raise ValueError(
            f"The state {shapes} does not fit tables that keep {module._state_shapes}. Build them with the "
            "sizes and the optimizer of the saved ones."
        )


def _set_sums(module: TableBatchedEmbedding, given: Mapping[str, Tensor]) -> None:
    for key, values in given.items():
        getattr(module, key).copy_(values.detach())


def _prepared_step(module: TableBatchedEmbedding, group: dict[str, Any]) -> Callable[[], None] | None:
    """Makes every check, and changes nothing. There is no step without a gradient."""
    trainable = group["params"][0]
    if trainable is not module.trainable or not isinstance(trainable, DeferredParameter):
        raise StepRefused(
            "Since this EmbeddingOptimizer was built, its tables have left the deferred mode, or moved to or "
            "from the meta device. Build it again."
        )
    if (gradient := module._kept_gradient()) is None:
        return None
    if passes.replicas_of(module) and not trainable.exchanged:
        raise StepRefused(
            "The ranks have not exchanged this gradient, so their tables would differ after the step. Run "
            "the last forward and backward through DistributedDataParallel, outside no_sync()."
        )
    if not gradients.finite(gradient):
        raise StepRefused(
            "The gradient of a TableBatchedEmbedding has an infinity or a NaN, so nothing was stepped. Call "
            "zero_grad to skip this step, or step through a GradScaler, which does that."
        )
    lr, tables = checked.learning_rate(group["lr"]), module._tables()
    options: dict[str, Any] = {name: checked.amount(name, group[name]) for name in _OPTIONS}
    tables = tables._replace(settings=dataclasses.replace(tables.settings, **options))
    return lambda: module._step(tables, gradient, lr)

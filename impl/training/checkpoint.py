"""All that a loop needs to go on as if it had never stopped, in one file."""

import copy
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from truestep.impl import files
from truestep.impl.training import randomness, validation
from truestep.impl.training.module import parameters_of

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop

FORMAT = 1
_KEYS = ("module", "optimizers", "schedulers", "ranks")
_HINT = "To take the module alone, pass module_only=True."


def save(loop: "Loop", path: Path) -> None:
    """Every rank calls this, and the first writes."""
    ranks = loop.metrics._ranks
    own = ranks.gather(_own(loop))
    if ranks.own == 0:
        with files.replacing(path, sole_writer=True) as partial:
            torch.save(_shared(loop) | {"ranks": own}, partial)
            if refused := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise TypeError(
                    f"{path} was not written, since a state_dict holds a {refused[0]}, which could not be "
                    "loaded again. Keep to tensors and Python's plain types."
                )


def load(loop: "Loop", path: Path) -> None:
    """A file that does not fit leaves the loop as it was."""
    state, ranks = _read(path), loop.metrics._ranks
    before = copy.deepcopy((_shared(loop), _own(loop)))
    try:
        validation.check_saved("checkpoint of a Loop", state, _KEYS, FORMAT)
        if len(state["ranks"]) != ranks.count:
            raise ValueError(
                f"It was saved by {len(state['ranks'])} ranks, and there are {ranks.count}. {_HINT}"
            )
        _restore(loop, state, state["ranks"][ranks.own])
        loop.metrics.load_state_dict(state["ranks"][ranks.own]["metrics"])  # Last, as it is all or nothing.
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        _restore(loop, *before)
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot resume from {path}. {cause}") from None


def load_module(loop: "Loop", path: Path) -> None:
    """Whatever ranks, optimizers and callbacks saved it. Counters and rows stay as they are."""
    state, before = _read(path), copy.deepcopy(loop.module.state_dict())
    try:
        validation.check_saved("checkpoint of a Loop", state, _KEYS, FORMAT)
        loop.module.load_state_dict(state["module"])
    except (RuntimeError, TypeError, ValueError) as error:
        loop.module.load_state_dict(before)
        raise ValueError(f"Cannot load the module from {path}. {error}") from None


def _read(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():  # torch.load checks no checksum.
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {str(error).splitlines()[0]}") from None


def _shared(loop: "Loop") -> dict[str, Any]:
    return {
        "format": FORMAT,
        "module": loop.module.state_dict(),
        "optimizers": _states(loop.optimizers),
        "schedulers": _states(loop.schedulers),
    }


def _own(loop: "Loop") -> dict[str, Any]:
    """What differs from rank to rank."""
    return {
        "tracker": loop.tracker.state_dict(),
        "metrics": loop.metrics.state_dict(),
        "feeds": {name: feed.state_dict() for name, feed in loop._feeds.items()},
        "callbacks": _states(loop.callbacks),
        "gradients": [None if x.grad is None else x.grad.detach().cpu() for x in _parameters(loop)],
        "random": randomness.capture(),
        "owes_row": loop._owes_row,
    }


def _restore(loop: "Loop", shared: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    loop.module.load_state_dict(shared["module"])
    _load("optimizers", loop.optimizers, shared["optimizers"])
    _load("schedulers", loop.schedulers, shared["schedulers"])
    _load("callbacks", loop.callbacks, own["callbacks"])
    loop.tracker.load_state_dict(own["tracker"])
    for name, feed in loop._feeds.items():
        feed.load_state_dict(own["feeds"][name])
    for parameter, grad in zip(_parameters(loop), own["gradients"], strict=True):
        parameter.grad = None if grad is None else grad.to(parameter.device, parameter.dtype)
    randomness.restore(own["random"])
    loop._owes_row = own["owes_row"]


def _parameters(loop: "Loop") -> list[torch.Tensor]:
    stepped = (x for optimizer in loop.optimizers for x in parameters_of(optimizer))
    return list(dict.fromkeys([*loop.module.parameters(), *stepped]))


def _states(owners: Sequence[Any]) -> list[Any]:
    return [x.state_dict() for x in owners if hasattr(x, "state_dict")]


def _load(what: str, owners: Sequence[Any], states: Sequence[Any]) -> None:
    owners = [x for x in owners if hasattr(x, "state_dict")]
    if len(owners) != len(states):
        raise ValueError(f"It has the state of {len(states)} {what}, and the loop has {len(owners)}. {_HINT}")
    for owner, state in zip(owners, states, strict=True):
        owner.load_state_dict(state)

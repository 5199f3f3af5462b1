"""All that a loop needs to go on as if it had never stopped, in one file."""

import contextlib
import copy
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from truestep.impl import files
from truestep.impl.training import randomness, storable, validation
from truestep.impl.training.module import parameters_of
from truestep.impl.training.ranks import Point

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop

FORMAT = 2
_KEYS = ("module", "optimizers", "schedulers", "ranks")
_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, UnicodeError, OSError)
_HINT = "To take the module alone, pass module_only=True."


def check(loop: "Loop") -> None:
    """Raise if a state that a checkpoint holds could not be loaded again."""
    for owner in (loop.module, *loop.optimizers, *loop.schedulers, *loop.callbacks):
        if hasattr(owner, "state_dict"):
            storable.check(type(owner).__name__, owner.state_dict())


def save(loop: "Loop", path: Path) -> None:
    """Every rank calls this, and the first writes. If any rank cannot, all raise."""
    ranks, refusal = loop.metrics._ranks, loop._interruptions.refusal()
    if ranks.meet(_point(loop, path), "save", needed=True) != ["save"] * ranks.count:
        return  # It is postponed to the end of the epoch.
    with _on_every_rank(loop, path):
        if refusal:
            raise RuntimeError(f"{path} was not written, since {refusal}")
        own = storable.encoded(_own(loop))
        storable.check("a callback or a loader", [own["callbacks"], own["feeds"]])
    states = ranks.gather(own)
    with _on_every_rank(loop, path):
        if ranks.own == 0:
            storable.check("the module, an optimizer or a scheduler", shared := _shared(loop))
            _write(storable.encoded(shared) | {"ranks": states}, path)


def _point(loop: "Loop", path: Path) -> Point:
    phase = next((x for x in (*loop.tracker._phases[::-1], "train") if loop._feeds[x].mid_epoch), None)
    step = loop.tracker[phase].steps_in_epoch + 0.5 if phase else 0
    return loop.metrics._point(phase or "no epoch", step)._replace(saves=path, can_wait=bool(loop._batches))


@contextlib.contextmanager
def _on_every_rank(loop: "Loop", path: Path) -> Iterator[None]:
    """The other ranks hear of an error in the block, and so do not wait for this one."""
    ranks = loop.metrics._ranks
    try:
        yield
    except Exception as error:
        ranks.gather(f"rank {ranks.own} raised {type(error).__name__}: {error}")
        if str(path) not in str(error):
            error.add_note(f"{path} was not written.")
        raise
    if failure := next(filter(None, ranks.gather(None)), None):
        raise RuntimeError(f"{path} was not written, since {failure}")


def _write(state: Mapping[str, Any], path: Path) -> None:
    with files.replacing(path, sole_writer=True) as partial:
        try:  # Given a path, torch would report a failed write without its cause.
            with partial.open("wb") as file:
                torch.save(state, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch has failed again, in closing the archive.
                raise error.__context__ from None
            raise
        if refused := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise TypeError(
                f"{path} was not written, since a tensor in it needs {min(refused)} to be loaded again. Save "
                "plain tensors, or allow that with torch.serialization.add_safe_globals."
            )


def load(loop: "Loop", path: Path) -> None:
    """A file that does not fit leaves the loop as it was."""
    state, ranks, tracker = _read(path), loop.metrics._ranks, loop.tracker
    updating = tracker._updating
    tracker._updating, tracker._step = 0, None  # An interruption may have left them set.
    before, feeds = copy.deepcopy((_shared(loop), _own(loop))), copy.copy(loop._feeds)
    whole, loop._interruptions.whole = loop._interruptions.whole, False
    loop._feeds = {name: copy.copy(feed) for name, feed in feeds.items()}
    try:
        validation.check_saved("checkpoint of a Loop", state, _KEYS, FORMAT)
        if len(state["ranks"]) != ranks.count:
            raise ValueError(
                f"It was saved by {len(state['ranks'])} ranks, and there are {ranks.count}. {_HINT}"
            )
        state = storable.decoded(state) if state["format"] > 1 else _from_format_1(state)
        _restore(loop, state, state["ranks"][ranks.own])
        loop.metrics.load_state_dict(state["ranks"][ranks.own]["metrics"])  # Last, as it is all or nothing.
    except BaseException as error:
        _restore(loop, *before)
        loop._feeds, loop._interruptions.whole, tracker._updating = feeds, whole, updating
        if not isinstance(error, KeyError | RuntimeError | TypeError | ValueError):
            raise
        cause = f"It lacks {error}." if isinstance(error, KeyError) else error
        raise ValueError(f"Cannot resume from {path}. {cause}") from None
    loop._interruptions.forget()


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    for own in state["ranks"]:
        for phase, feed in own["feeds"].items():
            feed["had_workers"] = own["tracker"]["progress"][phase][0] > 0
    return state


def load_module(loop: "Loop", path: Path) -> None:
    """Whatever ranks, optimizers and callbacks saved it. Counters and rows stay as they are."""
    state, before = _read(path), copy.deepcopy(loop.module.state_dict())
    try:
        validation.check_saved("checkpoint of a Loop", state, _KEYS, FORMAT)
        loop.module.load_state_dict(storable.decoded(state["module"]))
    except BaseException as error:
        loop.module.load_state_dict(before)
        if not isinstance(error, RuntimeError | TypeError | ValueError):
            raise
        raise ValueError(f"Cannot load the module from {path}. {error}") from None


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():  # torch.load checks no checksum.
                    raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{path} is damaged, or is not a checkpoint: {cause}") from None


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
        "gradients": [_gradient_state(x) for x in _parameters(loop)],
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
        _load_gradient(parameter, grad)
    randomness.restore(own["random"])
    loop._owes_row = own["owes_row"]


def _gradient_state(parameter: torch.Tensor) -> Any:
    if hasattr(parameter, "gradient_state"):  # That of deferred embedding tables has only some rows.
        return parameter.gradient_state()
    return None if parameter.grad is None else parameter.grad.detach().cpu()


def _load_gradient(parameter: torch.Tensor, saved: Any) -> None:
    if not isinstance(saved, dict):
        parameter.grad = None if saved is None else saved.to(parameter.device, parameter.grad_dtype)
    elif hasattr(parameter, "load_gradient_state"):
        parameter.load_gradient_state(saved)
    else:
        raise ValueError(f"It was saved with an EmbeddingOptimizer, and the loop has none. {_HINT}")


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

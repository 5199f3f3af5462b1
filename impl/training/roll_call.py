"""Tells a rank that has nothing to share whether another rank needs it in an exchange.

A collective cannot tell it: if no rank uses sync_dist, the others may have no log at all. So each rank posts
how far it has come in the process group's store, where nobody has to answer.
"""

import contextlib
import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias

import torch.distributed as dist

PATIENCE = 10.0
"""Seconds without a sign of another rank, after which this one takes itself to be alone in the phase."""
Position: TypeAlias = list[float]
"""How many ends of an epoch a rank has passed in a phase, and its step since the last."""
_newest: dict[str, "RollCall"] = {}
"""By the name of the group that was given."""


@dataclass
class Post:
    made: bool = False
    """Whether the rank has announced its log, which it cannot if that is older than the process group."""
    reached: dict[str, Position] = field(default_factory=dict)
    passed: Position = field(default_factory=list)
    """The position before its latest, in the same phase."""
    left_alone: dict[str, Position] = field(default_factory=dict)
    """By phase, the last position that it passed without knowing whether it was needed."""
    exchanges: int = 0
    phase: str = ""
    """How many exchanges it has entered, and the phase of the last."""
    train_steps: int = 0
    """At the end of its last training epoch."""
    alone: bool = False
    """Whether it has waited in vain for any sign that another rank has this log."""


class RollCall:
    """The ranks' logs are paired in the order in which they were made, for each `given_group`.

    One that has found itself alone gives up its place in that order to the next.
    """

    def __init__(self, given_group: Any) -> None:
        self.own = Post()
        self.others: dict[int, Post] = {}
        kind = getattr(given_group, "group_name", "default")
        before, _newest[kind] = _newest.get(kind), self
        self._number: int = 0 if before is None else before._number + (not before.own.alone)
        self._name = f"{kind} {self._number}"
        if before and before.own.alone:
            before._name, before.others = f"{before._name} alone", {}
        self._given_up_on: dict[str | None, list[Position | None]] = {}

    def announce(self, group: Any) -> None:
        self.own.made = True
        with contextlib.suppress(dist.DistError):  # The rank that served the store has finished.
            self._post(group)

    def ask(self, group: Any, phase: str, position: Position) -> None:
        """Call the others into an exchange."""
        self._reach(phase, position)
        self.own.exchanges, self.own.phase = self.own.exchanges + 1, phase
        self.own.alone = False
        self._post(group)
        entered = _count_exchanges(group, group.rank(), 1)
        for rank, post in self._read(group).items():
            is_past = post.left_alone.get(phase, []) >= position and post.exchanges == self.own.exchanges - 1
            if is_past and not self._comes_with_another_log(group, rank, entered):
                raise RuntimeError(
                    f"Rank {rank} has gone past this point of the {phase} phase alone, since it had nothing "
                    "to share and the other ranks were not there. To make every rank wait, pass "
                    "group=torch.distributed.group.WORLD. What one rank runs alone needs its own Loop or "
                    "MetricLog."
                )

    def is_asked(self, group: Any, phase: str, position: Position, *, patient: bool) -> bool:
        """Waits until another rank asks, all have come as far without asking, or none moves any more."""
        self._reach(phase, position)
        try:
            limit = group.get_group_store().timeout.total_seconds() if patient else PATIENCE
            self._post(group)
            if (asked := self._wait(group, phase, position, limit)) is not None:
                return asked
            before, self.own.left_alone[phase] = self.own.left_alone.get(phase, []), position
            self._post(group)
            # A rank that asks from now on sees that post, and one that has just asked is seen here.
            if not self._asks(self._read(group), phase, position):
                return False
            self.own.left_alone[phase] = before
            return True
        except dist.DistError:  # The rank that served the store has finished, so it asks for nothing.
            return False

    def _reach(self, phase: str, position: Position) -> None:
        if (before := self.own.reached.get(phase, [])) != position:
            self.own.passed, self.own.reached[phase] = before, position

    def _comes_with_another_log(self, group: Any, rank: int, entered: int) -> bool:
        """A log that the rank made for itself alone has then taken this one's place in the order."""
        deadline = time.monotonic() + PATIENCE
        while _count_exchanges(group, rank, 0) < entered:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        post = self._read(group)[rank]
        own = self.own.reached[self.own.phase]
        is_here = post.reached.get(self.own.phase) == own or post.left_alone.get(self.own.phase, []) < own
        return post.exchanges < self.own.exchanges or is_here

    def _wait(self, group: Any, phase: str, position: Position, limit: float) -> bool | None:
        """None if there is no answer."""
        seen, since = None, 0.0
        while not self._asks(posts := self._read(group), phase, position):
            partners = [Post() if x.alone else x for x in posts.values()]
            has_company = self.own.exchanges > 0 or any(x.made or x.reached for x in partners)
            if self.own.alone and has_company:
                self.own.alone = False
                self._post(group)
            behind = [x for x in partners if x.reached.get(phase, []) < position]
            if not behind:
                return False
            places = [x.reached.get(phase) for x in behind]
            where = phase if any(x.reached for x in behind) else None
            waiting_elsewhere = any(x.exchanges > self.own.exchanges for x in behind)
            if waiting_elsewhere or self._given_up_on.get(where) == places:
                return None
            if places != seen:
                seen, since = places, time.monotonic()
            if (waited := time.monotonic() - since) > limit:
                self._given_up_on[where], self.own.alone = places, self.own.made and not has_company
                return None
            time.sleep(min(waited / 8, 0.05))
        return True

    def _asks(self, posts: dict[int, Post], phase: str, position: Position) -> bool:
        return any(
            x.exchanges > self.own.exchanges and x.phase == phase and x.passed < position
            for x in posts.values()
        )

    def _post(self, group: Any) -> None:
        group.get_group_store().set(self._key(group.rank()), json.dumps(asdict(self.own)))

    def _read(self, group: Any) -> dict[int, Post]:
        store = group.get_group_store()
        keys = {rank: self._key(rank) for rank in range(group.size()) if rank != group.rank()}
        if not self.others:
            for key in keys.values():
                store.compare_set(key, "", "{}")  # Reading a key that is not there would wait for it.
        texts = store.multi_get(list(keys.values()))
        self.others = {rank: Post(**json.loads(text)) for rank, text in zip(keys, texts, strict=True)}
        return self.others

    def _key(self, rank: int) -> str:
        return f"truestep/log {self._name}/rank {rank}"


def _count_exchanges(group: Any, rank: int, more: int) -> int:
    """Those that the rank has entered, with any log."""
    return int(group.get_group_store().add(f"truestep/exchanges/rank {rank}", more))

"""One unit of evidence: a fresh process of each side, taking turns of about a millisecond."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TypeAlias

from truestep.bench.gate.link import Child, Failed, Skipped
from truestep.bench.gate.revisions import SIDES, Side

TURN = 0.001
"""Seconds. A machine's speed drifts less within so short a time."""
WARM_UP = 0.02
_ALONE = 0.01
"""The share of the time that other threads may take, in a benchmark that counts as having one."""


@dataclass(frozen=True)
class Reading:
    """For one call."""

    value: float
    cpu_seconds: float
    page_faults: float
    contention: float = 0
    """If it has several threads, the share of their time in which they wanted a core and had none."""


Pair: TypeAlias = Mapping[Side, Reading]


def mean(pairs: Sequence[Pair]) -> Pair:
    return {
        side: Reading(*map(statistics.mean, zip(*(astuple(pair[side]) for pair in pairs), strict=True)))
        for side in SIDES
    }


def turn(child: Child, calls: int, core: int | None, warming_up: bool = False) -> Mapping[str, float]:
    reply = child.ask(calls=calls, core=core, warming_up=warming_up)
    if math.isnan(reply["value"]):
        raise Skipped(child.side, "is skipped")
    return reply


def measure(children: Mapping[Side, Child], seconds: float, rng: random.Random) -> Pair:
    """Both sides make the same number of calls, and all of them count, so a heavy one that comes round now
    and then does too. `seconds` is for both together."""
    timing = None
    for child in children.values():
        timing = child.reply()["timing"]
        child.pause()
    order = rng.sample(SIDES, 2)
    core = children[order[0]].core()
    most = (timing["most_calls"] or math.inf) if timing else 1
    totals: dict[Side, defaultdict[str, float]] = {side: defaultdict(float) for side in SIDES}

    def take_turns(seconds: float, calls: int, warming_up: bool = False) -> tuple[int, int]:
        """Gives the calls that each side made, and how many fill a turn."""
        spent, made, turns = 0.0, 0, 0
        # Each goes first equally often, unless a call is so slow that it hardly matters.
        while made < most and spent < seconds * (2 if turns % 2 else 1):
            calls = int(min(calls, most - made))
            for side in order:
                reply = turn(children[side], calls, core, warming_up)
                if timing and reply["elapsed"] <= 0:
                    raise Failed(side, "stops the clock")
                spent += max(reply["elapsed"], 1e-9)
                for key, amount in reply.items():
                    totals[side][key] += amount
            order.reverse()
            made, turns = made + calls, turns + 1
            calls = max(1, min(10 * calls, round(2 * TURN * made / spent)))
        return made, calls

    calls = 1
    if timing and timing["warm_up"]:
        _, calls = take_turns(2 * (timing["warm_up"] if timing["warm_up"] > 0 else WARM_UP), calls, True)
        totals = {side: defaultdict(float) for side in SIDES}
    # The length varies, so that no period is always cut at one place.
    made, _ = take_turns(seconds * rng.uniform(0.75, 1.25), calls)
    # A thread that is kept from a core by other programs is not slow. Beside threads or processes of its own
    # it may be, so then all the time counts, on both sides.
    alone = all(x["cpu"] - x["own_cpu"] < _ALONE * x["value"] for x in totals.values())
    return {
        side: Reading(
            (x["value"] - alone * x["queued"]) / made,
            x["cpu"] / made,
            x["faults"] / made,
            0 if alone or not timing else children[side].waiting_share(),
        )
        for side, x in totals.items()
    }

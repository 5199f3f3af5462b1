"""AdamW's formats and clipping beside its plain step. With the newer classes, also beside other packages."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.bench.measure.harness import Checked, Comparison, Contender, Effort, Unavailable
from truestep.bench.optim import packages
from truestep.bench.optim.movement import Movement
from truestep.bench.optim.packages import Peer
from truestep.bench.optim.spot_check import SpotCheck
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.bench.suites.cases import ready
from truestep.bench.suites.workloads import SMALL_TRANSFORMER
from truestep.impl import optim
from truestep.verify.core.build import Build
from truestep.verify.core.devices import using_threads
from truestep.verify.core.progress import Progress, silent
from truestep.verify.optim import registry

USUAL_WORKLOAD = "resnet50"
_ENTRIES = {entry.name: entry for entry in registry.ENTRIES}


@dataclass(frozen=True)
class Case:
    part: str
    title: str
    optimizer: str
    own: Mapping[str, Mapping[str, Any]]
    """The options of each of truestep's fused steps. The others' times are also given over the first's."""
    peers: Sequence[Peer]
    dtype: str = "float32"
    clips: bool = False
    """Whether the peers do."""


_CLIPPED = {"max_grad_norm": packages.MAX_GRAD_NORM}
_OPTIONS = (
    Case(
        "options",
        "state_format",
        "AdamW",
        {"float32": {}, "bfloat16": {"state_format": "bfloat16"}, "8bit": {"state_format": "8bit"}},
        packages.EIGHT_BIT,
    ),
    Case(
        "options",
        "rounding of bfloat16",
        "AdamW",
        {
            "nearest": {},
            "stochastic": {"rounding": "stochastic"},
            "kahan": {"rounding": "kahan"},
            "stochastic, 8bit": {"rounding": "stochastic", "state_format": "8bit"},
        },
        packages.HALF_WEIGHTS,
        "bfloat16",
    ),
    Case(
        "options", "max_grad_norm", "AdamW", {"plain": {}, "clipped": _CLIPPED}, packages.CLIPPING, clips=True
    ),
)
_CLASSES = [Case("classes", name, name, {"fused": {}}, peers) for name, peers in packages.CLASSES.items()]
_LEFT_OUT_WHEN_BRIEF = ("bfloat16", "stochastic, 8bit")


def measure(
    workloads: Sequence[Workload],
    device: str,
    effort: Effort,
    seed: int = 0,
    progress: Progress = silent,
    *,
    with_packages: bool = False,
) -> list[dict[str, Any]]:
    """Entries of a result file's "part_timings". Each case sets its own dtype."""
    workloads = workloads[:1] if effort.brief else workloads
    cases = [*_OPTIONS, *(_CLASSES if with_packages else ())]
    planned = [
        (x, case) for x in workloads for case in sorted(cases, key=lambda case: case.dtype != "float32")
    ]
    rows, tensors = [], None
    for done, (workload, case) in enumerate(planned):
        progress(f"{case.title} on {workload.name}", done, len(planned))
        if tensors is None or tensors.workload != dataclasses.replace(workload, dtype=case.dtype):
            del tensors  # Before the next are allocated.
            tensors = SharedTensors(dataclasses.replace(workload, dtype=case.dtype), device, seed)
        with using_threads(workload.threads):
            tensors.randomise()
            contenders = [*_own(case, tensors, effort), *_peers(case, tensors, with_packages)]
            labels = _labels(case.part, case.title, workload.name)
            rows += Comparison(labels, contenders).run(device, effort, seed)
        del contenders
    for threads in () if effort.brief else dict.fromkeys(x.threads for x in workloads):
        with using_threads(threads):
            rows += _muon(threads, device, seed).run(device, effort, seed)
    return [row.as_json() for row in rows]


def _labels(part: str, title: str, workload: str) -> dict[str, str]:
    return {"part": part, "case": f"{title} on {workload}", "subject": title, "workload": workload}


def _fused(name: str, options: Mapping[str, Any]) -> Build:
    return lambda params: ready(getattr(optim, name)(params, **options, fused=True))


def _own(case: Case, tensors: SharedTensors, effort: Effort) -> Iterator[Contender]:
    entry = _ENTRIES[case.optimizer]
    for label, options in case.own.items():
        if effort.brief and label in _LEFT_OUT_WHEN_BRIEF:
            continue
        spot_check, name = SpotCheck(tensors, entry, options), f"truestep {label}"
        yield Contender(
            name,
            functools.partial(spot_check.check, _fused(case.optimizer, options), "once", count_calls=False),
            counts=True,
            is_peer=False,
            labels={"contender": name, "checked_against": spot_check.reference},
            streaming_limit=None if effort.brief else spot_check.streaming_limit,
        )


def _peers(case: Case, tensors: SharedTensors, with_packages: bool) -> Iterator[Contender]:
    reference = _fused(case.optimizer, _CLIPPED if case.clips else {})
    movement = Movement(tensors, reference, f"truestep {case.optimizer} in float32")
    for peer in case.peers:
        if with_packages or peer.distribution == "torch":
            yield _peer(peer, movement)


def _peer(peer: Peer, movement: Movement) -> Contender:
    def check() -> Checked:
        if not peer.version:
            raise Unavailable(f"{peer.distribution} is not installed")
        return movement.check(peer.build, peer.share)

    labels = {"contender": peer.name, "checked_against": movement.reference, "version": peer.version}
    return Contender(peer.name, check, counts=False, is_peer=True, labels=labels)


def _muon(threads: int, device: str, seed: int) -> Comparison:
    """On tensors of its own, since a CPU takes minutes over the matrix products of a real model."""
    workload = Workload("a small transformer", SMALL_TRANSFORMER, "float32", threads)
    movement = Movement(SharedTensors(workload, device, seed), packages.MUON.build, packages.MUON.name)
    own = Contender(
        "truestep fused",
        functools.partial(movement.check, _fused("MuonAdamW", {}), packages.MUON.share),
        counts=True,
        is_peer=False,
        labels={"contender": "truestep fused", "checked_against": movement.reference},
    )
    return Comparison(_labels("classes", "MuonAdamW", workload.name), [own, _peer(packages.MUON, movement)])

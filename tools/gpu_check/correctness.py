"""The stages that time nothing. On the CPU each keeps a few checks of every kind, to rehearse them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpu_check import formats, trainer_steps
from gpu_check.stage import LEFT_OUT, NEEDS_A_GPU, Check
from truestep.verify import components, report, runner
from truestep.verify.blackbox.task import task as black_box_task
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Result
from truestep.verify.core.targets import Target
from truestep.verify.core.worker import Call
from truestep.verify.embedding import built_in, options, rounding, strategies
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.check import PROPERTIES as EMBEDDING_PROPERTIES
from truestep.verify.optim import large, outcomes, registry, step_options
from truestep.verify.optim.checks import Check as ClaimCheck
from truestep.verify.optim.checks import Claim, checks_for
from truestep.verify.optim.registry import Entry
from truestep.verify.optim.subject import Subject

ENTRIES = sorted(
    (replace(entry, sampled_in=None) for entry in registry.ENTRIES),
    key=lambda entry: {"AdamW": 0, "SGD": 1, "Adagrad": 2}.get(entry.name, 3),
)
"""The most used first, each with all its quick checks."""

BY_NAME = {entry.name: entry for entry in ENTRIES}

_FUSED = "fused-triton"
_DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "complex128")
_CASES_IN_A_CHECK = 6


def kernels(device: str, seed: int) -> Iterator[Check]:
    """Does every kernel launch, and meet the oracle?"""
    for dtype in _DTYPES:
        for turn, entry in enumerate(ENTRIES):
            call = functools.partial(_claims, entry, device, seed, [_FUSED], "oracle", dtype)
            rehearsed = dtype in ("float32", _DTYPES[turn % len(_DTYPES)])
            yield check(f"{entry.name}, {dtype}", call, device, rehearsed=rehearsed)
        for turn, optimizer in enumerate(options.OPTIMIZERS if "complex" not in dtype else ()):
            plain = options.configured(strategies.simplest(optimizer, seed), dtype=dtype, output_dtype=dtype)
            crowded = options.configured(strategies.crowded(optimizer, seed), dtype=dtype, output_dtype=dtype)
            if device == "cpu":
                crowded = replace(crowded, batch=24, steps=1)
            call = functools.partial(_embedding, "oracle", [plain, crowded], device)
            yield check(f"embedding, {optimizer}, {dtype}", call, device, rehearsed=dtype == _DTYPES[turn])
        if dtype == "float32":
            yield from _formats(device, seed)


def _formats(device: str, seed: int) -> Iterator[Check]:
    """With reductions and clipping: against the CPU's bits, and then against the oracle."""
    for turn, stored in enumerate(formats.CASES):
        for backend in (_FUSED, "foreach"):
            given = Subject(BY_NAME[stored.optimizer], backend, device), stored
            call: Call = functools.partial(_alone, formats.bits_of_the_cpu, given, seed)
            yield check(f"{stored}: {backend} has the CPU's bits", call, device, rehearsed=turn < 2)
    for entry in ENTRIES:
        claims = (x.claim for x in checks_for(entry, "cuda", "quick") if x.claim.subject.backend == _FUSED)
        for name in dict.fromkeys(x.property for x in claims if x.property in step_options.NAMES):
            call = functools.partial(_claims, entry, device, seed, [_FUSED], name, None)
            rehearsed = entry.name == "AdamW" and name in ("8-bit state", step_options.CLIPPING)
            yield check(f"{entry.name}, {name}", call, device, rehearsed=rehearsed)


def capture(device: str, seed: int) -> Iterator[Check]:
    """CUDA graphs, streams, and tensors past 2**31 elements. The rehearsal has the same code without them."""

    def on_a_gpu(subject: str, what: str, rehearsal: str, call: Call, rehearsed: bool) -> Iterator[Check]:
        yield Check(f"{subject}: {what}", NEEDS_A_GPU if device == "cpu" else call)
        if device == "cpu" and rehearsed:
            yield Check(f"{subject}: {rehearsal}", call)

    def of_formats(adamw: Subject) -> Iterator[Check]:
        for turn, stored in enumerate(formats.CASES):
            for backend in (_FUSED, "foreach"):
                given = Subject(BY_NAME[stored.optimizer], backend, device), stored
                call = functools.partial(_alone, formats.replayed, given, seed)
                yield from on_a_gpu(f"{stored}, {backend}", "in a CUDA graph", "no graph", call, turn == 1)
        call = functools.partial(_alone, formats.far_blocks, adamw, seed)
        yield from on_a_gpu("AdamW, 8bit", "over 2**31 elements", "a small tensor", call, True)
        options = {**BY_NAME["SGD"].timed_with, "state_format": "8bit", "max_grad_norm": 1.0}
        sgd = Subject(replace(BY_NAME["SGD"], variants=[options], timed_with=options), _FUSED, device)
        for (what, rehearsal), test in (trainer_steps.OF_EVERY_OPTIMIZER | trainer_steps.OF_SGD).items():
            if test is not trainer_steps.many_groups_in_a_graph:  # Its equal rows would draw different noise.
                call = functools.partial(_alone, test, sgd, seed)
                yield from on_a_gpu("SGD, 8bit, clipped", what, rehearsal, call, True)

    for turn, entry in enumerate(ENTRIES):
        subject = Subject(entry, _FUSED, device)
        call: Call = functools.partial(_claims, entry, device, seed, [_FUSED, "foreach"], "capturable", None)
        yield from on_a_gpu(entry.name, "replays from a CUDA graph", "capturable steps, no graph", call, True)
        for (what, rehearsal), test in trainer_steps.OF_EVERY_OPTIMIZER.items():
            call = functools.partial(_alone, test, subject, seed)
            yield from on_a_gpu(entry.name, what, rehearsal, call, turn < 3)
        call = functools.partial(_large, subject, seed)
        yield from on_a_gpu(entry.name, "over 2**31 elements", "equal rows, small tensor", call, turn < 3)
        if entry.name == "AdamW":
            yield from of_formats(subject)
        if entry.name == "SGD":
            for (what, rehearsal), test in trainer_steps.OF_SGD.items():
                yield from on_a_gpu(
                    "SGD", what, rehearsal, functools.partial(_alone, test, subject, seed), True
                )
            for optimizer in options.OPTIMIZERS:
                call = functools.partial(_alone, trainer_steps.far_rows, (optimizer, device), seed)
                name = f"embedding, {optimizer}"
                yield from on_a_gpu(name, "over 2**31 elements", "last rows, small table", call, True)


def embedding(device: str, seed: int) -> Iterator[Check]:
    """Every property and every option of the embeddings' kernels."""
    for turn, optimizer in enumerate(options.OPTIMIZERS):
        plain = strategies.simplest(optimizer, seed)
        stochastic = options.OPTIONS["stochastic"].add(plain)
        cases = {
            "repeatable": [stochastic, *([strategies.crowded(optimizer, seed)] if device != "cpu" else [])],
            "rounding": [rounding.case_for(optimizer, dtype, seed) for dtype in ("float16", "bfloat16")],
            "checkpoint": [stochastic],
            "bad-input": [plain],
        }
        if optimizer != "rowwise_adagrad":
            cases["torch"] = [options.OPTIONS["shared"].add(plain)]
        for name, own in cases.items():
            call = functools.partial(_embedding, name, own, device)
            yield check(f"{optimizer}: {name}", call, device, rehearsed=turn == 0)
        each = list(strategies.each_option([optimizer], (), seed, rotate=False))
        for number, start in enumerate(range(0, len(each), _CASES_IN_A_CHECK)):
            call = functools.partial(_embedding, "oracle", each[start : start + _CASES_IN_A_CHECK], device)
            yield check(f"{optimizer}: options, part {number + 1}", call, device, rehearsed=number == turn)


def rest(device: str, seed: int) -> Iterator[Check]:
    """What `truestep verify --quick` checks of the optimizers and components, beyond the other stages."""
    request = Request(device=device, seed=seed, quick=True)
    for turn, entry in enumerate(ENTRIES):
        call = functools.partial(_other_claims, entry, device, seed)
        yield check(f"{entry.name}: the other back ends and references", call, device, rehearsed=turn == 0)
    for target in map(Target.parse, registry.targets()):
        limited = any(entry.target == str(target) for entry in registry.LIMITED)
        peer = Target("torch.optim", target.name) if limited else None
        task = black_box_task(target, replace(request, against=peer))
        yield check(f"{target.name}: as a black box", task.call, device, rehearsed=target.name == "SGD")
    for name in ("static", "training"):
        for task in components.checks_of(name).tasks(request):
            yield Check(task.empty.target, task.call)
    reference = functools.partial(built_in.examine, "reference", request)
    yield Check("embedding: the reference back end", reference)


def check(name: str, call: Call, device: str, *, rehearsed: bool, timed: bool = False) -> Check:
    return Check(name, call if rehearsed or device != "cpu" else LEFT_OUT, timed)


def _claims(
    entry: Entry,
    device: str,
    seed: int,
    backends: Sequence[str],
    name: str,
    dtype: str | None,
    tell: Callable[[Result], None],
    _: object,
) -> None:
    def wanted(claim: Claim) -> bool:
        return claim.subject.backend in backends and (claim.property, claim.dtype) == (name, dtype)

    _run_claims(entry, [x for x in checks_for(entry, device, "quick") if wanted(x.claim)], seed, tell)


def _other_claims(entry: Entry, device: str, seed: int, tell: Callable[[Result], None], _: object) -> None:
    def elsewhere(claim: Claim) -> bool:
        if claim.property == "capturable":
            return claim.subject.backend in (_FUSED, "foreach")
        in_other_stages = ("oracle", "large tensor", *step_options.NAMES)
        return claim.subject.backend == _FUSED and claim.property in in_other_stages

    _run_claims(entry, [x for x in checks_for(entry, device, "quick") if not elsewhere(x.claim)], seed, tell)


def _large(subject: Subject, seed: int, tell: Callable[[Result], None], _: object) -> None:
    scenario = large.scenario(subject.entry, *([5000] if subject.device == "cpu" else []))
    _run_claims(subject.entry, [ClaimCheck(Claim(subject, "large tensor"), [scenario])], seed, tell)


def _run_claims(
    entry: Entry, checks: Sequence[ClaimCheck], seed: int, tell: Callable[[Result], None]
) -> None:
    names = tuple(dict.fromkeys(x.claim.property for x in checks))
    result = Result(entry.target, "its oracle", properties=names)
    for name in names:
        outcomes.add(result, list(runner.run_all([x for x in checks if x.claim.property == name], seed)))
        result.finished = name == names[-1]
        tell(result)


def _embedding(
    name: str, cases: Sequence[Case], device: str, tell: Callable[[Result], None], _: object
) -> None:
    path = built_in.paths(device)[-1]
    build = functools.partial(built_in.build, path)
    search: Search[Case] = Search(functools.partial(EMBEDDING_PROPERTIES[name], build, device))
    for case in cases:
        if search.fails(case):
            break
    result = Result(components.TARGETS["embedding"], paths=[path], finished=True, properties=(name,))
    report.conclude(result, name, search.evidence, search.failure, backend=path, device=device)
    tell(result)


def _alone(
    test: Callable[[Any, int, Evidence], None],
    subject: Any,
    seed: int,
    tell: Callable[[Result], None],
    _: object,
) -> None:
    """One of `trainer_steps`. It has no input to shrink, so `--only` is its reproducer."""
    name, search = test.__name__, Search[int](functools.partial(test, subject))
    result = Result(str(subject), finished=True, properties=(name,))
    failed = search.fails(seed)
    result.tallies[name] = search.evidence.tally(found_fault=failed)
    if search.failure:
        result.findings.append(report.fault(name, search.failure))
    elif gap := search.evidence.gap():
        result.findings.append(Finding("untested", name, gap))
    tell(result)

"""Who is timed for one optimizer on one workload, and what each is checked against."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.bench.measure.harness import Checked, Comparison, Contender
from truestep.bench.measure.streaming import StreamingLimit
from truestep.bench.optim import traffic
from truestep.bench.optim.agreement import Agreement
from truestep.bench.optim.availability import unless_refused
from truestep.bench.optim.spot_check import SpotCheck
from truestep.bench.optim.targets import BenchTarget, builder_of, is_timed, timed_backends
from truestep.bench.optim.workload import SharedTensors
from truestep.impl.optim.choice import FUSED_BY_DEVICE
from truestep.verify.core import signature
from truestep.verify.core.build import Builder


def comparison(
    target: BenchTarget, tensors: SharedTensors, *, fused_only: Collection[str] = (), compiled: bool = False
) -> Comparison:
    """It overwrites the tensors' values.

    Where there is an oracle, the libraries in `fused_only` enter only their fused back end.
    """
    tensors.randomise()
    builders = {target.library: target.builder}
    if target.torch_peer:
        shared = {key: x for key, x in target.builder.fixed.items() if not signature.is_path_flag(key)}
        builders["torch"] = builder_of(target.torch_peer, shared, target.builder.factory)
    library = "torch" if target.torch_peer else target.library
    simplest, reference = next(iter(builders[library].backends().items()))
    reference_name = f"{library} {simplest}"
    agreement = Agreement(tensors, reference, reference_name)

    contenders: list[Contender] = []
    spot_check = SpotCheck(tensors, target.entry, target.builder.fixed) if target.entry else None
    if spot_check:
        contenders += _against_the_oracle(target, spot_check, tensors.device, fused_only)
    else:
        for owner, builder in builders.items():
            for backend, build in timed_backends(builder, tensors.device).items():
                check = functools.partial(agreement.check, build, other_library=owner != library)
                if owner != "truestep" and backend != simplest:
                    check = functools.partial(unless_refused, check, build, tensors.device)
                contenders.append(_contender(target, owner, backend, reference_name, check))
    if compiled and library != "truestep":  # Its steps are kernels already, and stay out of a graph.
        torch.compiler.reset()  # After a few compilations of one function, torch would run it eagerly.
        check = functools.partial(agreement.check, reference, compiled=True)
        contenders.append(_contender(target, library, "compiled", reference_name, check))

    def streaming_limit() -> StreamingLimit | None:
        if agreement.passed:
            return traffic.streaming_limit(agreement.passed, tensors.params, tensors.grads)
        return spot_check.streaming_limit() if spot_check else None

    labels = {"optimizer": target.name, "workload": tensors.workload.name, "dtype": tensors.workload.dtype}
    return Comparison(labels | {"target": str(target.builder.target)}, contenders, streaming_limit)


def _against_the_oracle(
    target: BenchTarget, spot_check: SpotCheck, device: str, fused_only: Collection[str]
) -> Iterator[Contender]:
    """Both libraries' back ends, whichever of them the target is from."""
    for library, cls in (("truestep", spot_check.entry.cls), ("torch", spot_check.entry.peer)):
        if cls is None or (library == "torch" and target.step_options):
            continue
        builder = builder_of(cls, target.builder.fixed)
        for backend, flags in builder.signature.paths.items():
            if not is_timed(backend, device) or (library in fused_only and backend != "fused"):
                continue
            if library == "torch":
                build = functools.partial(builder.build, options={**builder.fixed, **flags})
            else:
                backend = FUSED_BY_DEVICE[torch.device(device).type] if backend == "fused" else backend
                build = functools.partial(_built_in, builder, flags, backend)
            check = functools.partial(spot_check.check, build, "each" if library == "torch" else "once")
            if library == "torch":
                check = functools.partial(unless_refused, check, build, device)
            yield _contender(target, library, backend, spot_check.reference, check)


def _built_in(
    builder: Builder, flags: Mapping[str, Any], backend: str, params: Sequence[Tensor]
) -> Optimizer:
    optimizer: Any = builder.build(params, {**builder.fixed, **flags})
    if optimizer.backend().name != backend:  # A time must be that of the back end which its row names.
        raise RuntimeError(f"asked for {backend}, but it chose {optimizer.backend()}")
    return optimizer  # type: ignore[no-any-return]


def _contender(
    target: BenchTarget, library: str, backend: str, checked_against: str, check: Callable[..., Checked]
) -> Contender:
    return Contender(
        f"{library} {backend}",
        functools.partial(check, count_calls=backend == "foreach"),
        counts=library == target.library,
        is_peer=library == "torch",
        labels={"library": library, "backend": backend, "checked_against": checked_against},
    )

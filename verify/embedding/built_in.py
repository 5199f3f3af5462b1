"""The check, on each back end of `TableBatchedEmbedding` or on a TARGET."""

import functools
import importlib.util
from dataclasses import replace
from typing import Any

from truestep.impl.embedding import TableBatchedEmbedding
from truestep.verify.core import targets
from truestep.verify.core.devices import NO_TRITON
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.core.results import Finding
from truestep.verify.embedding import fbgemm, machine_code, options, strategies
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.check import EmbeddingCheck
from truestep.verify.optim.checks import DEPTHS
from truestep.verify.optim.machine_code import CAPABILITIES
from truestep.verify.report import Report

INTERPRETED = "fused-triton (interpreted)"


def paths(device: str) -> list[str]:
    """The slowest first."""
    return [INTERPRETED, "fused-cpu", "reference"] if device == "cpu" else ["fused-triton", "reference"]


def build(path: str, *arguments: Any, **options: Any) -> TableBatchedEmbedding:
    options["fused"] = path != "reference"
    module = TableBatchedEmbedding(*arguments, **options)
    module._interpret_triton = path == INTERPRETED
    if module.backend != path.split()[0]:  # A verdict must be about the back end that it names.
        raise CannotRun(f"The back end {path} was asked for, but {module.backend} was chosen.")
    return module


def examine(path: str, device: str, seed: int, depth: str) -> Report:
    if "triton" in path and importlib.util.find_spec("triton") is None:
        return Report("", paths=[path], findings=[Finding("untested", "oracle", NO_TRITON)], properties=())
    # On a GPU nearly every case compiles a kernel, which takes as long as interpreting it.
    check = EmbeddingCheck(functools.partial(build, path), device=device, seed=seed, depth=depth)
    check._small = "triton" in path
    check._imports = (
        f"import functools\nfrom {__name__} import build\n\nbuild = functools.partial(build, {path!r})"
    )
    report = replace(check.run(), paths=[path])
    if "triton" in path:
        _inspect(report, path, device, seed, depth)
    return report


def examine_target(text: str, timeout: float, device: str, seed: int, depth: str) -> Report:
    """Anyone's implementation. This runs its code, and is meant for a worker process."""
    named = targets.Target.parse(text)
    if named.source == fbgemm.__name__:
        fbgemm.load()
    if not named.name:
        raise CannotRun(f"--embedding {text} is a module. Name the class, as {text}:Class, or write fbgemm.")
    (named,) = targets.expand(named)
    check = EmbeddingCheck(getattr(targets.load(named), named.name), device=device, seed=seed, depth=depth)
    check._imports = f"import importlib.util\nimport sys\n\n{named.import_code('build')}"
    if device == "cpu":
        importlib.import_module("torch._dynamo")  # torch.optim would, in every child.
        check._timeout = timeout
    return replace(check.run(), target=text)


def _inspect(report: Report, path: str, device: str, seed: int, depth: str) -> None:
    search: Search[tuple[Case, int]] = Search(
        lambda given, evidence: machine_code.compiles_well(
            functools.partial(build, path), device, *given, evidence
        )
    )
    everything = ("duplicates", "mean", "weighted", "decoupled", "max_norm", "max_gradient", "stochastic")
    for turn, optimizer in enumerate(options.OPTIMIZERS, seed):
        case = options.configured(strategies.plainest(optimizer, seed), tables=((60, 64), (50, 64)))
        if optimizer == "rowwise_adagrad":
            case = functools.reduce(
                lambda x, name: options.OPTIONS[name].add(x), everything, replace(case, batch=8)
            )
        for capability in CAPABILITIES if DEPTHS[depth] >= 1 else [CAPABILITIES[turn % len(CAPABILITIES)]]:
            if not search.failure:
                search.fails((case, capability))
    report.properties += ("machine-code",)
    report.count("machine-code", search.evidence)
    if search.failure:
        report.findings.append(
            Finding("fault", "machine-code", search.failure[1], input=repr(search.failure[0]))
        )

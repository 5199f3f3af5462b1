"""The check, on each back end of `TableBatchedEmbedding` or on a TARGET."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from truestep.impl.embedding import TableBatchedEmbedding
from truestep.verify import components, ptx, report
from truestep.verify.core import targets
from truestep.verify.core.devices import NO_TRITON
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Result
from truestep.verify.core.tasks import OWN_ALLOWANCE, Task
from truestep.verify.embedding import fbgemm, machine_code, options, strategies
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.check import EVIDENCE, PROPERTIES, EmbeddingCheck, check_case
from truestep.verify.embedding.driver import Build
from truestep.verify.optim.machine_code import CAPABILITIES, warm_up
from truestep.verify.oracle.embedding import Settings
from truestep.verify.ptx import NotEmulated

EMULATED = "fused-triton (emulated)"


def paths(device: str) -> list[str]:
    return ["reference", "fused-cpu", EMULATED] if device == "cpu" else ["reference", "fused-triton"]


def build(path: str, *arguments: Any, **options: Any) -> TableBatchedEmbedding:
    options["fused"] = path != "reference"
    module = TableBatchedEmbedding(*arguments, **options)
    module._interpret_triton = path.startswith("fused-triton (")  # Stored reproducers say "(interpreted)".
    if module.backend != path.split()[0]:  # A verdict must be about the back end that it names.
        raise CannotRun(f"The back end {path} was asked for, but {module.backend} was chosen.")
    return module


def tasks(request: Request) -> list[Task]:
    return [
        Task(
            _empty(path), functools.partial(examine, path, request), allowance=OWN_ALLOWANCE, warm_up=warm_up
        )
        for path in paths(request.device)
    ]


def task_for(text: str, request: Request) -> Task:
    """The task for what `--embedding` names."""
    target = f"{fbgemm.__name__}:Fbgemm" if text == "fbgemm" else text
    empty = Result(target, EVIDENCE, [request.device], properties=tuple(PROPERTIES))
    return Task(empty, functools.partial(_examine_target, empty, request), warm_up=warm_up)


def _empty(path: str) -> Result:
    names = (*PROPERTIES, "machine-code") if "triton" in path else tuple(PROPERTIES)
    return Result(components.TARGETS["embedding"], EVIDENCE, [path], properties=names)


def examine(path: str, request: Request, tell: Callable[[Result], None], announce: object = None) -> None:
    result, backend, device = _empty(path), path.split()[0], request.device

    def tell_with_backend(result: Result) -> None:
        findings = [
            replace(x, summary=f"{backend}: {x.summary}", trigger=tuple(sorted([*x.trigger, backend])))
            for x in result.findings
        ]
        tell(replace(result, findings=findings))

    if "triton" in path and importlib.util.find_spec("triton") is None:
        tell_with_backend(replace(result, findings=[Finding("untested", "oracle", NO_TRITON)]))
        return
    check = EmbeddingCheck(
        functools.partial(build, path), device=device, seed=request.seed, depth=request.depth
    )
    # Nearly every case compiles a kernel.
    check._small, check._draws = "triton" in path, not request.quick
    check._script = functools.partial(report.script, repr(result.target), backend=path, device=device)
    if _filled(check, result, tell_with_backend) and "triton" in path:
        search = _inspect(path, request)
        report.conclude(result, "machine-code", search.evidence, search.failure, backend=path, device=device)
        tell_with_backend(replace(result, finished=True))


def _filled(check: EmbeddingCheck, result: Result, tell: Callable[[Result], None]) -> bool:
    """Whether the check came to its end, which a kernel that cannot be emulated prevents."""
    try:
        check._fill(result, tell)
    except NotEmulated as error:
        unknown = Finding("untested", "oracle", str(error))
        tell(replace(result, findings=[*result.findings, unknown], finished=False))
        return False
    return True


def _examine_target(
    result: Result, request: Request, tell: Callable[[Result], None], announce: object
) -> None:
    with ptx.for_subjects_on(request.device):
        _check_target(result, request, tell)


def _check_target(result: Result, request: Request, tell: Callable[[Result], None]) -> None:
    """Anyone's implementation. This runs its code."""
    named = targets.Target.parse(text := result.target)
    if not named.name:
        raise CannotRun(f"--embedding {text} is a module. Name the class, as {text}:Class, or write fbgemm.")
    if is_fbgemm := named.source == fbgemm.__name__:
        fbgemm.load()
    (named,) = targets.expand(named)
    subject, imports = "build", f"import importlib.util\nimport sys\n\n{named.import_code('build')}"
    if is_fbgemm:
        subject, imports = repr("fbgemm"), ""
    cls = getattr(targets.load(named), named.name)
    check = EmbeddingCheck(cls, device=request.device, seed=request.seed, depth=request.depth)
    check._script = functools.partial(report.script, subject, imports=imports, device=request.device)
    check._draws = not request.quick
    if request.device == "cpu":
        check._limits = request.limits
    _filled(check, result, tell)


def _inspect(path: str, request: Request) -> Search[tuple[Case, int]]:
    def test(example: tuple[Case, int], evidence: Evidence) -> None:
        machine_code.compiles_well(functools.partial(build, path), request.device, *example, evidence)

    search, seed = Search(test), request.seed
    everything = ("duplicates", "mean", "weighted", "decoupled", "max_norm", "max_gradient", "stochastic")
    for turn, optimizer in enumerate(options.OPTIMIZERS, seed):
        case = options.configured(strategies.simplest(optimizer, seed), tables=((60, 64), (50, 64)))
        if optimizer == "rowwise_adagrad":
            case = replace(case, batch=8)
            for name in everything:
                case = options.OPTIONS[name].add(case)
        for capability in [CAPABILITIES[turn % len(CAPABILITIES)]] if request.quick else CAPABILITIES:
            if search.fails((case, capability)):
                return search
    return search


def reproduce(name: str, example: Any, backend: str | None, device: str, other: Build | None = None) -> int:
    """On a built-in back end, or on the `other` implementation."""
    subject = other or functools.partial(build, str(backend))
    fields, *capability = example if name == "machine-code" else (example,)
    case = Case(**{**fields, "settings": Settings(**fields["settings"])})
    test = machine_code.compiles_well if capability else functools.partial(check_case, name)
    with ptx.for_subjects_on(device):
        return report.reproduce(test, subject, device, case, *capability)

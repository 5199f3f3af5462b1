"""Writes experiments as Python source. The same text is run by the verifier and saved as a reproducer."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.wording import sentence
from truestep.verify.core import build_helpers
from truestep.verify.core.build import Recipe
from truestep.verify.core.literals import literal

Needs: TypeAlias = Literal["backward", "gradients", "closure", "graph", "sparse", "own-step"]
"""What a subject's step needs: gradients from its own `backward(loss)`, dense `.grad`s, a closure,
gradients that have a graph, sparse ones, or the driver's `own_step` after a backward pass."""

HELPERS: Mapping[str, str] = {
    **build_helpers.HELPERS,
    "draw": '''
def draw(shape, dtype):
    """Random values, none of them near zero."""
    x = torch.randn(shape, dtype=dtype)
    return x + x.sgn() / 2
''',
    "transposed": """
def transposed(x):
    return x.mT.contiguous().mT.clone() if x.dim() > 1 else x.clone()
""",
    "channels_last": """
def channels_last(x):
    return x.clone(memory_format=torch.channels_last) if x.dim() == 4 else x.clone()
""",
    "strided": '''
def strided(x):
    """Every second element of a buffer of sevens."""
    return torch.stack([x, torch.full_like(x, 7)], -1)[..., 0]
''',
    "offset": '''
def offset(x):
    """A view that starts one element into a buffer of sevens."""
    return torch.cat([x.new_full([1], 7), x.flatten(), x.new_full([64], 7)])[1:-64].view(x.shape)
''',
    "reseed": """
def reseed(seed):
    (torch if torch.cuda.is_initialized() else torch.default_generator).manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
""",
    "set_lr": '''
def set_lr(group, lr):
    """As torch's schedulers do it: a tensor is changed in place."""
    if torch.is_tensor(group["lr"]):
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr
''',
    "uncoalesced": '''
def uncoalesced(g):
    """A sparse gradient that names each row twice and in no order, as that of an embedding may."""
    rows = g.reshape(len(g), -1)[:, 0].argsort().repeat(2)
    return torch.sparse_coo_tensor(rows[None], g[rows] / 2, g.shape, check_invariants=True)
''',
    "results": '''
def results(optimizer, params):
    """The parameters and their state, by name. Quantised state counts only through the parameters."""
    found = {f"parameter {i}": p.detach() for i, p in enumerate(params)}
    for i, p in enumerate(params):
        for key, value in getattr(optimizer, "state", {}).get(p, {}).items():
            if isinstance(value, (torch.Tensor, int, float)) and not hasattr(value, "__tensor_flatten__"):
                found[f"{key!r} of parameter {i}"] = torch.as_tensor(value).detach()
    return found
''',
}
MODULES = ("copy", "gc", "importlib.util", "io", "os", "random", "subprocess", "sys", "weakref")

_PROMISE = "Exits 1 while the fault is there, and 0 once it is fixed."
_EMULATE = "from truestep.verify.ptx import emulating  # Runs compiled Triton kernels on the CPU."
_ASSIGN = """
for p, g in zip(params, gradients[step]):
    p.grad = {gradient}
"""
_CLOSURE = """
@torch.enable_grad()
def closure():
    for p in params:
        p.grad = None
    terms = [(p, g, x) for p, g, x in zip(params, gradients[step], starts) if g is not None]
    loss = {sign}sum(((p - x + g) ** 2 / 2).sum() for p, g, x in terms)
    if terms:
        {backward}
    return loss

closure()
"""


@dataclass(frozen=True)
class Driver(Recipe):
    """How a subject is imported, built and stepped."""

    needs: Needs = "gradients"
    delay: int = 0
    """Steps that it takes before anything moves. They are added to a case's."""
    size: float = 1.0
    """A magnitude of parameters at which its updates can be seen."""
    device: str = "cpu"
    own_step: str = ""
    """One line that stands for `optimizer.step()`, if that is not how it steps. It may call `closure`."""
    takes_groups: bool = True

    @property
    def step(self) -> str:
        """The call that takes a step."""
        return self.own_step or ("optimizer.step(closure)" if self.needs == "closure" else "optimizer.step()")


@dataclass(frozen=True)
class TrainingRun:
    """One training run. The strings are code, which sees `params`, `optimizer`, `step` and the inputs."""

    about: str
    """What sets it apart from the other run, such as "on the fused back end". Findings quote it."""
    options: Mapping[str, Any]
    """All arguments but the parameters."""
    convert: str | None = None
    """An expression of `x`, applied to every start and gradient first."""
    layout: str | None = None
    grad_layout: str | None = None
    negate: bool = False
    groups: str = "params"
    first: str = ""
    """Before the optimizer is built."""
    before: str = ""
    """Before each step."""
    assign: str | None = None
    """Replaces the code that sets the gradients."""
    step: str | None = None
    after: str = ""
    finish: str = "return results(optimizer, params)"
    build: str | None = None
    """Replaces the driver's, for another class."""
    body: str | None = None
    """Replaces everything."""
    constant: bool = False
    """Whether the body ignores the inputs, and returns values that were worked out for them."""
    again: bool = False
    """Whether to run it even if the same code has been run before."""
    seed: int = 0
    """Of the global generators, for a subject that draws random numbers."""

    def but(self, **changes: Any) -> "TrainingRun":
        return replace(self, **changes)


@dataclass(frozen=True)
class Experiment:
    """Two runs on one input, whose results must agree. With no `expected`, all results must be zero."""

    case: InputCase
    actual: TrainingRun
    expected: TrainingRun | None = None
    only: str = ""
    """A pattern for the names of the results that count."""
    tolerance: float | None = None
    """A fixed share of each result's size, in place of the derived tolerance."""
    absolute: float = 0.0
    """Added to a fixed tolerance."""
    must_differ: bool = False
    """Inverts the experiment: it fails if the parameters are the same."""
    must_be_finite: bool = False
    """For one run alone: any finite result will do."""
    at_most: bool = False
    """Whether the expected results are upper limits. Results that are not finite are left to `finite`."""
    float64_default: bool = False
    imports: str = ""
    compiled: bool = False
    """Whether a run lets torch.compile work, which does not go together with tracing lines."""

    @property
    def runs(self) -> list[TrainingRun]:
        return [self.expected, self.actual] if self.expected else [self.actual]

    def but(self, **changes: Any) -> "Experiment":
        return replace(self, **changes)


def inputs(case: InputCase, driver: Driver) -> str:
    """Code that makes `starts`, and `gradients[step]` with one entry for each of them."""
    kinds = [f"({shape}, torch.{case.dtype_of(i)})" for i, shape in enumerate(case.shapes)]
    listed = (
        f"[{kinds[0]}] * {len(kinds)}" if len(kinds) > 2 and len(set(kinds)) == 1 else f"[{', '.join(kinds)}]"
    )
    size, steps = case.size * driver.size, case.steps + driver.delay
    start = gradient = "draw(*kind)"
    if case.grad_size != 1:
        gradient += f" * {case.grad_size:g}"
    if steps > 1:
        gradient += " / 8 ** (step % 3)"
    if case.some_zeros:
        gradient += " * (torch.rand(kind[0]) < 0.5)"
    if driver.device != "cpu":
        start, gradient = f"{start}.to({driver.device!r})", f"({gradient}).to({driver.device!r})"
    if size != 1:
        start += f" * {size:g}"
    lines = [
        f"torch.manual_seed({case.seed})",
        f"kinds = {listed}",
        f"starts = [{start} for kind in kinds]",
        f"gradients = [[{gradient} for kind in kinds] for step in range({steps})]",
    ]
    if case.steady:
        lines.append(f"gradients = gradients[:1] * {steps}")
    return "\n".join([*lines, *(f"gradients[{step}][{index}] = None" for step, index in case.missing)])


def body(run: TrainingRun, case: InputCase, driver: Driver, *, seeded: bool) -> str:
    """The code of a run, which sees `starts` and `gradients` and returns the results."""
    return (run.body or _training(run, case, driver, seeded)).strip()


def function(name: str, code: str, about: str = "", arguments: str = "starts, gradients") -> str:
    comment = f"# {sentence(' '.join(about.split()))}.\n" if about else ""
    return f"def {name}({arguments}):\n" + textwrap.indent(comment + code, "    ")


def block(opening: str, *statements: str) -> str:
    """A compound statement, such as an `if`, without its colon in `opening`."""
    return f"{opening}:\n" + textwrap.indent(_joined(list(statements)), "    ")


def parameter(run: TrainingRun, value: str) -> str:
    """Code that makes a parameter of `value`. A differentiable step refuses a leaf that requires grad."""
    return value if run.options.get("differentiable") else f"torch.nn.Parameter({value})"


def _training(run: TrainingRun, case: InputCase, driver: Driver, seeded: bool) -> str:
    def laid_out(layout: str | None, name: str) -> str:
        return f"{layout}({name})" if layout else f"{name}.clone()"

    def unless_missing(name: str, code: str) -> str:
        return f"None if {name} is None else {code}" if case.missing else code

    head = []
    if run.convert:
        head.append(f"starts = [{run.convert} for x in starts]")
        head.append(f"gradients = [[{unless_missing('x', run.convert)} for x in row] for row in gradients]")
    head += [f"params = [{parameter(run, laid_out(run.layout, 'x'))} for x in starts]", run.first]
    if seeded:
        head.append(f"reseed({run.seed})")
    builder = replace(driver, build=run.build) if run.build else driver
    head += [builder.construct(run.groups, run.options), "for step in range(len(gradients)):"]

    sign = "-" if run.negate else ""
    if driver.needs == "gradients":
        assign = _ASSIGN.format(gradient=unless_missing("g", sign + laid_out(run.grad_layout, "g")))
    elif driver.needs == "sparse":
        assign = _ASSIGN.format(gradient=unless_missing("g", f"({sign}g).to_sparse(min(g.dim(), 1))"))
    else:
        calls = {"graph": "loss.backward(create_graph=True)", "backward": "optimizer.backward(loss)"}
        assign = _CLOSURE.format(sign=sign, backward=calls.get(driver.needs, "loss.backward()"))
    loop = [run.before, run.assign or assign]
    if seeded:
        loop.append(f"reseed({run.seed} + step)" if run.seed else "reseed(step)")
    loop += [run.step or driver.step, run.after]
    return "\n".join([_joined(head), textwrap.indent(_joined(loop), "    "), run.finish.strip()])


def _joined(parts: list[str]) -> str:
    return "\n".join(part.strip() for part in parts if part)


def script(
    summary: str, experiment: Experiment, driver: Driver, verdict: str, *, seeded: bool, context: str
) -> str:
    """The whole experiment as a file that stands alone. `summary` heads it, and `verdict` ends it."""
    case, runs = experiment.case, {"expected_run": experiment.expected, "actual_run": experiment.actual}
    functions = [
        function(name, body(run, case, driver, seeded=seeded), run.about) for name, run in runs.items() if run
    ]
    verdict = block(f"with {context}", verdict) if context else verdict
    main = "\n\n\n".join([*functions, f"{inputs(case, driver)}\n\n{verdict.strip()}"])
    helpers = [code.strip() for name, code in HELPERS.items() if re.search(rf"\b{name}\(", main)]
    setup = [
        "import torch",
        _joined([driver.imports, experiment.imports]),
        "torch.use_deterministic_algorithms(True, warn_only=True)  # Uninitialised memory reads as NaN.",
    ]
    if context:
        setup[1:2] = [_EMULATE, block(f"with {context}", setup[1])]
    if experiment.float64_default:
        setup.append("torch.set_default_dtype(torch.float64)")
    code = "\n\n\n".join(["\n\n".join(setup), *helpers, main])
    modules = "".join(f"import {name}\n" for name in MODULES if re.search(rf"(?<![.\w]){name}\.", code))
    # A comment, so that no text of the subject's can end it and become code.
    heading = [x for line in summary.splitlines() for x in textwrap.wrap(line, 98, subsequent_indent="  ")]
    return "".join(f"# {line}\n" for line in [*heading, _PROMISE]) + f"{modules}\n{code}\n"


def comparing(experiment: Experiment, key: str, tolerance: float) -> str:
    """The last lines of a script that fails while the result `key` is wrong."""
    if experiment.must_differ:
        return """
one, other = expected_run(starts, gradients), actual_run(starts, gradients)
differs = any(not torch.equal(one[key], other[key]) for key in one if key.startswith("parameter"))
print("The parameters differ." if differs else "Both runs give the same parameters.")
sys.exit(0 if differs else 1)
"""
    if experiment.must_be_finite:
        return f"""
actual = actual_run(starts, gradients)[{key!r}]
print({key!r}, "should be finite, and is", actual)
sys.exit(0 if actual.isfinite().all() else 1)
"""
    if experiment.expected is None:
        results = "expected = torch.zeros(())\nactual = actual_run(starts, gradients)[key]"
    elif is_state(key):
        results = """expected = expected_run(starts, gradients).get(key)
actual = actual_run(starts, gradients).get(key)
if expected is None or actual is None:
    print("The optimizer no longer keeps", key)
    sys.exit(0)"""
    else:
        results = (
            "expected = expected_run(starts, gradients)[key]\nactual = actual_run(starts, gradients)[key]"
        )
    if experiment.at_most:
        return f"""
key = {key!r}
{results}
print(f"{{key}}\\nat most: {{expected}}\\nactual:  {{actual}}")
sys.exit(0 if (actual <= expected + {tolerance:.2g}).all() else 1)
"""
    return f"""
key = {key!r}
{results}
print(f"{{key}}\\nexpected: {{expected}}\\nactual:   {{actual}}")
wide = torch.complex128 if actual.is_complex() else torch.float64
close = torch.allclose(actual.to(wide), expected.to(actual.device, wide), rtol=0, atol={tolerance:.2g})
sys.exit(0 if close else 1)
"""


def is_state(key: str) -> bool:
    """Whether a result is from the optimizer's state, as in "'exp_avg' of parameter 0"."""
    return key.startswith("'")


def constants(about: str, parameters: Sequence[Any]) -> TrainingRun:
    """A run that returns the given nested lists as its parameters."""
    lines = [
        f'    "parameter {i}": torch.tensor({literal(x)}, dtype=torch.float64),'
        for i, x in enumerate(parameters)
    ]
    return TrainingRun(about, {}, body="\n".join(["return {", *lines, "}"]), constant=True)


def merely_running(experiment: Experiment) -> str:
    """The last lines of a script that fails by raising."""
    first = "expected_run(starts, gradients)\n" if experiment.expected else ""
    return f'{first}actual_run(starts, gradients)\nprint("It runs.")'


def supervised(source: str, seconds: float, memory_bytes: int) -> str:
    """A script that runs `source` in a child process, and exits 1 unless that reaches its end."""
    heading, _, code = source.partition(f"{_PROMISE}\n")
    quoted = code.replace("\\", "\\\\").replace("'''", "\\'\\'\\'")
    return f"""{heading}{_PROMISE}
import resource
import subprocess
import sys

PROGRAM = '''
{quoted}'''


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, ({memory_bytes}, {memory_bytes}))


command = [sys.executable, "-c", PROGRAM]
limits = dict(timeout={seconds:g}, preexec_fn=limit_memory)
child = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace", **limits)
print(child.stdout, "Exit status:", child.returncode)
sys.exit(0 if child.returncode == 0 and "It runs." in child.stdout else 1)
"""

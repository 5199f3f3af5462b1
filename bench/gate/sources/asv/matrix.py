"""The settings of asv's matrix for one Python, and what to call each."""

import dataclasses
import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asv import environment, util

from truestep.verify.core.errors import CannotRun

_MOST_SETTINGS, _MOST_BUILDS = 16, 8
_MOST_READ = 10_000


@dataclass(frozen=True)
class Setting:
    requirements: Mapping[str, str]
    build_variables: Mapping[str, str]
    run_variables: Mapping[str, str]
    differences: Sequence[str] = ()
    """From the other settings."""

    @property
    def label(self) -> str:
        return ", ".join(self.differences)

    @property
    def variables(self) -> dict[str, str]:
        return {**self.build_variables, **self.run_variables}

    @property
    def tagged_variables(self) -> dict[tuple[str, str], str]:
        """As asv takes them."""
        tagged = {("build", name): value for name, value in self.build_variables.items()}
        return tagged | {("nobuild", name): value for name, value in self.run_variables.items()}

    def name(self, tool: str, python: str, *, of_build: bool = False) -> str:
        """asv's name for the environment."""
        requirements = {} if tool == "existing" else self.requirements
        python = python.replace("/", "_") if "/" in python else python.replace("pypy", "py", 1)
        return str(environment.get_env_name(tool, python, requirements, self.tagged_variables, of_build))


def pythons(conf: Any, tool: str) -> list[str]:
    """Those that the configuration has a setting for, in its order."""
    included = [rule["python"] for rule in conf.include if isinstance(rule, dict) and "python" in rule]
    return [x for x in dict.fromkeys(map(str, [*conf.pythons, *included])) if settings(conf, tool, x)]


def settings(conf: Any, tool: str, python: str, *, listed: bool = False) -> list[Setting]:
    """After `exclude` and `include`. The Python counts as one of `pythons` if it is `listed`."""
    multiplied = [python] if listed or python in map(str, conf.pythons) else []
    try:
        entries = list(itertools.islice(environment.iter_matrix(tool, multiplied, conf), _MOST_READ))
    except (util.UserError, AttributeError, TypeError, ValueError) as error:
        raise CannotRun(f'Cannot read "matrix", "include" and "exclude": {error}') from None

    def of(kind: str, entry: Mapping[tuple[str, str], Any]) -> dict[str, str]:
        return {name: str(value) for (each, name), value in entry.items() if each == kind}

    own = (x for x in entries if str(x["python", None]) == python)
    return [Setting(of("req", x), of("env", x), of("env_nobuild", x)) for x in own]


def labelled(found: Sequence[Setting]) -> list[Setting]:
    """Without repeats."""
    distinct = {x.name("", ""): x for x in found}.values()
    stated = [{**x.requirements, **x.variables} for x in distinct]
    varied = [x for x in dict.fromkeys(itertools.chain(*stated)) if len({each.get(x) for each in stated}) > 1]

    def described(name: str, value: str | None) -> str:
        name = name.removeprefix("pip+")
        text = f"no {name}" if value is None else f"{name}={value}" if value else name
        return text.replace("[", "(").replace("]", ")").replace(", ", ",")

    return [
        dataclasses.replace(setting, differences=[described(x, each.get(x)) for x in varied])
        for setting, each in zip(distinct, stated, strict=True)
    ]


def narrowed(found: Sequence[Setting], wanted: str, spec: str) -> list[Setting]:
    """Those whose labels have all that is `wanted`. `spec` is the rest of `--environment`, for the advice."""
    parts = {x.strip() for x in wanted.split(", ")} - {""}
    chosen = [x for x in found if parts <= {*x.differences}]
    if not chosen:
        labels = "; ".join(x.label for x in found[:_MOST_SETTINGS]) or "only one, which needs no choosing"
        raise CannotRun(f"The matrix has no setting with {wanted}. It has: {labels}.")
    builds = len({x.name("", "", of_build=True) for x in chosen})
    if len(chosen) > _MOST_SETTINGS or builds > _MOST_BUILDS:
        count = f"{len(chosen)}{' or more' * (len(found) == _MOST_READ)}"
        first = shlex.quote(f"{spec}[{chosen[0].label}]")
        raise CannotRun(
            f"The matrix has {count} settings, and measuring them all could take hours. Choose one, as with "
            f"--environment {first}. Part of a label chooses all that have it."
        )
    return chosen

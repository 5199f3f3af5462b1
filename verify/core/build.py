"""The one way to build a subject from a TARGET.

The construction is written as source. A reproducer holds that text, and `Builder` runs the same text for
the commands that need the optimizer in their own process.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep.verify.core import signature as signatures
from truestep.verify.core import targets
from truestep.verify.core.build_helpers import HELPERS
from truestep.verify.core.literals import Code, keywords, literal
from truestep.verify.core.signature import BASE_INSTANCE, GROUP, WORKING_LR, Signature
from truestep.verify.core.targets import Target

Build: TypeAlias = Callable[[Sequence[Tensor]], Optimizer]

_FIRST_ARGUMENT = {
    "params": "{arguments}",
    "groups": "with_keys({arguments})",
    "named": "with_names({arguments})",
    "model": "torch.nn.ParameterList({arguments})",
    "layers": "as_layers({arguments})",
    "optimizer": "torch.optim.SGD({arguments}, lr={lr}, momentum=0.5)",
}


@dataclass(frozen=True)
class Recipe:
    """The source that imports a subject and builds it."""

    imports: str
    build: str
    """An expression, with `{arguments}` for the parameters and `{options}` for ", name=value" pairs. If it
    has `{lr}`, the learning rate goes there, to a wrapped optimizer."""
    train_mode: str = ""
    """The statement that a schedule-free optimizer needs before its first step."""
    add: str = "optimizer.add_param_group({group})"
    """The statement that adds the dict `{group}`. It may use `{options}` too."""

    def construct(self, groups: str, options: Mapping[str, Any]) -> str:
        """Statements that bind `optimizer`. `groups` is an expression for a list of tensors or of dicts."""
        if keys := _group_keys(options):
            groups = f"with_keys({groups}, {keywords(keys)})"
        call = _filled(self.build, options).replace(BASE_INSTANCE, BASE_INSTANCE.replace("params", groups))
        return f"optimizer = {call.replace('{arguments}', groups)}\n{self.train_mode}".strip()

    def add_group(self, params: str, options: Mapping[str, Any]) -> str:
        """One line that adds the tensors to an `optimizer` that was built with these options."""
        return _filled(self.add, options).replace("{group}", group(params, _group_keys(options)))


def _filled(template: str, options: Mapping[str, Any]) -> str:
    arguments = {name: x for name, x in options.items() if not name.startswith(GROUP)}
    if "{lr}" in template:
        template = template.replace("{lr}", literal(arguments.pop("lr", WORKING_LR)))
    return template.replace("{options}", f", {keywords(arguments)}" if arguments else "")


def group(params: str, options: Mapping[str, Any]) -> str:
    """An expression for one parameter group, with these options or keys of its own."""
    own = "".join(f', "{name.removeprefix(GROUP)}": {literal(x)}' for name, x in options.items())
    return f'{{"params": {params}{own}}}'


def _group_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(GROUP): x for name, x in options.items() if name.startswith(GROUP)}


@dataclass(frozen=True)
class Builder:
    target: Target
    cls: Callable[..., Any]
    fixed: Mapping[str, Any]
    """The arguments that the user has chosen."""
    factory: Target | None = None
    takes: str | None = None
    """What its first argument is, if not what that argument's name suggests."""

    @classmethod
    def load(cls, target: Target, fixed: Mapping[str, Any], factory: Target | None = None) -> "Builder":
        """This runs the target's code."""
        return cls(target, _loaded(target), fixed, factory)

    def fixing(self, fixed: Mapping[str, Any]) -> "Builder":
        return replace(self, fixed=fixed)

    def obstacle(self, remedy: str) -> str | None:
        """Why it cannot be built as asked, if its signature shows that."""
        if self.factory:
            return None
        for name in self.fixed:
            if not (signatures.accepts(self.cls, name) or name in self.signature.forwarded):
                return f"its constructor has no argument {name!r}, which --set gives"
        if unknown := self.signature.unknown:
            return f"its constructor needs {', '.join(unknown)}. Use {remedy}"
        return None

    @functools.cached_property
    def signature(self) -> Signature:
        found = signatures.read(self.cls, self.fixed, self._name, "params" if self.factory else self.takes)
        if not self.factory:
            return found
        # The factory supplies the required arguments, so no guess at one is passed.
        guessed = found.given.keys() - found.defaults.keys() - self.fixed.keys() - {"lr"}
        given = {key: value for key, value in found.given.items() if key not in guessed}
        options = {key: value for key, value in found.options.items() if key not in guessed}
        return replace(found, takes="factory", given=given, options=options)

    @functools.cached_property
    def recipe(self) -> Recipe:
        imports, takes = self.target.import_code(self._name), self.signature.takes
        if self.factory:
            imports += "\n" + self.factory.import_code("factory")
            build = f"factory({self._name}, {{arguments}}{{options}})"
        else:
            first = _FIRST_ARGUMENT[takes]
            if "lr" not in self.signature.forwarded:
                first = first.replace("{lr}", str(WORKING_LR))
            build = f"{self._name}({first}{{options}})"
        if self.factory or not inspect.isclass(self.cls):  # What a function returns is known once it has run.
            return Recipe(imports, build, 'getattr(optimizer, "train", lambda: None)()')
        has_train = inspect.isfunction(inspect.getattr_static(self.cls, "train", None))
        recipe = Recipe(imports, build, "optimizer.train()" if has_train else "")
        if takes == "named":
            return replace(recipe, add='optimizer.add_param_group(*with_names([{group}], "added"))')
        return recipe

    @property
    def dividing_build(self) -> str:
        """A recipe's `build` for a factory that takes only tensors, when it is to be given groups."""
        return f"build_in_groups(factory, {self._name}, {{arguments}}{{options}})"

    @property
    def factory_add(self) -> str:
        """A recipe's `add` for a factory that puts keys of its own into the groups."""
        return f"add_as_factory(optimizer, factory, {self._name}, {{group}}{{options}})"

    def build(self, params: Sequence[Tensor], options: Mapping[str, Any]) -> Optimizer:
        """The optimizer, with exactly these arguments."""
        names: dict[str, Any] = {"torch": torch, "sys": sys, "params": list(params), "options": options}
        names[self._name] = self.cls
        if self.factory:
            names["factory"] = _loaded(self.factory)
        # By reference, since not every value can be written as a literal.
        spelt = {key: x if isinstance(x, Code) else Code(f"options[{key!r}]") for key, x in options.items()}
        exec("\n".join([*HELPERS.values(), self.recipe.construct("params", spelt)]), names)
        optimizer: Optimizer = names["optimizer"]
        return optimizer

    def backends(self) -> dict[str, Build]:
        """A way to build each back end, the simplest first, with the arguments that every run passes."""
        return {
            name: functools.partial(self.build, options={**self.signature.given, **flags})
            for name, flags in self.signature.paths.items()
        }

    @property
    def _name(self) -> str:
        return self.target.name if self.target.name[0].isupper() and not self.target.is_file else "Subject"


def _loaded(target: Target) -> Any:
    return getattr(targets.load(target), target.name)

"""The built-in components that are not dense optimizers.

A component's module `truestep.verify.NAME.built_in` has `tasks(request)` and `reproduce(...)`.
"""

import importlib
from collections.abc import Mapping
from types import ModuleType

from truestep.verify.core.hypothesis_runner import DEPTHS
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

TARGETS: Mapping[str, str] = {
    "embedding": "truestep.impl.embedding:TableBatchedEmbedding",
    "static": "truestep.impl.static:Program",
    "training": "truestep.impl.training:Loop",
}


def named_by(target: Target) -> str | None:
    """The component that a TARGET names, by its module or its class."""
    return next(
        (name for name, text in TARGETS.items() if str(target) in (text, text.partition(":")[0])), None
    )


def effort(request: Request) -> float:
    """How many examples to draw, as a multiple of the usual number."""
    return DEPTHS["thorough"] if request.thorough else 1 / request.sample


def checks_of(name: str) -> ModuleType:
    """Imported on demand, since each takes a while to load."""
    return importlib.import_module(f"truestep.verify.{name}.built_in")

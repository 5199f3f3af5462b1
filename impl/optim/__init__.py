"""Optimizers with torch.optim's interface. Only the names here are public.

What is not an optimizer of this package is torch's own, so that changing the import changes nothing else.
"""

import sys
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils

from truestep.impl.errors import StepRefused
from truestep.impl.optim.adafactor import Adafactor
from truestep.impl.optim.adam_variants import AdEMAMix, CautiousAdamW, Lamb, StableAdamW
from truestep.impl.optim.choice import BackendChoice, choose_backend
from truestep.impl.optim.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
)
from truestep.impl.optim.muon import Muon
from truestep.impl.optim.muon_adamw import MuonAdamW
from truestep.impl.optim.own_rule import from_rule
from truestep.impl.optim.schedule_free import ScheduleFreeAdamW
from truestep.impl.optim.sparse_adam import SparseAdam

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BackendChoice",
    "CautiousAdamW",
    "Lamb",
    "Lion",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "StableAdamW",
    "StepRefused",
    "choose_backend",
    "from_rule",
    "lr_scheduler",
    "swa_utils",
]

# For `from truestep.impl.optim.lr_scheduler import StepLR`.
for _name in ("lbfgs", "lr_scheduler", "optimizer", "swa_utils"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"torch.optim.{_name}"]
# For `from truestep.impl.optim.adamw import AdamW`.
for _class in (ASGD, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, Rprop):
    sys.modules[f"{__name__}.{_class.__name__.lower()}"] = sys.modules[_class.__module__]


def __getattr__(name: str) -> Any:
    """The public names that only some releases of torch have."""
    if name not in torch.optim.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.optim, name)

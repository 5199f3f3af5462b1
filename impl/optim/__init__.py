"""Optimizers with torch.optim's interface. Only the names here are public."""

from truestep.impl.errors import StepRefused
from truestep.impl.optim.adafactor import Adafactor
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
from truestep.impl.optim.own_rule import from_rule
from truestep.impl.optim.sparse_adam import SparseAdam

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BackendChoice",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "StepRefused",
    "choose_backend",
    "from_rule",
]

"""Optimizers with torch.optim's interface, each on five back ends. Only the names here are public."""

from truestep.impl.errors import StepRefused
from truestep.impl.optim.choice import BackendChoice, choose_backend
from truestep.impl.optim.classes import SGD, Adadelta, Adagrad, Adam, AdamW

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "BackendChoice", "StepRefused", "choose_backend"]

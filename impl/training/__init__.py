"""Counters, timers and metrics for a training run, and a small loop under manual optimization."""

from truestep.impl.training.callbacks import Checkpoint
from truestep.impl.training.loop import Loop
from truestep.impl.training.metrics import MetricLog
from truestep.impl.training.module import Module
from truestep.impl.training.tracker import PhaseTracker

__all__ = ["Checkpoint", "Loop", "MetricLog", "Module", "PhaseTracker"]

"""Tells whether a PyTorch optimizer's step is right, and whether it is still fast.

Importing this package must stay free of torch, so that tools can load it at no cost.
"""

from truestep.api import check, read_results, reproduce
from truestep.verify.core.errors import CannotRun

__all__ = ["CannotRun", "check", "read_results", "reproduce"]
__version__ = "0.1.0"

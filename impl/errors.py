"""The errors that the optimizers raise on purpose."""


class StepRefused(RuntimeError):
    """A step could not be taken. No parameter and no state has changed."""


class KernelUnavailable(StepRefused):
    """A fused kernel cannot be built on this machine."""

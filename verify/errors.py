"""The two ways in which a check ends early."""


class CannotRun(Exception):
    """The request or the machine is at fault, and nothing has been shown about the subject."""


class Violation(AssertionError):
    """The subject has been shown to be wrong."""

"""Lowerings of a traced rule. None of them knows an optimizer by name."""

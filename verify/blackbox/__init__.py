"""Verifies anyone's optimizer as a black box.

Every experiment is generated as a small program and then executed. So the reproducer of a fault is the
very code that found it.
"""

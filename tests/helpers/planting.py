"""Plants a mistake in the real source of a function."""

import inspect
import textwrap


def edit_function(monkeypatch, function, right, wrong):
    """Every holder of the function sees the edit, until the test ends."""
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert right in source
    exec(source.replace(right, wrong), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)

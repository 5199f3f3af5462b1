import pytest

from truestep.impl import static


@pytest.fixture
def startup():
    return static.Program()


@pytest.fixture
def main(startup):
    """A program whose guard is open for the whole test."""
    with static.program_guard(program := static.Program(), startup):
        yield program

import functools

import pytest

from truestep.bench.gate.sources import parameters


class Plain:
    def __init__(self, size):
        self.size = size


class Shown:
    def __init__(self, text):
        self.text = text

    def __repr__(self):
        return self.text


def scaled(by):
    return lambda x: x * by


@pytest.mark.parametrize(
    "make",
    [
        lambda: ["a", "b", 1, (2,), None],
        lambda: [Plain(1), Plain(2), Plain(3)],
        lambda: [scaled(1), scaled(2), lambda x: x + 1, lambda x: x + 2],
        lambda: [functools.partial(scaled(1), 1), functools.partial(scaled(1), 2)],
    ],
)
def test_a_value_is_found_at_another_address_and_place(make):
    here, there = make(), make()[::-1]
    wanted, offered = parameters.describe(here), parameters.describe(there)
    assert [parameters.find(x, offered) for x in wanted] == list(range(len(here)))[::-1]
    assert len({x["name"] for x in wanted}) == len(here)
    assert not any("0x" in x["name"] for x in wanted)


def test_a_literal_is_named_as_in_asv_but_for_the_order_of_a_set():
    values = ["at 0x1234567890ab", (1,), (), [1, "a"], {"k": (1, 2)}, 0.5, set()]
    assert [x["name"] for x in parameters.describe(values)] == list(map(repr, values))
    assert parameters.describe([({"b", "c", "a"},)])[0]["name"] == "({'a', 'b', 'c'},)"


@pytest.mark.parametrize(
    ("here", "there", "places"),
    [
        ([Shown("S({a, b})"), Shown("S({c, d})")], [Shown("S({d, c})"), Shown("S({b, a})")], [1, 0]),
        ([Shown("old 1"), Shown("old 2")], [Shown("New(1)"), Shown("New(2)")], [0, 1]),
        ([Shown("a"), Shown("b")], [Shown("c"), Shown("a")], [1, None]),
        (["a", "b"], ["c", "b"], [None, 1]),
        (["ab"], ["ba"], [None]),
    ],
)
def test_an_object_whose_repr_differs_is_found_and_a_literal_is_not(here, there, places):
    offered = parameters.describe(there)
    assert [parameters.find(x, offered) for x in parameters.describe(here)] == places

"""Puts a case and its values into words."""

import re

from truestep.verify.blackbox.case import HALF, InputCase
from truestep.verify.core.literals import keywords

_WORDS = {
    "half": "half precision",
    "complex": "complex parameters",
    "float64": "float64 parameters",
    "mixed-dtypes": "mixed dtypes",
    "empty": "an empty parameter",
    "0-d": "a 0-d parameter",
    "one-element": "a parameter of one element",
    "long-list": "many parameters",
    "zero-param": "parameters of zero",
    "steady-grad": "a gradient that stays the same",
    "missing-grad": "a missing gradient",
    "grad-strides": "a gradient whose strides are not its parameter's",
}


def condition(case: InputCase) -> str:
    """The trigger as the start of a sentence."""
    rest = sorted(case.features - {case.backend, *case.options, *(case.under_test or ())[:1]})
    rest = [x for x in rest if x not in ("non-contiguous", "one-element" * ("0-d" in rest))]
    rest += [f"{case.layout} parameters"] * (case.layout in ("transposed", "channels_last"))
    if "half" in rest and len(halves := case.used_dtypes & set(HALF)) == 1:
        rest[rest.index("half")] = f"{min(halves)} parameters"
    words = [_WORDS.get(x) or x.replace("-param", " parameters").replace("-grad", " gradients") for x in rest]
    words = [*(keywords({name: value}) for name, value in case.options.items()), *words]
    listed = ", ".join([*words[:-2], " and ".join(words[-2:])])
    return f"on the {case.backend} path, " * bool(case.backend) + f"with {listed}, " * bool(words)


def sentence(text: str) -> str:
    return text if re.match(r"\w+\(", text) else text[0].upper() + text[1:]


def distinguished(one: float, other: float) -> tuple[str, str]:
    """Both with just enough digits to show the difference."""
    digits = next((n for n in range(2, 16) if f"{one:.{n}g}" != f"{other:.{n}g}"), 15) + 2
    return f"{one:.{digits}g}", f"{other:.{digits}g}"

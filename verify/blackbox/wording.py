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
    "4-d": "a 4-d parameter",
    "one-element": "a parameter of one element",
    "side-of-1": "a parameter with a dimension of size 1",
    "long-list": "many parameters",
    "large": "a large parameter",
    "many-dimensions": "a parameter of three or more dimensions",
    "zero-param": "parameters that start at zero",
    "zero-grad": "zeros in the gradients",
    "tiny-grad": "tiny gradients",
    "huge-grad": "huge gradients",
    "strided-param": "a parameter that is a strided view",
    "offset-param": "a parameter that is a view at an offset",
    "steady-grad": "a gradient that stays the same",
    "missing-grad": "a missing gradient",
    "grad-strides": "a gradient whose strides differ from its parameter's",
}


def condition(case: InputCase) -> str:
    """The trigger as the start of a sentence."""
    features = set(case.features) - case.named_features - {"non-contiguous"}
    if "0-d" in features:
        features.discard("one-element")
    if "channels_last" in (case.layout, case.grad_layout):
        features.discard("4-d")
    if "4-d" in features:
        features.discard("many-dimensions")
    names = dict(_WORDS)
    if len(halves := case.used_dtypes & set(HALF)) == 1:
        names["half"] = f"{min(halves)} parameters"
    words = [phrase for _, phrase in case.region]
    words += [keywords({name: value}) for name, value in {**case.region_options, **case.options}.items()]
    words += [names[feature] for feature in sorted(features)]
    if case.layout in ("transposed", "channels_last"):
        words.append(f"{case.layout} parameters")
    if not words:
        return on_backend(case)
    listed = ", ".join([*words[:-2], " and ".join(words[-2:])])
    return f"{on_backend(case)}with {listed}, "


def on_backend(case: InputCase) -> str:
    """The back end as the start of a sentence, unless it is the simplest."""
    return f"on the {case.backend} back end, " if case.backend else ""


def sentence(text: str) -> str:
    """The text with a capital, unless it starts with code such as `step(closure)` or `maximize=True`."""
    return text if re.match(r"\w+[(=[]", text) else text[0].upper() + text[1:]


def distinguished(one: float, other: float) -> tuple[str, str]:
    """Both with just enough digits to show the difference."""
    digits = next((n for n in range(2, 16) if f"{one:.{n}g}" != f"{other:.{n}g}"), 15) + 2
    return f"{one:.{digits}g}", f"{other:.{digits}g}"

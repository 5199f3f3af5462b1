"""The functions that a rule may call, under torch's names and with its arguments.

Each takes a node first, and is written in the graph's basic operations. Most are methods too.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from truestep.impl.compiler.graph import (
    COMPARISONS,
    ROUNDINGS,
    UNARY_FUNCTIONS,
    Node,
    Operand,
    apply,
    as_node,
    number,
    where,
)

FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Unknown:
    """A tensor's dtype or device, which a rule may pass on but not look at."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Unknown):
            self._refuse()
        return True

    def __hash__(self) -> int:
        return self._refuse()

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    def _refuse(self) -> int:
        raise TypeError(
            "A rule is the same for every dtype and device, and cannot ask which it has. Half precision is "
            "computed in float32 already. For anything else that differs, add an option."
        )


def _named(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _unary(op: str) -> Callable[..., Node]:
    return lambda input: apply(op, input)


def _binary(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, input, other)


def _times(factor: Operand, x: Operand) -> Operand:
    return x if isinstance(factor, float | int) and factor == 1 else apply("mul", factor, x)


# Arithmetic.

FUNCTIONS |= {op: _unary(op) for op in ("abs", "neg", "sign", "sqrt", *UNARY_FUNCTIONS, *ROUNDINGS)}
FUNCTIONS |= {op: _binary(op) for op in ("mul", "maximum", "minimum", "atan2", "copysign", *COMPARISONS)}
FUNCTIONS |= {
    "add": lambda input, other, *, alpha=1: input + _times(alpha, other),
    "sub": lambda input, other, *, alpha=1: input - _times(alpha, other),
    "rsub": lambda input, other: other - input,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + _times(value, tensor1) * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: input + _times(value, tensor1) / tensor2,
    "lerp": lambda input, end, weight: Node.lerp(input, end, weight),
    "square": lambda input: input * input,
    "rsqrt": lambda input: 1 / input.sqrt(),
    "reciprocal": lambda input: 1 / input,
    "exp2": lambda input: 2**input,
    "tan": lambda input: apply("sin", input) / apply("cos", input),
    "atan": lambda input: apply("atan2", input, 1),
    "frac": lambda input: input - apply("trunc", input),
    "relu": lambda input, inplace=False: input.maximum(0),
    "clamp_min": lambda input, min: input.maximum(min),
    "clamp_max": lambda input, max: input.minimum(max),
    "clamp": lambda input, min=None, max=None: Node.clamp(input, min, max),
}


@_named("pow")
def _pow(input: Node, exponent: Operand) -> Node:
    if input.is_tensor and isinstance(exponent, float | int):
        if exponent == 3:
            return apply("mul", input * input, input)
        if exponent == 0.25:
            return apply("sqrt", input.sqrt())
        if exponent in (-1, -0.5):
            return apply("div", 1, input if exponent == -1 else input.sqrt())
    return Node.__pow__(input, exponent)


def _whole_division(op: str, advice: str, input: Node, other: Operand) -> Node:
    result = apply(op, input, other)
    if result.is_elementwise:
        raise TypeError(f"A rule has % and // for numbers, and not for a tensor's elements. Write {advice}.")
    return result


FUNCTIONS["remainder"] = functools.partial(_whole_division, "mod", "x - y * torch.floor(x / y)")
FUNCTIONS["floor_divide"] = functools.partial(_whole_division, "floordiv", "torch.floor(x / y)")


@_named("div")
def _div(input: Node, other: Operand, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return input // other  # type: ignore[operator]
    if rounding_mode is not None:
        raise TypeError(f"A rule cannot use rounding_mode={rounding_mode!r}. Write torch.trunc(x / y).")
    return input / other


# Conditions.


def _logical(op: str) -> Callable[..., Node]:
    return lambda input, other: apply(op, input != 0, as_node(other) != 0) != 0


def _bitwise(logical: str) -> Callable[..., Any]:
    def on_conditions(*operands: Any) -> Any:
        if not all(isinstance(x, bool) or as_node(x).op in COMPARISONS for x in operands):
            raise TypeError(
                "A rule has & | ^ ~ for comparisons only. Compare first, as in (x != 0) & (y > 0)."
            )
        return FUNCTIONS[logical](*operands)

    return on_conditions


FUNCTIONS |= {
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(as_node(mask), value, input),
    "logical_and": _logical("mul"),
    "logical_or": _logical("add"),
    "logical_xor": _logical("sub"),
    "logical_not": lambda input: input == 0,
    **{f"bitwise_{name}": _bitwise(f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == math.inf,
    "isfinite": lambda input: abs(input) < math.inf,
}


@_named("nan_to_num")
def _nan_to_num(input: Node, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    largest = torch.finfo(torch.float32).max
    input = where(input == math.inf, largest if posinf is None else posinf, input)
    input = where(input == -math.inf, -largest if neginf is None else neginf, input)
    return where(input != input, 0 if nan is None else nan, input)


# Copies and conversions. A traced value never changes, and has no shape, so most of these do nothing.


@_named("full_like")
def _full_like(input: Node, fill_value: Operand, *, dtype: Any = None, **_layout: Any) -> Node:
    return _converted(where(input == input, fill_value, fill_value), dtype)


def _converted(x: Node, to: Any) -> Node:
    if to is torch.bool:
        return x != 0
    if to is None:
        return x
    if (
        isinstance(to, Unknown | Node)
        or to is torch.float32
        or (to is torch.float64 and not x.is_elementwise)
    ):
        return number(x)
    raise TypeError(
        f"A rule cannot convert to {to}. It computes in float32, or in float64 for such parameters, where "
        "they are. Leave the conversion out; state_format chooses how the state is stored."
    )


@_named("to", "type", "type_as", "tensor", "as_tensor", "scalar_tensor")
def _to(input: Node, *targets: Any, dtype: Any = None, device: Any = None, **_copying: Any) -> Node:
    return functools.reduce(_converted, [*targets, dtype], input)


@_named("view", "reshape")
def _view(input: Node, *shape: Any) -> Node:
    if shape not in [(-1,), ((-1,),), ([-1],)]:
        raise TypeError(NO_SHAPE)
    return input


@_named("item")
def _item(input: Node) -> Node:
    if input.is_elementwise:
        raise TypeError("A tensor is not one number. Reduce it first, as with .mean() or .norm().")
    return input


NO_SHAPE = (
    "A rule is the same for every shape: it works on single elements, and reduces over whole tensors only. "
    "To treat matrices and vectors differently, put them in groups with different options."
)

FUNCTIONS |= {
    **dict.fromkeys(("clone", "contiguous"), lambda input, *, memory_format=None: input),
    **dict.fromkeys(("conj", "flatten", "ravel", "positive"), lambda input: input),
    **dict.fromkeys(("view_as", "reshape_as"), lambda input, other: input),
    "detach": lambda input: input,
    "float": lambda input: number(input),
    "double": lambda input: _converted(input, torch.float64),
    "half": lambda input: _converted(input, torch.float16),
    "bfloat16": lambda input: _converted(input, torch.bfloat16),
    "bool": lambda input: input != 0,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "expand_as": lambda input, other: _full_like(other, input),
    "is_tensor": lambda input: input.is_tensor,
    "is_complex": lambda input: False,  # A complex tensor is stepped as pairs of reals.
}


# Reductions.


def _over_everything(reduce: Callable[[Node], Any]) -> Callable[..., Any]:
    def reduction(input: Node, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        _refuse_axes(dim)
        return reduce(number(input))

    return reduction


def _refuse_axes(dim: object) -> None:
    if dim is not None:
        raise TypeError(f"Leave out dim={dim!r}. {NO_SHAPE}")


FUNCTIONS |= {name: _over_everything(getattr(Node, name)) for name in ("sum", "mean", "amax", "amin")}
FUNCTIONS |= {
    "numel": lambda input: Node.numel(input),
    "count_nonzero": _over_everything(lambda x: (x != 0).sum()),
    "any": _over_everything(lambda x: (x != 0).sum() > 0),
    "all": _over_everything(lambda x: (x == 0).sum() == 0),
    "dot": lambda input, tensor: (input * tensor).sum(),
}


def _extreme(reduction: str, pairwise: str, input: Node, other: Any = None, **axes: Any) -> Any:
    """torch reads an int after a tensor as an axis."""
    if other is None or (input.is_elementwise and isinstance(other, int)):
        if other is not None:
            raise TypeError(f"torch would read {other} as an axis. For a bound, write x.{pairwise}({other}).")
        return FUNCTIONS[reduction](input, **axes)
    return apply(pairwise, input, other)


FUNCTIONS["max"] = functools.partial(_extreme, "amax", "maximum")
FUNCTIONS["min"] = functools.partial(_extreme, "amin", "minimum")


@_named("norm")
def _norm(input: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    _refuse_axes(dim)
    input = number(input)
    if isinstance(p, str) and p != "fro":
        raise TypeError(f"A rule cannot take the norm {p!r}. {NO_SHAPE}")
    if p is None or isinstance(p, str) or p == 2:  # If p is an option, these are branches.
        return Node.norm(input)
    if p == 0:
        return (input != 0).sum()
    if not isinstance(p, Node) and p in (1, math.inf, -math.inf):
        return {1: Node.sum, math.inf: Node.amax, -math.inf: Node.amin}[p](abs(input))
    return (abs(input) ** p).sum() ** (1 / p)


@_named("linalg_vector_norm")
def _vector_norm(x: Node, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    return _norm(x, ord, dim)


@_named("linalg_norm")
def _matrix_or_vector_norm(input: Node, ord: Any = None, dim: Any = None, **_result: Any) -> Any:
    if not (ord is None or isinstance(ord, str)):
        raise TypeError(
            "With an order, torch.linalg.norm depends on the shape. Write torch.linalg.vector_norm(x, order)."
        )
    return _norm(input, ord, dim)


@_named("var")
def _var(
    input: Node, dim: Any = None, unbiased: bool = True, *, correction: Any = None, **_result: Any
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    _refuse_axes(dim)
    if not input.is_elementwise:
        raise TypeError("A rule can take the variance of a tensor, and not of one number.")
    freedom = apply("numel", input) - (int(unbiased) if correction is None else correction)
    return apply("sum_of_squares", input - input.mean()) / freedom.maximum(0)


FUNCTIONS["std"] = lambda input, *args, **kwargs: _var(input, *args, **kwargs).sqrt()

_SYNONYMS = {
    "abs": "absolute fabs",
    "atan": "arctan",
    "atan2": "arctan2",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "clamp": "clip",
    "div": "divide true_divide truediv",
    "dot": "vdot",
    "expm1": "special_expm1",
    "floor_divide": "floordiv",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "log1p": "special_log1p",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "numel": "nelement",
    "pow": "power",
    "remainder": "mod",
    "round": "rint",
    "sigmoid": "special_expit",
    "sign": "sgn",
    "sub": "subtract",
    "trunc": "fix",
}
"""torch's other names, those of its tensors' operators, and NumPy's."""
FUNCTIONS |= {other: FUNCTIONS[name] for name, others in _SYNONYMS.items() for other in others.split()}


def _one_number(x: Any) -> Any:
    return _item(x) if isinstance(x, Node) else x


def _builtin_extreme(beyond: Callable[[Any, Any], Any], name: str, *args: Any) -> Any:
    """As Python's, which keeps the first unless another compares beyond it. A NaN never does."""
    first, *others = values = list(args[0] if len(args) == 1 else args)
    if any(isinstance(x, Node) and x.is_elementwise for x in values):
        raise TypeError(
            f"Python's {name} cannot compare tensors. Write torch.{name}imum(a, b), or x.{name}()."
        )
    return functools.reduce(lambda a, b: where(beyond(as_node(b), a), b, a), others, first)


def _round(x: Node, ndigits: int | None = None) -> Node:
    if ndigits:
        raise TypeError("A rule can round to whole numbers only. Write round(x * 100) / 100 or the like.")
    return apply("round", x)


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*(as_node(_one_number(x)) for x in args))


_IN_MATH = "atan atan2 ceil copysign cos exp exp2 expm1 fabs floor isfinite isinf isnan log10 log1p log2 pow"

PYTHONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{getattr(math, x): _of_numbers(FUNCTIONS[x]) for x in f"{_IN_MATH} sin sqrt tan tanh trunc".split()},
    math.log: _of_numbers(lambda x, base=None: x.log() if base is None else x.log() / base.log()),
    math.hypot: _of_numbers(lambda *sides: functools.reduce(operator.add, [x * x for x in sides]).sqrt()),
    float: _of_numbers(number),
    int: _of_numbers(FUNCTIONS["trunc"]),
    round: _round,
    min: functools.partial(_builtin_extreme, operator.lt, "min"),
    max: functools.partial(_builtin_extreme, operator.gt, "max"),
}
"""What stands in for Python's own functions, when an argument is traced."""

"""The values that a rule is called with. They act as tensors and numbers do, or say why they cannot."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from truestep.impl.compiler import branches
from truestep.impl.compiler.graph import Node, as_node
from truestep.impl.compiler.vocabulary import FUNCTIONS, NO_SHAPE, PYTHONS, Unknown

_NOT_A_NUMBER = (
    "A rule is traced before any step, so this value is not yet a number that Python could use. Write it "
    "with operators and methods, as x ** 0.5, x.log(), x.floor() or x.minimum(1). math's usual functions, "
    "float and int work too, in the rule and in the functions that it calls by name, if they are only "
    "called, and math is imported at the top of the file."
)
_NOT_A_KEY = (
    "The step count, an option or a result cannot be an index, a key, a length or a member of a set. Compare "
    "it, as in `if h.step == 1:` or `h.step in (1, 2)`."
)
_ADVICE = {
    **dict.fromkeys("shape size ndim dim ndimension T mT t transpose permute matmul mm".split(), NO_SHAPE),  # noqa: SIM905
    **dict.fromkeys(("stack", "cat", "squeeze", "unsqueeze", "outer", "einsum"), NO_SHAPE),
    **dict.fromkeys(
        ("rand_like", "randn_like", "bernoulli", "normal", "normal_", "uniform_", "dropout"),
        "It draws no random numbers. Add noise to the gradient before the step.",
    ),
    **dict.fromkeys(
        ("copy_", "fill_", "zero_"), "It works out of place. Return the new value under its key."
    ),
    **dict.fromkeys(("int", "long"), "Write x.trunc(), or for a comparison x.float()."),
    **dict.fromkeys(("finfo", "iinfo"), "It is the same for every dtype. Make that number an option."),
    **dict.fromkeys(
        ("nonzero", "argwhere", "masked_select"),
        "Write torch.where(mask, a, b) to treat some elements apart, or x.count_nonzero() to count them.",
    ),
    "grad": "The gradient is its second argument.",
    "fmod": "Write x - y * torch.trunc(x / y).",
    "softplus": "Write torch.relu(x) + torch.log1p(torch.exp(-abs(x))).",
    "normalize": "Write x / x.norm().clamp(min=eps).",
    "cosine_similarity": "Write (x * y).sum() / (x.norm() * y.norm()).clamp(min=eps).",
}


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What torch's function of that name gives."""
    if name.startswith("__"):  # An operator of a real tensor.
        name = name.strip("_")
    if name not in FUNCTIONS:
        raise _lacking(name)
    named = {key: x for key, x in kwargs.items() if not (key == "out" and x is None)}
    if "out" in named or named.get("inplace"):
        raise TypeError(
            f"A rule works out of place, so {name} cannot write its result. Write x = {name}(...)."
        )
    if args and not (name.startswith("bitwise_") and isinstance(args[0], bool)):
        args = [_symbol(args[0]), *args[1:]]
    try:
        return FUNCTIONS[name](*args, **named)
    except TypeError:
        _check_arguments(name, args, named)
        raise


def _check_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Python's own error would name the function that stands for torch's."""
    signature = inspect.signature(FUNCTIONS[name])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"In a rule, {name} takes ({', '.join(signature.parameters)}): {error}.") from None


def _symbol(x: object) -> "Symbol":
    return x if isinstance(x, Symbol) else Symbol("constant", constant=as_node(x).constant)


def _lacking(name: str) -> TypeError:
    if name.endswith("_") and name[:-1] in FUNCTIONS:
        advice = f"It works out of place: write x = x.{name[:-1]}(...), and return the new value."
    elif name.startswith("_foreach_"):
        advice = "It is written for one tensor. Use the function without _foreach_, and pass foreach=True."
    else:
        advice = _ADVICE.get(
            name,
            "Write it with arithmetic, comparisons, torch.where, abs, sign, sqrt, clamp, exp, log, sin, cos, "
            "tanh, atan2, floor, and the reductions sum, mean, norm, std, max and min.",
        )
    return TypeError(f"A rule cannot use {name}. {advice}")


def _method(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(name, args[::-1] if reflected else args, kwargs)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise TypeError(message)

    return refuse


class Symbol(Node):
    """A node while its rule is running. The traced program has plain copies."""

    __pow__ = _method("pow")
    __mod__, __rmod__ = _method("remainder"), _method("remainder", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", reflected=True)
    __and__ = __rand__ = _method("bitwise_and")
    __or__ = __ror__ = _method("bitwise_or")
    __xor__ = __rxor__ = _method("bitwise_xor")
    __invert__, __pos__ = _method("bitwise_not"), _method("positive")
    __floor__, __ceil__, __trunc__ = _method("floor"), _method("ceil"), _method("trunc")
    __float__ = __int__ = __complex__ = _refusal(_NOT_A_NUMBER)
    __index__ = _refusal(_NOT_A_KEY)
    __matmul__ = __rmatmul__ = __len__ = __iter__ = _refusal(NO_SHAPE)
    __getitem__ = __setitem__ = _refusal(
        f"A rule cannot index a tensor. For a mask, write x = torch.where(mask, value, x). {NO_SHAPE}"
    )
    dtype = device = Unknown()
    is_sparse = False

    @property
    def data(self) -> "Symbol":
        return self

    def where(self, condition: Any, other: Any) -> Any:
        return call("where", [condition, self, other], {})

    def __round__(self, ndigits: int | None = None) -> Any:
        return PYTHONS[round](self, ndigits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __bool__(self) -> bool:
        if self.is_elementwise:
            raise TypeError(
                "A rule cannot branch on a tensor's elements, as `if`, `and`, `or`, `not`, min and max do. "
                "Write torch.where, & | ~, torch.minimum or torch.maximum, or reduce first, as with .any()."
            )
        return branches.decide(self)

    def __eq__(self, other: Any) -> Any:
        return False if other is None or isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: Any) -> Any:
        return True if other is None or isinstance(other, str) else super().__ne__(other)

    def __hash__(self) -> int:
        """A number's hash is its value's, so `h.step in {1, 2}` would quietly be false."""
        if not self.is_elementwise:
            raise TypeError(_NOT_A_KEY)
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _lacking(name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.__qualname__.endswith(("Tensor.where", "TensorBase.where")):
            return Symbol.where(_symbol(args[0]), *args[1:], **(kwargs or {}))
        return call(function.__name__, args, kwargs or {})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = {"equal": "eq"}.get(function.__name__, function.__name__)
        return call(name if method == "__call__" else f"{name}.{method}", args, kwargs)

    @staticmethod
    def _note_use(args: Sequence[Node]) -> None:
        """Give values the names that the rule has for them, so that generated code reads like it."""
        if not (wanted := {id(arg) for arg in args if arg.name is None and isinstance(arg, Symbol)}):
            return
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        for name, value in frame.f_locals.items() if frame else ():
            if id(value) in wanted and value.name is None:
                value.name = name


for _name in FUNCTIONS.keys() - {"where", "is_tensor"}:
    setattr(Symbol, _name, _method(_name))

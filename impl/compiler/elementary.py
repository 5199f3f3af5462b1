"""exp, log, powers and the like, from operations that round alike in C, in Triton and in torch.

Each is written once, as a graph for float32 or float64. Besides + - * /, abs, comparisons and `where`, it has
`copysign` and three operations on a number's bits:

    power_of_two(k)   2 ** k, for a whole k that gives a normal number
    exponent(x)       floor(log2(x)), for a normal x above zero
    mantissa(x)       x / 2 ** exponent(x)

Polynomials are Taylor series, cut where the next term no longer shows. No fused multiply-add is assumed, and
nothing is negated, which in Triton would lose the sign of a zero.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from truestep.impl.compiler.graph import ROUNDINGS, UNARY_FUNCTIONS, Node, apply, where

ARITY = {**dict.fromkeys((*UNARY_FUNCTIONS, *ROUNDINGS), 1), "atan2": 2, "copysign": 2, "pow": 2}

_Pair: TypeAlias = tuple[Any, Any]
"""A value, and what rounding has left out of it."""


class Format(NamedTuple):
    width: int
    precision: int
    """In bits, with the one that is not stored."""
    bias: int

    @property
    def whole(self) -> float:
        """The number from which on all are whole. Its neighbour's bits are its own plus one."""
        return 2.0 ** (self.precision - 1)


FLOAT32, FLOAT64 = Format(32, 24, 127), Format(64, 53, 1023)


def _odd_powers(n: int, sign: int) -> Fraction:
    """atan(1 / n) if `sign` is -1, and atanh(1 / n) if it is 1, to 1,400 bits."""
    unit, count = 1 << 1420, int(710 / math.log2(n)) + 1
    return Fraction(sum(sign**i * (unit // (n ** (2 * i + 1) * (2 * i + 1))) for i in range(count)), unit)


def _leading(x: Fraction, bits: int) -> float:
    scale = Fraction(2) ** (bits - math.frexp(x)[1])
    return float(round(x * scale) / scale)


def _copysign(size: Any, sign: Any) -> Node:
    return apply("copysign", size, sign)


def _exact_sum(a: Any, b: Any) -> _Pair:
    """Knuth's."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


@functools.cache
def definition(op: str, format: Format) -> Node:
    """The function's value. Its inputs are named "x" and "y"."""
    inputs = [Node("input", name=name, is_tensor=True) for name in "xy"[: ARITY[op]]]
    found: Node = getattr(_functions(format), op)(*inputs)
    return found


class _Functions:
    def __init__(self, format: Format) -> None:
        self._format, self._bits = format, format.precision
        self._pi = 16 * _odd_powers(5, -1) - 4 * _odd_powers(239, -1)
        # The first part is short, so that its product with any exponent is exact.
        self._ln2 = self._parts(2 * _odd_powers(3, 1), self._bits - format.bias.bit_length() - 1)
        self._exp_limit = (format.bias + self._bits + 2) * math.log(2)
        """Beyond it, either way, exp is infinite or zero."""

    def _parts(self, x: Fraction, bits: int) -> _Pair:
        return (first := _leading(x, bits)), float(x - Fraction(first))

    def _series(self, x: Node, largest: float, coefficient: Callable[[int], float], weight: float) -> Any:
        """The sum of `coefficient(i) * x**i`, which counts `weight` times at most against the result."""
        shows = itertools.takewhile(
            lambda i: weight * abs(coefficient(i)) * largest**i > 2.0 ** -(self._bits + 3), itertools.count()
        )
        last, *others = reversed(list(map(coefficient, shows)))
        total: Any = last
        for term in others:
            total = total * x + term
        return total

    def _halves(self, x: Any) -> _Pair:
        """Veltkamp's. The product of two such halves is exact."""
        if not isinstance(x, Node):
            return self._parts(Fraction(x), self._bits // 2)
        scaled = x * (2.0 ** -(-self._bits // 2) + 1)
        return (high := scaled - (scaled - x)), x - high

    def _exact_product(self, a: Any, b: Any) -> _Pair:
        """Dekker's."""
        (a1, a2), (b1, b2), product = self._halves(a), self._halves(b), a * b
        return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2

    def _round_small(self, x: Any) -> Any:
        return x + 1.5 * self._format.whole - 1.5 * self._format.whole

    def _within(self, x: Node, limit: float) -> Node:
        return where(abs(x) > limit, _copysign(limit, x), x)

    def copysign(self, x: Node, y: Node) -> Node:
        return _copysign(x, y)

    def round(self, x: Node) -> Node:
        size, whole = abs(x), self._format.whole
        return where(size < whole, _copysign(size + whole - whole, x), x)

    def floor(self, x: Node) -> Node:
        nearest = self.round(x)
        return where(nearest > x, nearest - 1, nearest)

    def ceil(self, x: Node) -> Node:
        nearest = self.round(x)
        return _copysign(where(nearest < x, nearest + 1, nearest), x)

    def trunc(self, x: Node) -> Node:
        return _copysign(self.floor(abs(x)), x)

    def _exp_parts(self, x: Node, tail: Node | None = None) -> _Pair:
        """k and q, where exp(x + tail) is 2**k * (1 + q)."""
        k = self._round_small(x * math.log2(math.e))
        rest = k * self._ln2[1] if tail is None else k * self._ln2[1] - tail
        r = x - k * self._ln2[0] - rest
        return k, r + r * r * self._series(r, 0.35, lambda i: 1 / math.factorial(i + 2), 0.35)

    def _scaled(self, x: Node, k: Node) -> Any:
        """In two steps, so that it underflows and overflows as the true value does."""
        half = self._round_small(k * 0.5)
        return x * apply("power_of_two", half) * apply("power_of_two", k - half)

    def exp(self, x: Node, tail: Node | None = None) -> Any:
        k, q = self._exp_parts(self._within(x, self._exp_limit), tail)
        return self._scaled(1 + q, k)

    def expm1(self, x: Node) -> Node:
        k, q = self._exp_parts(self._within(x, self._exp_limit))
        power = apply("power_of_two", self._within(k, self._bits + 2))
        near = where(k == 1, 2 * (q + 0.5), power * q + (power - 1))
        return _copysign(where(k > self._bits + 2, self._scaled(1 + q, k), near), x)

    def tanh(self, x: Node) -> Node:
        k, q = self._exp_parts(2 * self._within(abs(x), 20))
        power = apply("power_of_two", k)
        grown = power * q + (power - 1)
        return _copysign(where(k > 1, 1 - 2 / (grown + 2), grown / (grown + 2)), x)

    def sigmoid(self, x: Node) -> Any:
        small = self.exp(_copysign(x, -1))
        return where(x < 0, small, 1) / (1 + small)

    def _log_parts(self, x: Node) -> _Pair:
        """k and f, where x is 2**k * (1 + f), and 1 + f is within a factor of sqrt(2) of 1."""
        subnormal = x < 2.0 ** (1 - self._format.bias)
        x = where(subnormal, x * 2.0**self._bits, x)
        mantissa = apply("mantissa", x)
        large = mantissa > math.sqrt(2)
        k = apply("exponent", x) - where(subnormal, self._bits, 0) + where(large, 1, 0)
        return k, where(large, mantissa * 0.5, mantissa) - 1

    def _log_near_one(self, f: Node) -> Any:
        """log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f."""
        s = f / (2 + f)
        z = s * s
        return f - s * (f - z * self._series(z, 0.0295, lambda i: 2 / (2 * i + 3), 0.015))

    def _log_or_limit(self, x: Node, value: Node) -> Node:
        value = where(x > 0, value, where(x == 0, -math.inf, math.nan))
        return where(x == math.inf, x, value)

    def log(self, x: Node, tail: Any = 0.0) -> Node:
        k, f = self._log_parts(x)
        small = self._log_near_one(f) + (k * self._ln2[1] + tail)
        return self._log_or_limit(x, k * self._ln2[0] + small)

    def log2(self, x: Node) -> Node:
        k, f = self._log_parts(x)
        return self._log_or_limit(x, k + self._log_near_one(f) * math.log2(math.e))

    def log10(self, x: Node) -> Any:
        return self.log(x) * math.log10(math.e)

    def log1p(self, x: Node) -> Node:
        total = 1 + x
        return _copysign(self.log(total, (x - (total - 1)) / total), x)

    def _long_log(self, x: Node) -> _Pair:
        """With a dozen more bits, since a power's error is the logarithm's times up to 700."""
        k, f = self._log_parts(x)
        s = f / (2 + f)
        product, error = self._exact_product(s, f)
        s_tail = (f - 2 * s - product - error) / (2 + f)
        z, z_tail = self._exact_product(s, s)
        cube, cube_tail = self._exact_product(z, s)
        factor, factor_tail = self._parts(Fraction(2, 3), self._bits)
        third, tail = self._exact_product(cube, factor)
        tail = tail + cube * factor_tail + (cube_tail + z_tail * s) * factor + 2 * s_tail * (1 + z + z * z)
        rest = cube * z * self._series(z, 0.0295, lambda i: 2 / (2 * i + 5), 0.2)
        total = k * self._ln2[0]
        for term in (2 * s, third, rest + k * self._ln2[1]):
            total, error = _exact_sum(total, term)
            tail = tail + error
        return total, tail

    def pow(self, x: Node, y: Node) -> Node:
        size, bounded = abs(x), self._within(y, 2.0 ** (self._bits + 12))
        log, log_tail = self._long_log(size)
        product, tail = self._exact_product(bounded, log)
        value = self.exp(product, where(abs(product) < self._exp_limit, tail + bounded * log_tail, 0))
        value = where(size == math.inf, where(y > 0, math.inf, 0), value)
        value = where(size == 0, where(y > 0, 0, math.inf), value)
        half = y * 0.5
        signed = where(abs(half - self.round(half)) == 0.5, _copysign(value, x), value)
        no_value = where(x < 0, where(size == math.inf, value, math.nan), value)
        value = where(self.round(y) == y, signed, no_value)
        value = where(x != x, x, where(y != y, y, value))
        return where(x == 1, 1, where(y == 0, 1, value))

    def atan2(self, x: Node, y: Node) -> Node:
        rise, run = abs(x), abs(y)
        steep = rise > run
        t = where(steep, run, rise) / where(steep, rise, run)
        t = where(rise == run, where(rise == 0, 0, 1), t)
        far = t > 0.5
        t = where(far, (t - 1) / (t + 1), t)
        z = t * t
        tail = t * z * self._series(z, 0.25, lambda i: (-1) ** (i + 1) / (2 * i + 3), 0.25)
        # The result is a whole number of eighth turns, plus or minus the small angle.
        eighths, sign = where(far, 1, 0), where(steep, -1, 1)
        eighths = where(steep, 2 - eighths, eighths)
        direction = _copysign(1, y)
        eighths, sign = where(direction < 0, 4 - eighths, eighths), sign * direction
        first, second = self._parts(self._pi / 4, self._bits - 2)
        return _copysign(eighths * first + sign * t + (eighths * second + sign * tail), x)

    def _digits_of_two_over_pi(self, bits: int, count: int) -> Iterable[float]:
        return (float(math.floor(2 / self._pi * 2 ** (bits * (i + 1))) % 2**bits) for i in range(count))

    def _quarter_turns(self, size: Node) -> _Pair:
        """n and r, where size is n * pi / 2 + r but for whole turns, at any size: Payne and Hanek's way.

        The first digits of 2 / pi give a large number only whole turns, so they are passed over. The products
        with the next eight are exact, and whole quarters are taken out as they are added up.
        """
        bits, used = self._bits // 2, 8
        doublings = ((self._format.bias - self._bits) // bits).bit_length()
        digits: list[Any] = list(self._digits_of_two_over_pi(bits, used + 2**doublings - 1))
        for skip in (2**i for i in reversed(range(doublings))):
            large = size >= 2.0 ** (self._bits + 1 + bits * skip)
            size = where(large, size * 2.0 ** (-bits * skip), size)
            digits = [where(large, later, own) for own, later in zip(digits, digits[skip:], strict=False)]
        halves = self._halves(size)
        turns: Any = 0.0
        total: Any = 0.0
        tail: Any = 0.0
        for i, half in itertools.product(range(used), halves):
            term = half * (digits[i] * 2.0 ** (-bits * (i + 1)))
            if i < 4:  # The others are below 1.
                whole = self.round(term)
                term, turns = term - whole, turns + (whole - 4 * self.round(whole * 0.25))
            total, error = _exact_sum(total, term)
            whole = self._round_small(total)
            (total, tail), turns = _exact_sum(total - whole, tail + error), turns + whole
        first, second = self._parts(self._pi / 2, self._bits)
        product, error = self._exact_product(total, first)
        return turns, product + (error + total * second + tail * first)

    def _sine(self, size: Node, quarters_ahead: int) -> Any:
        turns, r = self._quarter_turns(size)
        turns, r = where(size < 0.78, 0, turns) + quarters_ahead, where(size < 0.78, size, r)
        turns = turns - 4 * self._round_small(turns * 0.25 - 0.375)  # From 0 to 3.
        z = r * r
        sine = r + r * z * self._series(z, 0.62, lambda i: (-1) ** (i + 1) / math.factorial(2 * i + 3), 0.7)
        cosine = 1 + z * self._series(z, 0.62, lambda i: (-1) ** (i + 1) / math.factorial(2 * i + 2), 0.9)
        return where(abs(turns - 2) == 1, cosine, sine) * where(turns > 1, -1, 1)

    def sin(self, x: Node) -> Any:
        return self._sine(abs(x), 0) * _copysign(1, x)

    def cos(self, x: Node) -> Any:
        return self._sine(abs(x), 1)


_functions = functools.cache(_Functions)

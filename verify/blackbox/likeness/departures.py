"""The common ways in which an optimizer departs from an oracle, and the steps that it then takes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from truestep.verify import oracle
from truestep.verify.bounds import Array, Precision

Options: TypeAlias = Mapping[str, Any]
State: TypeAlias = dict[str, Array]
T = TypeVar("T")


@dataclass(frozen=True)
class Departure:
    words: str
    """They follow "it steps as adam does, but"."""
    oracles: tuple[str, ...] = oracle.NAMES
    shows_with: str | None = None
    """The option that must be set for it to make a difference."""
    part: str | None = None
    """Two departures in one part of the rule exclude each other."""
    mistake: bool = False
    """Whether nobody would choose it."""
    ignored: str | None = None
    """An option that keeps its default, whatever is given."""
    scale: float = 1.0
    """A factor on every update."""


_ADAM = ("adam", "adamw")
_MOMENTS = (*_ADAM, "adamax", "nadam", "radam")
_COUNTING = (*_ADAM, "adamax", "nadam", "adagrad")
"""RAdam's first step is that of plain momentum, which needs no count."""
_ROOTS = (*_ADAM, "adagrad", "rmsprop")
_DECAYING = tuple(name for name in oracle.NAMES if name != "rprop")
_DECOUPLED = ("adamw", "lion")
_BUT_ADAM = tuple(name for name in _DECAYING if name != "adam")
"""Adam with any decoupled decay is nearer to adamw."""


def _decay(words: str, oracles: tuple[str, ...] = _DECAYING, *, mistake: bool = False) -> Departure:
    return Departure(words, oracles, "weight_decay", "decay", mistake)


def _miscorrected(words: str) -> Departure:
    return Departure(words, _ADAM, part="correction", mistake=True)


UPHILL = Departure("in the opposite direction", scale=-1.0)
UNCORRECTED = Departure("without bias correction", _ADAM, part="correction")
FIRST_UNCORRECTED = Departure("without bias correction of the first moment", _ADAM, part="correction")
SECOND_UNCORRECTED = Departure("without bias correction of the second moment", _ADAM, part="correction")
FIXED_CORRECTION = _miscorrected("with the default betas in the bias correction")
UNROOTED_CORRECTION = _miscorrected("with the second moment's bias correction outside the square root")
SWAPPED_CORRECTIONS = _miscorrected("with each moment corrected for the other's beta")
BETA1_CORRECTS_BOTH = _miscorrected("with both moments corrected for beta1")
BETA2_CORRECTS_BOTH = _miscorrected("with both moments corrected for beta2")
INVERTED_CORRECTION = _miscorrected("with the moments multiplied by their bias corrections")
STORED_CORRECTION = _miscorrected("with the corrected moments stored, so that they are corrected again")
COUNT_AHEAD = Departure("with its step count one too high", (*_MOMENTS, "adagrad"), part="count")
COUNT_BEHIND = Departure("with its step count one too low", (*_MOMENTS, "adagrad"), part="count")
COUNT_STUCK = Departure("with its step count stuck at 1", _COUNTING, part="count", mistake=True)
SWAPPED_BETAS = Departure("with the betas swapped", (*_MOMENTS, "lion"), part="betas", mistake=True)
FIXED_BETA1 = Departure("with beta1 fixed at its default", (*_MOMENTS, "lion"), part="betas", mistake=True)
FIXED_BETA2 = Departure("with beta2 fixed at its default", (*_MOMENTS, "lion"), part="betas", mistake=True)
ONLY_BETA1 = Departure("with beta1 for both moments", _MOMENTS, part="betas", mistake=True)
ONLY_BETA2 = Departure("with beta2 for both moments", _MOMENTS, part="betas", mistake=True)
FORGETS = Departure("with its moments lost after every step", _ADAM, part="betas", mistake=True)
RATE_TWICE = Departure("with lr applied twice", mistake=True)
EPS_IN_ROOT = Departure("with eps inside the square root", _ROOTS, part="eps")
EPS_AS_FLOOR = Departure("with eps as a floor of the square root", _ROOTS, part="eps")
EPS_EARLY = Departure("with eps added before the bias correction", _ADAM)
NESTEROV = Departure("with Nesterov momentum", (*_ADAM, "sgd"))
ALWAYS_PEAK = Departure("with AMSGrad's maximum", _ADAM)
CORRECTED_PEAK = Departure("with AMSGrad's maximum taken after the bias correction", _ADAM, "amsgrad", "peak")
PEAK_IN_AVERAGE = Departure("with AMSGrad's maximum kept in the second moment", _ADAM, "amsgrad", "peak")
PAPERS_PEAK = Departure("without bias correction under AMSGrad", _ADAM, "amsgrad", "peak")
UNCORRECTED_PEAK = Departure("without bias correction of AMSGrad's maximum", _ADAM, "amsgrad", "peak")
SHORT_PEAK = Departure("without storing AMSGrad's maximum", _ADAM, "amsgrad", "peak", mistake=True)
DAMPED_START = Departure("with the first gradient dampened too", ("sgd",), "momentum")
AVERAGED = Departure("with momentum as a moving average, dampened by 1 - momentum", ("sgd",), "momentum")
STARTS_AT_ONE = Departure("with an average of squares that starts at 1", ("rmsprop",), part="start")
CORRECTED = Departure("with bias correction", ("rmsprop",), part="start")
COUPLED = _decay("with weight decay added to the gradient", _DECOUPLED)
DECOUPLED = _decay("with decoupled weight decay")
UNSCALED_DECAY = _decay("with a weight decay that is not scaled by lr", _BUT_ADAM)
LATE_DECAY = _decay("with weight decay applied after the update", _BUT_ADAM)
GROWTH = _decay("with weight decay of the wrong sign")
DOUBLE_DECAY = _decay("with weight decay both decoupled and added to the gradient", _BUT_ADAM, mistake=True)
REPEATED_DECAY = _decay("with weight decay applied twice", _BUT_ADAM, mistake=True)
DECAY_AS_FACTOR = _decay("with the parameters multiplied by lr * weight_decay", _BUT_ADAM, mistake=True)
NEGATIVE_FACTOR = _decay("with the parameters multiplied by -lr * weight_decay", _BUT_ADAM, mistake=True)
CONSTANT_DECAY = _decay(
    "with a weight decay that is not multiplied by the parameters", _BUT_ADAM, mistake=True
)

KNOWN = (
    *(UPHILL, UNCORRECTED, FIRST_UNCORRECTED, SECOND_UNCORRECTED, FIXED_CORRECTION),
    *(UNROOTED_CORRECTION, SWAPPED_CORRECTIONS, BETA1_CORRECTS_BOTH, BETA2_CORRECTS_BOTH),
    *(INVERTED_CORRECTION, STORED_CORRECTION),
    *(COUNT_AHEAD, COUNT_BEHIND, COUNT_STUCK, SWAPPED_BETAS, FIXED_BETA1, FIXED_BETA2),
    *(EPS_IN_ROOT, EPS_EARLY, EPS_AS_FLOOR, NESTEROV, ALWAYS_PEAK, CORRECTED_PEAK, PEAK_IN_AVERAGE),
    *(PAPERS_PEAK, UNCORRECTED_PEAK, SHORT_PEAK, DAMPED_START, AVERAGED, STARTS_AT_ONE, CORRECTED),
    *(COUPLED, DECOUPLED, UNSCALED_DECAY, LATE_DECAY, GROWTH, DOUBLE_DECAY),
    *(REPEATED_DECAY, DECAY_AS_FACTOR, NEGATIVE_FACTOR, CONSTANT_DECAY, ONLY_BETA1, ONLY_BETA2, FORGETS),
)


@dataclass(frozen=True)
class Variant:
    """An oracle with departures."""

    name: str
    defaults: Options
    """The subject's values of the oracle's options, where a case does not set them."""
    departures: tuple[Departure, ...] = ()

    def __contains__(self, departure: Departure) -> bool:
        return any(x is departure for x in self.departures)

    def chosen(self, choices: Mapping[Departure, T], usual: T) -> T:
        """The choice for the departure that it has, if any."""
        return next((choices[x] for x in self.departures if x in choices), usual)

    def without(self, departure: Departure) -> "Variant":
        return replace(self, departures=tuple(x for x in self.departures if x is not departure))

    def steps(self, param: Array, gradients: Iterable[Array], given: Options) -> Iterator[Array]:
        """The parameter after each step."""
        options, state = self._options(given), State()
        for taken, grad in enumerate(gradients):
            with np.errstate(all="ignore"):
                if self.departures:
                    param = self._departing_step(param, grad, state, options, self._count(taken + 1))
                else:
                    param = self._oracle_step(param, grad, state, options, taken + 1)
            yield param

    def _options(self, given: Options) -> Options:
        options = {**given, **{x.ignored: self.defaults[x.ignored] for x in self.departures if x.ignored}}
        if "betas" in options:
            betas, usual = options["betas"], self.defaults["betas"]
            betas = (
                (usual if FIXED_BETA1 in self else betas)[0],
                (usual if FIXED_BETA2 in self else betas)[1],
            )
            mixed_up = {SWAPPED_BETAS: betas[::-1], ONLY_BETA1: betas[:1] * 2, ONLY_BETA2: betas[1:] * 2}
            options["betas"] = self.chosen(mixed_up, betas)
        return options

    def _count(self, count: int) -> int:
        return 1 if COUNT_STUCK in self else max(count + (COUNT_AHEAD in self) - (COUNT_BEHIND in self), 1)

    def _oracle_step(self, param: Array, grad: Array, state: State, options: Options, count: int) -> Array:
        new = oracle.step(self.name, param, grad, state, options, count, Precision("float64"))
        state.update({key: result.value for key, result in new.items()})
        return state.pop("param")

    def _departing_step(self, param: Array, grad: Array, state: State, options: Options, count: int) -> Array:
        lr: float = options["lr"]
        decay: float = -options["weight_decay"] if GROWTH in self else options["weight_decay"]
        factors = {
            DECOUPLED: 1 - lr * decay,
            LATE_DECAY: 1 - lr * decay,
            DOUBLE_DECAY: 1 - lr * decay,
            UNSCALED_DECAY: 1 - decay,
            REPEATED_DECAY: (1 - lr * decay) ** 2,
            DECAY_AS_FACTOR: lr * decay,
            NEGATIVE_FACTOR: -lr * decay,
            CONSTANT_DECAY: 1.0,
        }
        by_default = self.name in _DECOUPLED or options.get("decoupled_weight_decay")
        decoupled = any(x in factors for x in self.departures) or (by_default and COUPLED not in self)
        kept = self.chosen(factors, 1 - lr * decay) if decoupled and decay else 1.0
        grad = -grad if options.get("maximize") else grad
        if DOUBLE_DECAY in self or not decoupled:
            grad = grad + decay * param
        if FORGETS in self:
            state.clear()
        if rule := _DIRECTIONS.get(self.name):
            update = lr * rule(self, grad, state, options, count)
        else:
            plain = {**options, "weight_decay": 0.0, "maximize": False}
            update = param - self._oracle_step(param, grad, state, plain, count)
        update = update * math.prod(x.scale for x in self.departures)
        update = lr * update if RATE_TWICE in self else update
        update = update + lr * decay if CONSTANT_DECAY in self else update
        return (param - update) * kept if LATE_DECAY in self else param * kept - update


def _adam(variant: Variant, grad: Array, state: State, options: Options, count: int) -> Array:
    beta1, beta2 = options["betas"]
    bias1, bias2 = _corrections(variant, options, count)
    earlier = state.get("second", 0.0)
    first = state["first"] = beta1 * state.get("first", 0.0) + (1 - beta1) * grad
    second = state["second"] = beta2 * earlier + (1 - beta2) * grad**2
    if STORED_CORRECTION in variant:
        state["first"], state["second"] = first / bias1, second / bias2
    if NESTEROV in variant:
        first = beta1 * first + (1 - beta1) * grad
    if options.get("amsgrad") or ALWAYS_PEAK in variant:
        scale = bias2 if CORRECTED_PEAK in variant else 1
        state["peak"] = np.maximum(
            earlier if SHORT_PEAK in variant else state.get("peak", 0.0), second / scale
        )
        second = state["peak"] * scale
        if PEAK_IN_AVERAGE in variant:
            state["second"] = second
    if EPS_EARLY in variant:
        divisor = _root(variant, second, options) / bias2**0.5
    else:
        divisor = _root(variant, second / bias2, options)
    return np.asarray(first / bias1 / divisor)


def _corrections(variant: Variant, options: Options, count: int) -> tuple[float, float]:
    """What Adam's two moments are divided by."""
    betas = (variant.defaults if FIXED_CORRECTION in variant else options)["betas"]
    first, second = (1 - np.float64(beta) ** count for beta in betas)
    others: dict[Departure, tuple[Any, Any]] = {
        UNCORRECTED: (1, 1),
        FIRST_UNCORRECTED: (1, second),
        SECOND_UNCORRECTED: (first, 1),
        UNROOTED_CORRECTION: (first, second**2),
        SWAPPED_CORRECTIONS: (second, first),
        BETA1_CORRECTS_BOTH: (first, first),
        BETA2_CORRECTS_BOTH: (second, second),
        INVERTED_CORRECTION: (1 / first, 1 / second),
    }
    if options.get("amsgrad"):
        others |= {PAPERS_PEAK: (1, 1), UNCORRECTED_PEAK: (first, 1)}
    return variant.chosen(others, (first, second))


def _sgd(variant: Variant, grad: Array, state: State, options: Options, count: int) -> Array:
    if not (momentum := options["momentum"]):
        return grad
    damped = (1 - (momentum if AVERAGED in variant else options["dampening"])) * grad
    is_first = "buffer" not in state and DAMPED_START not in variant
    buffer = state["buffer"] = grad if is_first else momentum * state.get("buffer", 0.0) + damped
    looks_ahead = options.get("nesterov") or NESTEROV in variant
    return np.asarray(grad + momentum * buffer) if looks_ahead else buffer


def _rmsprop(variant: Variant, grad: Array, state: State, options: Options, count: int) -> Array:
    alpha, start = options["alpha"], float(STARTS_AT_ONE in variant)
    second = state["second"] = alpha * state.get("second", start) + (1 - alpha) * grad**2
    if options.get("centered"):
        state["mean"] = alpha * state.get("mean", 0.0) + (1 - alpha) * grad
        second = second - state["mean"] ** 2
    scaled = grad / _root(variant, second / (1 - alpha**count) if CORRECTED in variant else second, options)
    state["buffer"] = options["momentum"] * state.get("buffer", 0.0) + scaled
    return state["buffer"]


def _adagrad(variant: Variant, grad: Array, state: State, options: Options, count: int) -> Array:
    start: float = options["initial_accumulator_value"]
    state["sum"] = state.get("sum", start) + grad**2
    return np.asarray(grad / _root(variant, state["sum"], options) / (1 + (count - 1) * options["lr_decay"]))


def _root(variant: Variant, square: Array, options: Options) -> Array:
    eps: float = options["eps"]
    if EPS_IN_ROOT in variant:
        return np.sqrt(square + eps)
    return np.maximum(np.sqrt(square), eps) if EPS_AS_FLOOR in variant else np.sqrt(square) + eps


_DIRECTIONS: Mapping[str, Callable[[Variant, Array, State, Options, int], Array]] = {
    "adam": _adam,
    "adamw": _adam,
    "sgd": _sgd,
    "rmsprop": _rmsprop,
    "adagrad": _adagrad,
}
"""The rules that have departures inside them. Each gives the update at a learning rate of 1."""

"""Measures the history report's false alarms and what it finds, on simulated series.

Usage: python tests/helpers/simulated_histories.py [TRIALS]
"""

import sys

import numpy as np
from scipy.signal import lfilter

from truestep.reports.history import shifts


def autocorrelated(random, size, correlation):
    shocks = random.normal(0, (1 - correlation**2) ** 0.5, size + 50)
    return lfilter([1], [1, -correlation], shocks)[50:]


def sometimes(random, size, share, factor):
    return random.normal(1, 0.01, size) * np.where(random.random(size) < share, factor, 1)


# Each is large beside the least change of 5%, which would otherwise hide every alarm.
NOISES = {
    "normal, 10%": lambda r, n: r.normal(1, 0.1, n),
    "log-normal, 30%": lambda r, n: r.lognormal(0, 0.3, n),
    "heavy tails (t, 2 degrees), 5%": lambda r, n: np.exp(0.05 * r.standard_t(2, n)),
    "5% outliers, up to 3× either way": lambda r, n: sometimes(r, n, 0.05, 3 ** r.uniform(-1, 1, n)),
    "10% spikes of 1.2× to 2×": lambda r, n: sometimes(r, n, 0.1, r.uniform(1.2, 2, n)),
    "two modes 30% apart, 80:20": lambda r, n: sometimes(r, n, 0.2, 1.3),
    "two modes 30% apart, 50:50": lambda r, n: sometimes(r, n, 0.5, 1.3),
    "whole ticks, about 10": lambda r, n: r.normal(10.2, 0.5, n).round(),
    "counts with zeros": lambda r, n: r.poisson(2, n).astype(float),
    "autocorrelation 0.3, 5%": lambda r, n: np.exp(0.05 * autocorrelated(r, n, 0.3)),
    "autocorrelation 0.5, 5%": lambda r, n: np.exp(0.05 * autocorrelated(r, n, 0.5)),
    "autocorrelation 0.9, 5%": lambda r, n: np.exp(0.05 * autocorrelated(r, n, 0.9)),
}
COMMITS = np.arange(100)
# Each with whether it is gradual.
RISES = {
    "one step of 10%": (1.1 ** (COMMITS // 50), False),
    "ten levels, 10% apart": (1.1 ** (COMMITS // 10), False),
    "ten levels, 2% apart": (1.02 ** (COMMITS // 10), True),
    "a steady doubling": (1 + COMMITS / 100, True),
    "a steady 10%": (1 + COMMITS / 1000, True),
    "20% over commits 40 to 60": (np.interp(COMMITS, [40, 60], [1, 1.2]), True),
    "20% over the last 20": (np.interp(COMMITS, [79, 99], [1, 1.2]), True),
    "a halving, and then a steady 30%": (np.interp(COMMITS, [29, 30, 99], [2, 1, 1.3]), True),
}


def regressions(values):
    return [x for x in shifts.find(values, np.arange(len(values)))[1] if x.rises and x.holds]


def false_alarms(noise, size, trials):
    random = np.random.default_rng(size)
    return sum(bool(regressions(NOISES[noise](random, size))) for _ in range(trials)) / trials


def found(rise, noise, trials):
    """The share of series with a regression, and of those in which one is put down to a single commit."""
    random = np.random.default_rng(0)
    each = [regressions(RISES[rise][0] * random.lognormal(0, noise, len(COMMITS))) for _ in range(trials)]
    return sum(map(bool, each)) / trials, sum(any(x.results == 1 for x in own) for own in each) / trials


def main(trials):
    sizes = {8: trials, 12: trials, 20: trials, 50: trials, 200: trials // 2, 1000: trials // 5}
    print("| Noise |", " | ".join(map(str, sizes)), "|")
    for noise in NOISES:
        shares = (false_alarms(noise, size, count) for size, count in sizes.items())
        print(f"| {noise} |", " | ".join(f"{100 * x:.1f}" for x in shares), "|", flush=True)
    print("\n| Rise: found (put down to one commit) | 1% | 3% | 5% |")
    for rise in RISES:
        shares = (found(rise, noise, trials // 10) for noise in (0.01, 0.03, 0.05))
        print(f"| {rise} |", " | ".join(f"{100 * x:.0f} ({100 * y:.0f})" for x, y in shares), "|", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)

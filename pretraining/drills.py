"""Plain cases that are rare among the other families, and that a forecaster must never get wrong."""

import numpy as np

from pretraining.synthetic import between, bump, chance, profile, red_noise


def _whole(low: float, high: float) -> int:
    return int(between(low, high))


def _observed(signal: np.ndarray, period: int, seasonal: float) -> np.ndarray:
    """With a fixed season by the chance `seasonal`, and white noise that may or may not grow with the level."""
    if period > 1 and chance(seasonal):
        signal = signal * np.resize(np.exp(profile(period) * between(0.04, 0.4)), len(signal))
    return signal + (signal if chance(0.5) else signal[:period].mean()) * red_noise(len(signal), 0.01) * between(
        0.006, 0.1
    )


def steady(n: int, short: int, long: int, year: float) -> np.ndarray:
    return _observed(np.ones(n), short, 0.95)


def level_shift(n: int, short: int, long: int, year: float) -> np.ndarray:
    """One lasting step, late in a quiet history."""
    signal = np.ones(n)
    signal[-min(30 + _whole(8, 90), n - 10) :] = between(1.3, 5) ** (1 if chance(0.6) else -1)
    return _observed(signal, short, 0.5)


def anniversary(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Peaks and quiet spells that come every year."""
    period = round(year)
    shape = np.exp(profile(period) * between(0.005, 0.1 if period > 12 else 0.25))
    for _ in range(_whole(1, 4)):
        size = between(1.2, 3.5) if chance(0.6) else between(0.4, 0.85)
        if chance(0.5):
            shape[: 1 + int(period * between(0.02, 0.15))] *= size
        else:
            shape *= size ** bump(period, 0.0, period * between(0.015, 0.07))
        shape = np.roll(shape, _whole(period, 2 * period))
    return _observed(np.resize(shape, n), short, 0.8 * (short < long))

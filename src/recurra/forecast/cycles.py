"""The fixed shape of a season, shrunk by how much it varies between repeats, so a series without one gets none."""

import numpy as np
import pandas as pd

CYCLE_DOUBT = 2.0  # A harmonic survives if its squared t-statistic exceeds this.


def cycle(y: np.ndarray, period: int) -> np.ndarray:
    """The effect of each phase, from that of `y[0]`: the mean spectrum of the repeats, as far as they agree on it."""
    repeats = len(y) // period
    if period == 1 or repeats < 2:
        return np.zeros(period)
    rest = (y - _trend(y, period))[-repeats * period :].reshape(repeats, period)
    count = np.isfinite(rest).sum(1)
    whole = count > 0.6 * count.max()
    if whole.sum() < 2:
        return np.zeros(period)
    weights = 0.5 ** (
        np.arange(repeats)[::-1][whole] / max(4, repeats / 6)
    )  # Seasons drift, so recent ones count more.
    weights /= weights.sum()
    mean = np.zeros(period // 2 + 1, complex)
    for _ in range(2):  # The second pass measures departures from the first, so blanks count as none.
        spectra = np.fft.rfft(np.nan_to_num(rest[whole] - np.fft.irfft(mean, period)))
        spectra[:, 0] = 0
        mean += weights @ spectra
    share = weights @ weights
    noise = weights @ abs(spectra - weights @ spectra) ** 2 * share / (1 - share)
    if whole.sum() < 8:  # Few repeats give a rough variance; neighbouring harmonics steady it.
        noise[1:] = np.maximum(noise[1:], np.convolve(np.pad(noise[1:], 2, "edge"), np.ones(5) / 5, "valid"))
    return np.roll(np.fft.irfft(mean * credence(abs(mean) ** 2, noise, CYCLE_DOUBT), period), len(y))


def credence(power: np.ndarray, noise: np.ndarray, doubt: float) -> np.ndarray:
    """The share of an estimated effect to keep, given its square and the variance of the estimate."""
    return np.maximum(0, 1 - doubt * noise / np.maximum(power, 1e-300))


def _trend(y: np.ndarray, width: int) -> np.ndarray:
    """A centred moving average, continued in a straight line where it runs off either end."""
    average = pd.Series(y).rolling(width, center=True, min_periods=(width + 1) // 2).mean().to_numpy(copy=True)
    average[: width // 2] = average[len(y) - (width - 1) // 2 :] = np.nan
    known = np.flatnonzero(np.isfinite(average))
    if not len(known):
        return average
    reach = min(2 * width, len(known) - 1)
    rows = np.arange(len(y))
    trend = np.interp(rows, known, average[known])
    for edge, inner, outside in (
        (known[0], known[reach], rows < known[0]),
        (known[-1], known[-1 - reach], rows > known[-1]),
    ):
        trend[outside] += (rows[outside] - edge) * (average[edge] - average[inner]) / ((edge - inner) or 1)
    return trend

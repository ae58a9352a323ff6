"""Values so far beyond all others that they can only be slips, such as 99999 among sales of 100."""

import numpy as np

MIN_VALUES = 10
MAX_TYPOS = 3
FACTOR = 5  # A typo is this many times larger than every sound value, and as many ranges away from them.


def find_typos(y: np.ndarray, season: int) -> np.ndarray:
    """The indices of the typos in a series. Neighbours are a shift or an event, and those a season apart a peak."""
    seen = np.flatnonzero(abs(y) > 0)  # Among zeros any sale looks huge, so they do not count.
    if len(seen) < MIN_VALUES:
        return seen[:0]
    ranked = seen[np.argsort(-abs(y[seen]))]
    for count in range(1, min(MAX_TYPOS, 1 + len(seen) // 50) + 1):
        suspects, sound = np.sort(ranked[:count]), y[ranked[count:]]
        size, largest = abs(y[suspects]).min(), abs(sound[0])
        if size > FACTOR * largest and size - largest > FACTOR * np.ptp(sound):
            gaps = np.diff(suspects)
            slack = season // 100  # A year of 364 days misses a date by a day or two.
            recurring = (season > 1) & (gaps > slack) & ((gaps + slack) % season <= 2 * slack)
            return seen[:0] if (gaps == 1).any() or recurring.any() else suspects
    return seen[:0]

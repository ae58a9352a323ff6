"""Made-up series, in families that each imitate one way in which real ones arise.

Every family takes a length, the short and the long season, and the steps in a year. All draw from Numba's generator.
"""

import numpy as np
from numpy.random import randint, random, standard_normal

from recurra.forecast.compiling import compiled


@compiled
def seed(number: int) -> None:
    np.random.seed(number)


@compiled
def chance(probability: float) -> bool:
    return random() < probability


@compiled
def between(low: float, high: float) -> float:
    """Uniform in the logarithm."""
    return low * (high / low) ** random()


@compiled
def red_noise(n: int, memory: float) -> np.ndarray:
    """An autoregression of variance 1 that forgets over `memory` steps."""
    x, keep = standard_normal(n), np.exp(-1 / memory)
    fresh = np.sqrt(1 - keep * keep)
    for t in range(1, n):
        x[t] = keep * x[t - 1] + fresh * x[t]
    return x


@compiled
def smooth_noise(n: int, memory: float) -> np.ndarray:
    """Noise of variance about 1 that has a slope at every step."""
    stride = max(1, int(memory / 4))
    coarse = red_noise(n // stride + 14, memory / stride / 2)
    keep = np.exp(-2 * stride / memory)
    for t in range(1, len(coarse)):
        coarse[t] = keep * coarse[t - 1] + (1 - keep) * coarse[t]
    x, offset = np.empty(n), random()
    for t in range(n):
        position = t / stride + offset + 10
        knot, part = int(position), position % 1
        a, b, c = coarse[knot], coarse[knot + 1], coarse[knot + 2]
        x[t] = 0.7 * (a * (1 - part) ** 2 + b * (1 + 2 * part * (1 - part)) + c * part**2)  # A quadratic spline.
    return x


@compiled
def rough_noise(n: int) -> np.ndarray:
    """White noise, often with heavy tails or with calm and wild spells."""
    x = standard_normal(n)
    if chance(0.4):
        x *= np.exp(smooth_noise(n, between(4, 200)) * 0.6 * random())
    if chance(0.5):
        for _ in range(np.random.poisson(n * between(0.005, 0.08))):
            x[randint(n)] *= between(1.5, 5)
    return x


@compiled
def shocks(n: int, count: float, memory: float, bias: float) -> np.ndarray:
    """About `count` sudden moves, each fading over `memory` steps. `bias` tilts them up or down."""
    x, keep = np.zeros(n), np.exp(-1 / memory)
    for _ in range(np.random.poisson(count)):
        x[randint(n)] += (standard_normal() + bias) * between(0.5, 2) / (1 + abs(bias))
    for t in range(1, n):
        x[t] += keep * x[t - 1]
    return x


@compiled
def bump(period: int, centre: float, width: float) -> np.ndarray:
    distance = (np.arange(period) - centre + period / 2) % period - period / 2
    return np.exp(-0.5 * (distance / width) ** 2)


@compiled
def profile(period: int) -> np.ndarray:
    """The shape of one season, with mean 0 and variance 1."""
    x, kind = np.zeros(period), random()
    if period == 7 and kind < 0.55:
        x = standard_normal(7) * between(0.03, 0.5)
        start, sign = randint(7), -1 if chance(0.7) else 1
        x[start] += sign * (0.3 + 0.7 * random())
        x[(start + 1) % 7] += sign
    elif period <= 13 and kind < 0.7:
        x = red_noise(period, between(0.2, 3))
    elif kind < 0.8 and chance(0.6):
        decay, angles = 0.6 + 1.8 * random(), 2 * np.pi * np.arange(period) / period
        for harmonic in range(1, min(period // 2, 8) + 1):
            x += standard_normal() * harmonic**-decay * np.sin(harmonic * angles + 2 * np.pi * random())
    else:
        for _ in range(randint(1, 5)):
            height = between(0.3, 1) * (1 if chance(0.75) else -1)
            x += height * bump(period, period * random(), max(0.35, period * between(0.015, 0.16)))
        if chance(0.25):
            x = np.tanh((x - x.mean()) / (x.std() + 1e-9) * between(1, 6))
    if period > 13 and chance(0.4):
        x += standard_normal(period) * x.std() * between(0.02, 0.4)
    return (x - x.mean()) / (x.std() + 1e-9)


@compiled
def season(n: int, period: int, stretch: float) -> np.ndarray:
    """A season whose shape and size may drift. It truly lasts `stretch` times `period`, as years of 52 weeks do."""
    if period == 1:
        return np.zeros(n)
    shape, x, start = profile(period), np.empty(n), randint(period)
    cycles = int((n + start) / period) + 2
    drift = between(0.01, 0.35) if chance(0.7) else 0.0
    sizes, keep = np.exp(red_noise(cycles, between(1, 20)) * between(0.01, 0.3)), np.exp(-1 / between(3, 40))
    others, shares = (profile(period), profile(period)), (red_noise(cycles, 8.0), red_noise(cycles, 25.0))
    wobble, latest = standard_normal(period) * drift, 0
    for t in range(n):
        cycle, phase = divmod(int((t + start) / stretch), period)
        if cycle > latest and period <= 53:
            wobble, latest = keep * wobble + np.sqrt(1 - keep**2) * drift * standard_normal(period), cycle
        moved = shares[0][cycle] * others[0][phase] + shares[1][cycle] * others[1][phase]
        x[t] = sizes[cycle] * (shape[phase] + drift * moved + wobble[phase] * (period <= 53))
    return x


@compiled
def year_stretch(long: int, year: float) -> float:
    return max(1.0, year / long) if abs(year / long - 1) < 0.01 and chance(0.7) else 1.0


@compiled
def economy(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Output, prices, jobs, visitors: growth that wanders, with recessions, a season and errors of measurement."""
    pace = between(0.01, 0.12)
    growth = pace * (0.6 + 0.8 * standard_normal()) + red_noise(n, year * between(2, 30)) * pace * between(0.15, 1.2)
    if chance(0.7):
        growth += red_noise(n, year * between(0.2, 2)) * pace * between(0.1, 1.5)
    if chance(0.4):
        growth += shocks(n, n / year / 9, year * between(0.3, 1.5), -1.5) * pace * between(1, 4)
    if chance(0.4):  # Eras.
        growth += shocks(n, min(n / year / between(5, 25), 8), year * between(3, 30), 0.0) * pace * between(0.5, 2)
    walk = pace * between(0.05, 2.5) / np.sqrt(year)
    x = np.cumsum(growth / year + rough_noise(n) * walk)
    if chance(0.35):
        x += smooth_noise(n, year * between(0.7, 6)) * pace * between(0.3, 2)
    if chance(0.2):
        x += shocks(n, between(0.5, 3), 1e9, 0.0) * pace * between(0.5, 5)
    noise = pace * (between(0.01, 0.5) if year < 2 or chance(0.4) else between(0.2, 3))
    x += rough_noise(n) * noise
    if chance(0.3):
        x += red_noise(n, between(1, 6)) * noise
    if chance(0.75):
        size = min(0.5, (noise + walk) * between(0.6, 20))
        x += season(n, long, year_stretch(long, year)) * size
    x -= x.mean()
    power = 0.0 if chance(0.55) else random()  # From compound growth to a straight line.
    return np.exp(np.minimum(x, 30)) if power < 0.05 else (1 + power * (x - min(x.min() - 0.1, 0))) ** (1 / power)


@compiled
def life_cycle(n: int) -> np.ndarray:
    """A launch that rises to a plateau, and may fade from it."""
    time = np.arange(n) + 1.0
    rise = between(3, max(6.0, n / 2))
    if chance(0.6):
        x = 1 / (1 + np.exp(np.minimum((rise - time) / rise * between(2, 7), 30)))
    else:
        x = (1 - np.exp(-time / rise)) ** between(0.7, 3)
    return x * (1 + (np.exp(-np.maximum(time - rise, 0) / (rise * between(1, 10))) - 1) * random() * chance(0.35))


@compiled
def demand(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Sales, visits, patients: a rate made of factors, seen through noise or as counts."""
    noise = between(0.02, 0.45)
    x = red_noise(n, between(3, 300)) * noise * between(0.15, 2.5)
    if chance(0.5):
        x += np.cumsum(standard_normal(n)) * noise * between(0.02, 0.4)
    if chance(0.5):
        x += np.arange(n) / max(year, n / 8) * standard_normal() * between(0.03, 0.3)
    if chance(0.3):
        x += shocks(n, between(0.5, 3), 1e9, 0.0) * between(0.1, 1)
    if chance(0.85 if short == 7 else 0.65):
        x += season(n, short, year_stretch(short, year)) * min(0.7, noise * between(0.3, 6))
    if long > short and chance(0.65):
        x += season(n, long, year_stretch(long, year)) * min(0.6, noise * between(0.3, 5))
    if long > 50 and chance(0.4):  # Holidays.
        period = year if abs(year / long - 1) < 0.01 and chance(0.5) else long
        for _ in range(randint(1, 7)):
            day, effect, length = randint(long), standard_normal() * between(0.2, 1), int(between(1, 1 + long / 12))
            for repeat in range(n // long + 1):
                start = day + int(repeat * period)
                x[start : start + length] += effect
    if chance(0.35):  # Promotions and news.
        x += shocks(n, n * between(0.003, 0.06), between(0.2, 4), 2.0) * between(0.2, 1.3)
    rate = np.exp(np.minimum(x - x.mean(), 8))
    if chance(0.15):
        rate *= life_cycle(n)
    if short in (5, 6, 7, 12) and chance(0.14 if short == 7 else 0.03):  # Closed days.
        closed = randint(short)
        for day in range(randint(1, 3)):
            rate[(closed + day) % short :: short] = 0
    if chance(0.1):  # Out of stock.
        for _ in range(1 + np.random.poisson(n * between(0.002, 0.02))):
            start = randint(n)
            rate[start : start + int(between(1, 5))] = 0
    if chance(0.03):
        rate[randint(n) :] = 0
    if chance(0.04):
        rate[: randint(n)] = 0
    if chance(0.55):
        errors = rough_noise(n) * noise
        return rate * (np.exp(errors) if chance(0.6) else np.maximum(1 + errors, 0))
    mean, lumps = between(0.1, 3) if chance(0.5) else between(3, 300), between(0.3, 30)
    lumps = max(lumps, mean * between(0.3, 5)) if mean > 3 else lumps
    for t in range(n):
        rate[t] = np.random.poisson(mean * rate[t] * np.random.gamma(lumps, 1 / lumps))
    return rate


@compiled
def launch(n: int, short: int, long: int, year: float) -> np.ndarray:
    """A new product, from its first sales."""
    x = life_cycle(n) * np.exp(np.cumsum(standard_normal(n)) * between(0.005, 0.08))
    x *= np.exp(rough_noise(n) * between(0.02, 0.25) + season(n, short, 1.0) * between(0.01, 0.2))
    return np.floor(x * between(30, 10_000) + random(n)) if chance(0.6) else x


@compiled
def activity(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Load, traffic, calls, pollution: days of a few kinds, under weather that lasts from hours to weeks."""
    week, start = long // short, randint(long)
    days = (n + start) // short + 2
    shapes = np.empty((week, short))
    usual, strength = profile(short), between(0.08, 0.95) if chance(0.8) else 0.0
    rest = usual + profile(short) * strength
    floor, quiet = between(0.03, 6), 1 - strength * random() * (1 if chance(0.85) else -0.5)
    for day in range(week):
        resting = day >= 5 or (week < 7 and day == week - 1 and chance(0.3))
        shape = (rest if resting else usual) + profile(short) * strength * between(0.03, 0.4)
        shapes[day] = (shape - shape.min()) * (quiet if resting else 1) + floor * (quiet**0.3 if resting else 1)
        shapes[day] *= np.exp(standard_normal() * strength * 0.12)
    swing = shapes.std() / shapes.mean()
    holidays = random(days) < (0.04 * random() if chance(0.6) else 0)
    habit = 0.35 if chance(0.4) else 1.0  # People keep to their week far more strictly than the weather does.
    calm = between(0.05, 0.7) * min(swing, 0.7) * habit**0.5
    weather = smooth_noise(n, short * between(0.5, 12)) * calm * between(0.3, 2) * habit
    hours = short * between(0.08, 0.8)
    weather += (smooth_noise(n, hours) if chance(0.5) else red_noise(n, hours)) * calm * between(0.2, 1.2)
    if chance(0.5):
        weather += smooth_noise(n, short * between(15, 120)) * calm * between(0.5, 3) * habit
    if chance(0.3):  # Incidents.
        count, memory = n / short * between(0.02, 0.5), short * between(0.02, 0.4)
        weather += shocks(n, count, memory, 1.5 * standard_normal()) * swing * habit
    if chance(0.1):
        weather += shocks(n, between(0.5, 3), 1e9, 0.0) * swing
    size = np.exp(smooth_noise(n, short * between(1, 20)) * between(0.02, 0.3) * habit**2)
    other, drift = profile(short), smooth_noise(n, short * between(2, 60)) * between(0.02, 0.4) * shapes.std() * habit
    x, lowest = np.empty(n), shapes.min()
    for t in range(n):
        day, phase = divmod(t + start, short)
        shape = shapes[week - 1 if holidays[day] else day % week, phase]
        x[t] = max(lowest + (shape - lowest) * size[t] + drift[t] * other[phase] * shape / (lowest + 2), 0.2 * lowest)
    for t in range(1, n if short >= 24 and chance(0.5) else 0):  # Inertia, which also joins the days at midnight.
        x[t] = 0.4 * x[t - 1] + 0.6 * x[t]
    x *= np.exp(np.minimum(weather, 4))
    noise = rough_noise(n) * calm * between(0.05, 1.2)
    x = np.maximum(x + noise * (x if chance(0.5) else np.sqrt(x * x.mean())), 0)
    return np.floor(x / x.mean() * between(1, 60) + random(n)) if chance(0.12) else x


@compiled
def sunshine(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Nothing at night, and by day a ceiling that clouds take from."""
    time = np.arange(n) + randint(short)
    height = np.sin(2 * np.pi * time / short) + 0.3 * np.sin(2 * np.pi * (time / year + random())) * random()
    clouds = red_noise(n, short * between(0.2, 2)) + red_noise(n, short * between(0.01, 0.1)) * between(0.3, 1.2)
    clear = 1 / (1 + np.exp(-(clouds + 2 * random()) * between(1, 4)))
    x = np.maximum(height, 0) ** between(0.7, 1.6) * (0.08 + clear) * (1 + 0.01 * standard_normal(n))
    return x + chance(0.25) * 0.002 * (standard_normal() + 0.2 * standard_normal(n))


@compiled
def epidemic(n: int, short: int, long: int, year: float) -> np.ndarray:
    """One wave a season, never of quite the same size or at quite the same time."""
    time, x = np.arange(n) + randint(long), np.zeros(n)
    width, jitter, variety = long * between(0.04, 0.14), long * between(0.01, 0.09), between(0.1, 0.6)
    for cycle in range(-1, n // long + 2):
        centre, own = cycle * long + jitter * standard_normal(), width * between(0.7, 1.4)
        x += np.exp(variety * standard_normal()) / (1 + ((time - centre) / own) ** 2 / 3) ** 2
    x += between(0.03, 0.4) * (1.3 + np.cos(2 * np.pi * time / long))
    drift = np.cumsum(standard_normal(n) + 0.1 * standard_normal()) * between(0.03, 0.3) / np.sqrt(long)
    return x * np.exp(drift + red_noise(n, between(2, 15)) * between(0.03, 0.25) + rough_noise(n) * between(0.01, 0.1))


@compiled
def machine(n: int, short: int, long: int, year: float) -> np.ndarray:
    """Servers and sensors: regimes, bursts, scheduled jobs and coarse readings."""
    x, level, noise = rough_noise(n), 0.0, 1.0
    if chance(0.4):
        x = np.exp(np.minimum(x * between(0.3, 1.5), 6))
    levels, switching = standard_normal(randint(2, 6)) * between(1, 40), between(0.2, 30) / n
    for t in range(n):
        if chance(switching):
            level, noise = levels[randint(len(levels))] + standard_normal(), between(0.5, 2)
        x[t] = level + noise * x[t]
    if chance(0.5):
        x += red_noise(n, between(2, 300)) * between(0.2, 3)
    if chance(0.6):
        x += shocks(n, n * between(0.001, 0.05), between(0.2, 6), 3.0) * between(3, 60)
    if chance(0.4):
        period = (2, 3, 4, 6, 12, 12, 24, short)[randint(8)]
        x += season(n, period, 1.0) * between(0.5, 8)
    if chance(0.3):
        x += season(n, short, 1.0) * between(0.3, 5)
    x = x - x.min() + between(0.1, 100) if chance(0.8) else np.maximum(x - np.median(x) - between(0.1, 3), 0)
    return np.floor(x / between(0.5, 3)) if chance(0.25) else x


@compiled
def market(n: int, short: int, long: int, year: float) -> np.ndarray:
    """A price, of which the best forecast is about its last value."""
    moves = rough_noise(n) + standard_normal() * between(0.005, 0.1)
    if chance(0.3):
        moves += red_noise(n, between(1, 50)) * between(0.05, 0.6)
    x = np.cumsum(moves) + standard_normal(n) * between(0.05, 1) * chance(0.3)
    return np.exp(x * between(0.002, 0.04)) if chance(0.85) else x


@compiled
def autoregression(n: int, short: int, long: int, year: float) -> np.ndarray:
    """A stable seasonal ARIMA, often with a cycle that no calendar names."""
    warm = n + min(3 * short, 300) + 30
    x = rough_noise(warm)
    for lag in (1, short):
        if chance(0.5):
            x[lag:] = x[lag:] + (1.6 * random() - 0.9) * x[:-lag]
    if chance(0.5):
        radius, angle = 1 - between(0.01, 0.5), 2 * np.pi / between(3, 120)
        first, second = 2 * radius * np.cos(angle), -(radius**2)
        for t in range(2, warm):
            x[t] += first * x[t - 1] + second * x[t - 2]
    else:
        keep = 1 - between(0.003, 1.5)
        for t in range(1, warm):
            x[t] += keep * x[t - 1]
    size = x.std()
    if short > 1 and chance(0.6):
        keep = 1 - between(0.02, 0.7)
        for t in range(short, warm):
            x[t] += keep * x[t - short]
    x = x[-n:] / size + standard_normal(n) * between(0.02, 1) * chance(0.5)
    if chance(0.5):
        x += season(n, short, 1.0) * between(0.5, 10)
    if chance(0.3):
        x += np.cumsum(standard_normal(n) + standard_normal() * random()) * between(0.01, 0.5)
    x = (x - x.mean()) / (x.std() + 1e-9)
    return np.exp(np.minimum(x * between(0.05, 1), 8)) if chance(0.5) else x + standard_normal() * between(0.5, 20)


@compiled
def textbook(n: int, short: int, long: int, year: float) -> np.ndarray:
    """What anyone would continue by eye: a line or steady growth, a fixed season, a step, and little noise."""
    time, kind = np.arange(n), random()
    x = np.ones(n)
    if kind < 0.25:
        x += time * between(0.3, 20) / n * (1 if chance(0.75) else -0.1)
    elif kind < 0.45:
        x = np.exp(time * min(between(0.004, 0.1), 12 / n) * (1 if chance(0.85) else -0.3))
    elif kind < 0.55:
        x = life_cycle(n) + 0.002
    elif kind < 0.8:
        for _ in range(1 + np.random.poisson(min(n / 100, 8))):
            x[randint(n) :] *= between(1.2, 4) ** (1 if chance(0.6) else -1)
    level = x.copy() if chance(0.6) else np.full(n, np.abs(x[: 2 * long + 8]).mean())
    if short > 1 and chance(0.7 if kind > 0.55 else 0.4):
        shape = np.exp(profile(short) * between(0.05, 0.7))
        if chance(0.3):  # One peak, as in December.
            shape = shape**0.25 * (1 + bump(short, randint(short), short * between(0.02, 0.08)) * between(0.3, 3))
        x += level * (shape[time % short] - 1)
    if long > short and chance(0.35):
        shape = np.exp(profile(long) * between(0.03, 0.3))
        if chance(0.4):  # A spell, as of summer holidays.
            shape = shape**0.1
            shape[: 1 + int(long * between(0.02, 0.2))] *= between(0.4, 2)
        x *= shape[(time + randint(long)) % long]
    return x + level * standard_normal(n) * (between(0.01, 0.12) if chance(0.7) else between(0.0005, 0.01))


@compiled
def blemish(x: np.ndarray) -> np.ndarray:
    """Slips of the hand, blanks and outages, and now and then another sign or zero."""
    n = len(x)
    if chance(0.06):
        for _ in range(1 + np.random.poisson(n / 400)):
            x[randint(n)] *= between(2, 10) ** (1 if chance(0.6) else -2)
    if chance(0.06):
        x = (x - x.mean() * random() * 1.5) * (1 if chance(0.5) else -1)
    elif chance(0.02):
        x = x.max() * between(1, 2) - x
    first = x[0]
    if chance(0.12):
        for _ in range(randint(1, 6)):
            start = randint(n)
            x[start : start + int(between(1, max(2.0, n / 8)))] = np.nan
    if chance(0.05):
        x[random(n) < between(0.01, 0.5)] = np.nan
    x[0] = first
    return x

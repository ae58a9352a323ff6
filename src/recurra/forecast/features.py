"""What the network is shown of a series: a token for each patch, and hints for each step ahead.

A hint is a simple forecast, or one term of it: a seasonal profile, a trend, or an anchor that shifts the level. A small
recurrent state is bad at copying from a season ago and good at judging what to trust, so the network only weighs them.

Everything at an origin, the index of the first step to forecast, comes from the values before it. It is measured from
the origin's level in units of its scale. The pretrained weights depend on every number here.
"""

from typing import NamedTuple

import numpy as np

from recurra.forecast.compiling import compiled

PATCH = 16
MAX_HINT = 100.0

# A profile is a running average of each phase of a season. The first four follow the short season, the rest the long.
LAST, QUICK, SLOW, RATIO, LONG_LAST, LONG_MEAN, LONG_MEDIAN, LONG_RATIO = range(8)
RATES = (1.0, 0.3, 0.07, 0.2, 1.0, 0.25, 0.5, 0.12)
PROFILES = len(RATES)
# Further seasonal hints: profiles smoothed, the last days' departures from the long one, and the ratios rescaled.
SMOOTH, LONG_SMOOTH, LONG_BROAD, DEPARTED, RESCALED, LONG_RESCALED = range(PROFILES, PROFILES + 6)
SHAPES = PROFILES + 6
TRENDS = 7
ANCHORS = 21
HINTS = SHAPES + TRENDS + ANCHORS
TOKEN_SIZE = 6 * PATCH + TRENDS + ANCHORS + 2 * PROFILES + 15
STEP_SIZE = SHAPES + 8

# Rows of the running statistics.
FILLED, LEVEL, LONG_LEVEL, MEAN, MEDIAN, SPREAD, CHANGE, RECENT_CHANGE, SEASONAL_CHANGE = range(9)
COUNT, BLANKS, NEGATIVE, ZEROS, PHASE_ZEROS, PHASE_ERROR, LONG_PHASE_ERROR, DEPARTURE = range(9, 17)
STATISTICS = 17


class Seasons(NamedTuple):
    """In steps, such as 24 and 168 for hours, 12 and 12 for months, or 1 and 1 for none."""

    short: int
    long: int


class Features(NamedTuple):
    """A series at T origins, of which the last N look K leads ahead."""

    tokens: np.ndarray  # (T, TOKEN_SIZE)
    steps: np.ndarray  # (N, K, STEP_SIZE) what the weights of the hints may depend on
    hints: np.ndarray  # (N, K, HINTS)
    level: np.ndarray  # (N, 1) like the next two
    scale: np.ndarray
    signed: np.ndarray  # Whether a value has been negative.


def features_of(y: np.ndarray, seasons: Seasons, origins: np.ndarray, leads: np.ndarray, ahead: int) -> Features:
    """`y` starts with a value and has NaN in its blanks. Lead 1 is the origin. The last `ahead` origins get hints."""
    y = np.array(y[: origins[-1]], np.float64)
    running, profiles = np.zeros((STATISTICS, len(y))), np.zeros((PROFILES, len(y)))
    sums, skills = np.zeros((PROFILES + 1, len(y) + 1)), np.zeros((len(origins), 2 * PROFILES))
    _follow_level(y, *seasons, running, sums[PROFILES])
    _follow_profiles(y, *seasons, running, profiles, sums)
    _score_profiles(y, *seasons, running, profiles, sums, origins, skills)

    level, last = running[LEVEL, origins - 1], running[:, origins - 1]
    scale = 0.2 * (last[SPREAD] + last[CHANGE] + last[RECENT_CHANGE]) + 0.4 * last[SEASONAL_CHANGE]
    # A new series has only its size to go by.
    scale += abs(level) * (0.3 / np.maximum(last[COUNT], 1) ** 3 + 1e-6) + 1e-100
    tokens = np.zeros((len(origins), TOKEN_SIZE), np.float32)
    slopes, anchors = np.zeros((len(origins), TRENDS)), np.zeros((len(origins), ANCHORS))
    _measure(*seasons, running, profiles, sums, origins, slopes, anchors)
    _write_tokens(y, *seasons, running, profiles, origins, scale, slopes, anchors, skills, tokens)

    steps, hints = (np.zeros((ahead, len(leads), size), np.float32) for size in (STEP_SIZE, HINTS))
    origins, level, scale, slopes, anchors = (part[-ahead:] for part in (origins, level, scale, slopes, anchors))
    _write_hints(*seasons, running, profiles, sums, origins, leads, scale, slopes, anchors, steps, hints)
    return Features(tokens, steps, hints, level[:, None], scale[:, None], last[NEGATIVE, -ahead:, None] > 0)


def origins_up_to(end: int, count: int) -> np.ndarray:
    """At most `count` origins, a patch apart, of which the last is `end`."""
    return np.arange(end, 0, -PATCH)[:count][::-1].copy()


@compiled
def _squash(x: float) -> float:
    """Like asinh, and far cheaper."""
    x = min(max(x, -1e3), 1e3)
    root = np.sqrt(1 + abs(x))
    return 1.5 * x / (root * np.sqrt(root))


@compiled
def _mean(sums: np.ndarray, end: int, span: int) -> float:
    """The mean of the `span` values before `end`, or of as many as there are, from their cumulative sums."""
    start = max(end - span, 0)
    return (sums[end] - sums[start]) / (end - start)


@compiled
def _median(values: np.ndarray) -> float:
    """For a few values, counting is as quick as sorting, and compiles seconds sooner."""
    median = np.inf
    for value in values:
        not_above = 0
        for other in values:
            not_above += other <= value
        if 2 * not_above > len(values):
            median = min(median, value)
    return median


@compiled
def _follow_level(y: np.ndarray, short: int, long: int, running: np.ndarray, sums: np.ndarray) -> None:
    filled = running[FILLED]
    mean = median = y[0]
    spread = change = recent = seasonal = drift = zeros = negative = count = blanks = 0.0
    for t in range(len(y)):
        if np.isnan(y[t]):
            blanks += 1
            drift *= 0.9
            filled[t] = filled[t - short] + drift if 1 < short <= t else filled[t - 1]
        else:
            filled[t], blanks, count = y[t], 0.0, count + 1
            even, first = 1 / count, 1 / max(count - 1, 1.0)
            mean += max(even, 1 / max(200, 4 * short)) * (y[t] - mean)
            spread += max(even, 1 / max(100, 2 * short)) * (abs(y[t] - mean) - spread)
            reach = 2 * max(even, 0.02) * spread
            median += min(max(y[t] - median, -reach), reach)
            step = abs(y[t] - filled[max(t - 1, 0)])
            change += max(first, 1 / max(60, short)) * (step - change)
            recent += max(first, 1 / 8) * (step - recent)
            over_season = y[t] - filled[t - short] if t >= short else 0.0
            drift += 0.3 * (over_season - drift)
            rate = max(1 / max(count - short, 1.0), 1 / max(30, 2 * short))
            seasonal = seasonal + rate * (abs(over_season) - seasonal) if t >= short + 2 else change
            zeros += max(even, 1 / 40) * ((y[t] == 0) - zeros)
            negative = max(negative, 1.0 * (y[t] < 0))
        sums[t + 1] = sums[t] + filled[t]
        running[LEVEL, t], running[LONG_LEVEL, t] = _mean(sums, t + 1, short), _mean(sums, t + 1, long)
        running[MEAN, t], running[MEDIAN, t], running[SPREAD, t] = mean, median, spread
        running[CHANGE, t], running[RECENT_CHANGE, t], running[SEASONAL_CHANGE, t] = change, recent, seasonal
        running[COUNT, t], running[BLANKS, t], running[NEGATIVE, t], running[ZEROS, t] = count, blanks, negative, zeros


@compiled
def _follow_profiles(
    y: np.ndarray, short: int, long: int, running: np.ndarray, profiles: np.ndarray, sums: np.ndarray
) -> None:
    """A profile is read only after a whole season, so the first season may be measured from its own mean."""
    filled = running[FILLED]
    for kind in range(PROFILES):
        period, profile = (short if kind < LONG_LAST else long), profiles[kind]
        level = running[LEVEL if kind < LONG_LAST else LONG_LEVEL]
        if period == 1 or period > len(y):
            continue
        for start in range(0, len(y), period):
            rate = max(RATES[kind], 1 / (start // period + 1))
            for t in range(start, min(start + period, len(y))):
                value, usual = filled[t], level[max(t, period - 1)]
                if kind in (QUICK, SLOW, LONG_MEAN):
                    value -= usual
                elif kind in (RATIO, LONG_RATIO):
                    value = min(max(value / usual, 0.0), period) if usual > 0 else 1.0
                elif kind == LONG_MEDIAN and t >= 2 * period:
                    a, b = filled[t - period], filled[t - 2 * period]
                    value = max(min(a, b), min(max(a, b), value))
                before = profile[t - period] if start else value
                profile[t] = before if np.isnan(y[t]) and RATES[kind] < 1 else before + rate * (value - before)
                sums[kind, t + 1] = sums[kind, t] + profile[t]
    for t in range(len(y)):
        seen = not np.isnan(y[t])
        if t < short:
            running[PHASE_ZEROS, t] = y[t] == 0
            continue
        rate = max(0.2, 1 / (t // short)) * seen
        error = filled[t] - running[LEVEL, t] - profiles[QUICK, t - short] if short > 1 else filled[t] - filled[t - 1]
        zeros, usual_error = running[PHASE_ZEROS, t - short], running[PHASE_ERROR, t - short]
        running[PHASE_ZEROS, t] = zeros + min(rate, 0.5) * ((y[t] == 0) - zeros)
        running[PHASE_ERROR, t] = usual_error + rate * (abs(error) - usual_error)
        if 1 < long <= t:
            error = filled[t] - running[LONG_LEVEL, t] - profiles[LONG_MEAN, t - long]
            departure, usual_error = running[DEPARTURE, t - short], running[LONG_PHASE_ERROR, t - long]
            running[DEPARTURE, t] = departure + 0.35 * seen * (error - departure)
            running[LONG_PHASE_ERROR, t] = usual_error + max(0.25, 1 / (t // long)) * seen * (abs(error) - usual_error)


@compiled
def _base(sums: np.ndarray, kind: int, origin: int, short: int, long: int) -> float:
    """What a profile's sums hold for the steps that the level is the mean of; for a long one, a season earlier."""
    return _mean(sums, origin if kind < LONG_LAST else max(origin - long, short), short)


@compiled
def _shape(kind: int, value: float, base: float, level: float) -> float:
    """How far from the level a profile puts a step."""
    if kind in (RATIO, LONG_RATIO):
        return level * (min(value / base, 50.0) - 1) if base > 1e-3 and level > 0 else 0.0
    return value - base


@compiled
def _score_profiles(
    y: np.ndarray,
    short: int,
    long: int,
    running: np.ndarray,
    profiles: np.ndarray,
    sums: np.ndarray,
    origins: np.ndarray,
    skills: np.ndarray,
) -> None:
    """How each profile has done against none, a short season ahead and one step ahead: from -1 (perfect) to 1."""
    filled = running[FILLED]
    for kind in range(PROFILES):
        period, profile, own_sums = (short if kind < LONG_LAST else long), profiles[kind], sums[kind]
        if period == 1:
            continue
        memory = max(40, 4 * short, min(2 * period, 400))
        start, far, far_plain, near, near_plain = max(period + short - 1, origins[0] - 2 * memory), 0.0, 0.0, 0.0, 0.0
        start = period + 1 if start < 2 * period else start
        keep = 1 - 1 / memory
        for index in range(len(origins)):
            for t in range(start, origins[index]):
                if np.isnan(y[t]):
                    continue
                origin = max(t - short + 1, short)
                level, base = running[LEVEL, origin - 1], _base(own_sums, kind, origin, short, long)
                shape = _shape(kind, profile[t - period], base, level)
                step = shape - _shape(kind, profile[t - period - 1], base, level)
                far, far_plain = keep * far + abs(y[t] - level - shape), keep * far_plain + abs(y[t] - level)
                change = y[t] - filled[t - 1]
                near, near_plain = keep * near + abs(change - step), keep * near_plain + abs(change)
            start = max(start, origins[index])
            skills[index, 2 * kind] = (far - far_plain) / (far + far_plain + 1e-100)
            skills[index, 2 * kind + 1] = (near - near_plain) / (near + near_plain + 1e-100)


@compiled
def _trend_window(trend: int, short: int) -> int:
    return (1, 3, 10, 40)[trend] * max(1, short // 4)


@compiled
def _measure(
    short: int,
    long: int,
    running: np.ndarray,
    profiles: np.ndarray,
    sums: np.ndarray,
    origins: np.ndarray,
    slopes: np.ndarray,
    anchors: np.ndarray,
) -> None:
    """Slopes are changes a step, but for the last, a rate of growth. Anchors are other levels, less this one."""
    filled, totals = running[FILLED], sums[PROFILES]
    for index in range(len(origins)):
        origin, slope, anchor = origins[index], slopes[index], anchors[index]
        last = origin - 1
        level = running[LEVEL, last]
        # The level moves with the trend alone once it spans a whole season.
        path, first = (running[LEVEL], short - 1) if origin > short else (filled, 0)
        for trend in range(4):
            back = min(_trend_window(trend, short), last - first)
            slope[trend] = (path[last] - path[last - back]) / max(back, 1)
        back = min(4, last)
        slope[4] = (filled[last] - filled[last - back]) / max(back, 1)
        slope[5] = slope[4] - (profiles[QUICK, last] - profiles[QUICK, last - back]) / max(back, 1) * (origin >= short)
        back = min(_trend_window(2, short), last - first)
        if back and path[last] > 0 and path[last - back] > 0 and not running[NEGATIVE, last]:
            slope[6] = np.log(path[last] / path[last - back]) / back

        for place in range(3):
            span = max(4**place, short * place**2 // 16)
            anchor[place] = _mean(totals, origin, span) - level
            if 1 < short <= origin:
                usual = _mean(sums[QUICK], origin, span) - _base(sums[QUICK], QUICK, origin, short, long)
                anchor[3 + place] = anchor[place] - usual
            if 1 < long < origin:
                usual = _mean(sums[LONG_MEAN], origin - long, span)
                anchor[6 + place] = anchor[place] - usual + _base(sums[LONG_MEAN], LONG_MEAN, origin, short, long)
        if 1 < short < origin:
            anchor[9] = anchor[0] - filled[last - short] + level
        if 1 < long <= origin:
            anchor[10] = _base(sums[LONG_LAST], LONG_LAST, origin, short, long) - level
            anchor[11] = _base(sums[LONG_MEDIAN], LONG_MEDIAN, origin, short, long) - level
            anchor[12] = running[LONG_LEVEL, last] + _base(sums[LONG_MEAN], LONG_MEAN, origin, short, long) - level
        anchor[13] = _mean(totals, origin, max(8, 3 * short)) - level
        anchor[14], anchor[15] = running[MEAN, last] - level, running[MEDIAN, last] - level
        anchor[16] = slope[2] * (min(short, origin) - 1) / 2  # The level lags the trend by half a season.
        for place, span in enumerate((3, 9, 27)):
            anchor[17 + place] = _median(filled[max(origin - span, 0) : origin]) - level
        anchor[20] = 0.0 if running[NEGATIVE, last] else -min(level, 8 * running[SPREAD, last])  # Towards zero.


@compiled
def _write_tokens(
    y: np.ndarray,
    short: int,
    long: int,
    running: np.ndarray,
    profiles: np.ndarray,
    origins: np.ndarray,
    scales: np.ndarray,
    slopes: np.ndarray,
    anchors: np.ndarray,
    skills: np.ndarray,
    tokens: np.ndarray,
) -> None:
    filled = running[FILLED]
    for index in range(len(origins)):
        origin, scale, token = origins[index], scales[index], tokens[index]
        last = origin - 1
        level, change = running[LEVEL, last], running[CHANGE, last] + 0.02 * scale
        for t in range(max(origin - PATCH, 0), origin):
            if np.isnan(y[t]):
                continue
            place = 6 * (t - origin + PATCH)
            token[place] = -1 if y[t] == 0 else 1
            token[place + 1] = _squash((y[t] - level) / scale)
            token[place + 2] = _squash((y[t] - filled[max(t - 1, 0)]) / change)
            if 1 < short <= t:
                token[place + 3] = _squash((y[t] - filled[t - short]) / scale)
                token[place + 4] = _squash((y[t] - level - profiles[QUICK, t - short]) / scale)
            if 1 < long <= t:
                token[place + 5] = _squash((y[t] - running[LONG_LEVEL, last] - profiles[LONG_MEAN, t - long]) / scale)
        place = 6 * PATCH
        for trend in range(TRENDS):
            unit = 0.02 if trend == TRENDS - 1 else scale / 4
            token[place + trend] = _squash(slopes[index, trend] * (1 if trend in (4, 5) else short) / unit)
        place += TRENDS
        for anchor in range(ANCHORS):
            token[place + anchor] = _squash(anchors[index, anchor] / scale)
        place += ANCHORS
        for skill in range(2 * PROFILES):
            token[place + skill] = 4 * skills[index, skill]
        place += 2 * PROFILES
        before = max(index - 1, 0)
        summary = (
            _squash((level - running[LEVEL, origins[before] - 1]) / scale),
            _squash(3 * np.log(scale / scales[before])),
            np.log(change / scale),
            np.log(running[RECENT_CHANGE, last] / scale + 0.02),
            np.log(running[SEASONAL_CHANGE, last] / scale + 0.02),
            np.log(running[SPREAD, last] / scale + 0.02),
            np.log(abs(level) / scale + 0.1) / 2 * (1 - running[NEGATIVE, last]),
            running[NEGATIVE, last],
            3 * running[ZEROS, last],
            np.log(1 + running[BLANKS, last]) / 2,
            np.log(short) / 2 - 1,
            np.log(long / short) / 2,
            np.log(min(running[COUNT, last], 2000.0)) / 2 - 2,
            np.log(min(origin / short, 30.0)) if 1 < short <= origin else -1.0,
            np.log(min(origin / long, 10.0)) if 1 < long <= origin else -1.0,
        )
        for entry in range(len(summary)):
            token[place + entry] = summary[entry]


@compiled
def _write_hints(
    short: int,
    long: int,
    running: np.ndarray,
    profiles: np.ndarray,
    sums: np.ndarray,
    origins: np.ndarray,
    leads: np.ndarray,
    scales: np.ndarray,
    slopes: np.ndarray,
    anchors: np.ndarray,
    steps: np.ndarray,
    hints: np.ndarray,
) -> None:
    hint, bases = np.zeros(HINTS), np.zeros(PROFILES)
    narrow = max(1, short // 40)  # Half the width of a smoothing, like the next.
    broad = short // 2 if long > short else max(2, short // 12)
    for index in range(len(origins)):
        origin, scale, slope = origins[index], scales[index], slopes[index]
        level, blanks = running[LEVEL, origin - 1], running[BLANKS, origin - 1]
        hint[:] = 0
        for kind in range(PROFILES):
            bases[kind] = _base(sums[kind], kind, origin, short, long) if origin >= short else 0.0
        # How far the latest steps have been above what the ratios expected, as a share of that.
        excess = long_excess = 0.0
        span, size = max(3, short // 8), abs(level)
        latest = _mean(sums[PROFILES], origin, span)
        if 1 < short <= origin:
            expected = level + _shape(RATIO, _mean(sums[RATIO], origin, span), bases[RATIO], level)
            excess = min(max((latest - expected) / (abs(expected) + 0.1 * size + 1e-100), -1.0), 2.0)
        if 1 < long < origin:
            expected = level + _shape(
                LONG_RATIO, _mean(sums[LONG_RATIO], origin - long, span), bases[LONG_RATIO], level
            )
            long_excess = min(max((latest - expected) / (abs(expected) + 0.1 * size + 1e-100), -1.0), 2.0)
        for anchor in range(ANCHORS):
            hint[SHAPES + TRENDS + anchor] = anchors[index, anchor]
        for place in range(len(leads)):
            lead, step = leads[place], steps[index, place]
            near, far = origin - short + (lead - 1) % short, origin - long + (lead - 1) % long
            # No trend is carried much further than the span that it was measured over.
            for trend in range(TRENDS - 1):
                reach = 6 * min(_trend_window(trend, short) if trend < 4 else 4, origin)
                hint[SHAPES + trend] = slope[trend] * lead * reach / np.sqrt(lead * lead + reach * reach)
            growth = slope[-1] * lead
            growth = np.exp(growth / np.sqrt(1 + (growth / 2.5) ** 2))
            lag = np.exp(min(slope[-1] * (short - 1) / 2, 1.0)) if origin > short else 1.0
            hint[SHAPES + TRENDS - 1] = level * lag * (growth - 1)
            if near >= 0:
                step[SHAPES] = 3 * running[PHASE_ZEROS, near]
                step[SHAPES + 1] = _squash(2 * running[PHASE_ERROR, near] / scale)
            if 1 < short <= origin:
                for kind in range(LONG_LAST):
                    hint[kind] = _shape(kind, profiles[kind, near], bases[kind], level)
                hint[SMOOTH] = _mean(sums[SLOW], min(near + narrow + 1, origin), 2 * narrow + 1) - bases[SLOW]
                hint[RESCALED] = excess * (level + hint[RATIO])
                hint[RATIO] *= np.sqrt(lag * growth)
            if 1 < long <= origin:
                for kind in range(LONG_LAST, PROFILES):
                    hint[kind] = _shape(kind, profiles[kind, far], bases[kind], level)
                for kind, half in ((LONG_SMOOTH, narrow), (LONG_BROAD, broad)):
                    hint[kind] = _mean(sums[LONG_MEAN], min(far + half + 1, origin), 2 * half + 1) - bases[LONG_MEAN]
                hint[DEPARTED] = running[DEPARTURE, near]
                hint[LONG_RESCALED] = long_excess * (level + hint[LONG_RATIO])
                step[SHAPES + 2] = _squash(2 * running[LONG_PHASE_ERROR, far] / scale)
            for entry in range(HINTS):
                hints[index, place, entry] = min(max(hint[entry] / scale, -MAX_HINT), MAX_HINT)
            for entry in range(SHAPES):
                step[entry] = _squash(hint[entry] / scale)
            distance = lead + blanks
            step[SHAPES + 3] = np.log(min(distance, 1000.0)) / 1.5 - 1.5
            step[SHAPES + 4] = 2 / distance
            step[SHAPES + 5] = 2 / (1 + distance / 6)
            step[SHAPES + 6] = 2 / (1 + distance / short)
            step[SHAPES + 7] = lead > short

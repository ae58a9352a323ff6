"""Finding the timeline that a table's times keep to."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from recurra.errors import InputError
from recurra.tables.timeline import DAY, DAY_RULES, HOUR, MONDAY, UNITS, WEEK, WEEKDAYS, Timeline, day_of_month

MAX_STRAYS = 0.1  # The share of times that may lie outside the usual weekdays.


def infer(times: pd.Index, series: np.ndarray) -> Timeline:
    """Find the timeline of moments that are sorted within each series."""
    if not isinstance(times, pd.DatetimeIndex):
        gaps = np.round(_gaps(times.to_numpy(), series), 9)
        stride = _usual(gaps) if len(gaps) else 1
        return _fitted(Timeline("count", stride, anchor=times[-1:].item()), times, series)
    zone = _zone(times)
    wall = times.tz_localize(None)
    position = wall.as_unit("us").asi8
    gaps = _gaps(position, series)
    if len(gaps) and (months := (not _nth_weekday(wall) and _retail(position)) or _monthly(wall, series, gaps)):
        return replace(months, zone=zone)
    if not (gaps % WEEK).any() and (gaps == 5 * WEEK).sum() > 1 and np.isin(gaps, (4 * WEEK, 5 * WEEK)).mean() > 0.8:
        raise InputError(
            "the periods have 4 or 5 weeks, as in a 4-4-5 calendar, but in no order that can be continued; "
            "add any that are missing, or label them by year and period instead of by date"
        )
    stride = _usual(gaps)
    finest = int(np.gcd.reduce(gaps))
    if stride < WEEK and finest == DAY and _slots(position, DAY):
        stride = DAY
    elif finest in (HOUR, DAY, WEEK) and (stride == finest or _is_sparse(gaps, stride, finest)):
        stride = finest
    elif (gaps == stride).mean() < 0.5:  # A logger's clock jitters around a round interval.
        unit = next((span for span in UNITS.values() if span <= 1.05 * np.median(gaps)), 1)
        stride = round(np.median(gaps) / unit) * unit
    timeline = Timeline("clock", stride, _slots(position, stride), zone=zone)
    return _fitted(replace(timeline, anchor=int(timeline.position(times)[-1])), times, series)


def of_frequency(offset: offsets.BaseOffset, last: pd.Timestamp) -> Timeline:
    """The timeline of a pandas frequency, of which `last` is a step."""
    times = pd.date_range(end=last.tz_localize(None), periods=120, freq=offset, unit="us")
    timeline = replace(infer(times, np.zeros(len(times))), zone=_zone(pd.DatetimeIndex([last])))
    return replace(timeline, anchor=int(timeline.position(pd.DatetimeIndex([last]))[0]))


def _is_sparse(gaps: np.ndarray, usual: int, finest: int) -> bool:
    """Whether gaps are those of events that come at random, as against those of a longer step that jitters."""
    return gaps.min() <= 2 * finest and gaps.std() > 0.4 * gaps.mean() and (gaps == usual).mean() < 0.5


def _retail(position: np.ndarray) -> Timeline | None:
    """A 4-4-5 calendar, in any of its three orders. A year of 53 weeks lengthens one month."""
    moments = np.unique(position)
    weeks = np.diff(moments) / WEEK
    if len(weeks) < 6 or not np.isin(weeks, (4, 5, 6)).all():
        return None
    quarter = np.array([np.median(weeks[::-1][back::3]) for back in (2, 1, 0)])
    longer = weeks - np.resize(quarter[::-1], len(weeks))[::-1]
    if quarter.sum() != 13 or longer.min() < 0 or longer.sum() > 1 + len(weeks) // 60:
        return None
    slots = tuple(int(offset) * WEEK for offset in (0, quarter[0], quarter[0] + quarter[1]))
    return Timeline("retail", float(weeks.mean() * WEEK), slots, anchor=int(moments[-1]))


def _gaps(position: np.ndarray, series: np.ndarray) -> np.ndarray:
    gaps = np.diff(position)
    return gaps[(series[1:] == series[:-1]) & (gaps > 0)]


def _usual(values: np.ndarray) -> int:
    if not len(values):
        raise InputError("no series has two different times, so the frequency cannot be told; give it with freq=...")
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item()


def _fitted(timeline: Timeline, times: pd.Index, series: np.ndarray) -> Timeline:
    """Accept a timeline only if the moments keep to its steps."""
    strides = _gaps(timeline.position(times), series) / timeline.stride
    if (abs(strides - strides.round()) > 0.3).sum() > 0.02 * len(strides):
        raise InputError(
            f"the times are irregular: the usual step is {timeline}, but many fall in between; "
            "choose a step with freq=... (such as h, D or MS) and say how to combine rows with duplicates=..."
        )
    return timeline


def _monthly(wall: pd.DatetimeIndex, series: np.ndarray, gaps: np.ndarray) -> Timeline | None:
    month = wall.to_numpy().astype("datetime64[M]").astype(np.int64)
    if 13 * DAY <= gaps.min() < 20 * DAY and (gaps % WEEK).any():
        for days in ((1, 15), (1, 16), (15, "last day")):
            if np.any([wall.day == day_of_month(wall, rule) for rule in days], 0).all():
                return Timeline("month", 1, days=days)
    rules: list[int | str] = [_usual(wall.day.to_numpy()), *DAY_RULES, *_nth_weekday(wall)]
    shares = [(wall.day == day_of_month(wall, rule)).mean() for rule in rules]
    in_weeks = not (gaps % WEEK).any() and len(set(gaps)) == 1 and max(shares) < 1
    if np.median(gaps) < 28 * DAY or in_weeks or len(_gaps(month, series)) < len(gaps):
        return None
    stride = int(np.gcd.reduce(_gaps(month, series)))
    return Timeline("month", stride, days=(rules[int(np.argmax(shares))],), anchor=int(month[-1]))


def _nth_weekday(wall: pd.DatetimeIndex) -> list[str]:
    """The rule, if there is one, by which all these days are the first Friday of their month or the like."""
    if (wall.day_of_week != wall[0].day_of_week).any():
        return []
    counts = ((wall.day + 6) // 7, (wall.day - wall.days_in_month - 1) // 7)
    return [f"{nth[0]} {WEEKDAYS[wall[0].day_of_week]}" for nth in counts if (nth == nth[0]).all()][:1]


def _slots(position: np.ndarray, stride: int) -> tuple[int, ...]:
    """The steps of a week that exist, if some weekdays or hours are absent too steadily to be gaps."""
    if DAY % stride or (position % stride != position[0] % stride).any():
        return ()
    days, hours = np.divmod(position - MONDAY, DAY)
    dates, hours = np.unique(days), np.unique(hours)
    counts = np.bincount(dates % 7, minlength=7)
    usual = counts > counts.max() / 4 if counts.max() >= 6 else counts > 0  # One Saturday makes no six-day week.
    weekdays = np.flatnonzero(usual) if np.ptp(dates) >= 13 else np.arange(7)
    if len(dates) < 3 or (len(weekdays) == 7 and len(hours) == DAY // stride):
        return ()
    slots = (weekdays[:, None] * DAY + hours).ravel()
    on_slots = np.isin((np.unique(position) - MONDAY) % WEEK, slots)
    filled = on_slots.sum() / (len(slots) * (np.ptp(dates) + 1) / 7)
    return tuple(slots.tolist()) if filled > 0.6 and on_slots.mean() > 1 - MAX_STRAYS else ()


def _zone(times: pd.DatetimeIndex) -> str | None:
    if times.tz is None:
        return None
    name = str(times.tz)
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError):  # A zone without a name that pandas knows keeps its latest offset.
        return f"UTC{times.max().isoformat()[-6:]}"
    return name

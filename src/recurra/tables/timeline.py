"""The calendar of a table: which moments are its steps, what follows the last one, and which cycles they pass."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from recurra.errors import InputError

SECOND = 1_000_000  # Clock time is counted in microseconds.
MINUTE, HOUR, DAY, WEEK = 60 * SECOND, 3600 * SECOND, 86400 * SECOND, 7 * 86400 * SECOND
YEAR = int(365.25 * DAY)
MONDAY = 4 * DAY  # 1970 began on a Thursday.
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
MAX_STRAYS = 0.1  # The share of times that may lie outside the usual weekdays.
UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000}
DAY_RULES = {
    "last day": offsets.MonthEnd(0),
    "first business day": offsets.BusinessMonthBegin(0),
    "last business day": offsets.BusinessMonthEnd(0),
}


@dataclass(frozen=True)
class Timeline:
    """Numbers moments as consecutive steps.

    Attributes:
        unit: "count" for plain numbers, "clock" for a fixed duration, "month" for calendar months, "retail" for
            months of four or five whole weeks.
        stride: Numbers, microseconds or months from one step to the next.
        slots: Where only some steps of a week exist (business days, opening hours), their offsets from Monday.
            For "retail", the offsets from the anchor of the three months of a quarter.
        days: The days of the month on which "month" steps fall: numbers, names in DAY_RULES, or
            weekdays such as "1 Fri" and "-1 Sat".
        zone: The time zone. Steps shorter than a day run in real time, all others by the wall clock.
        anchor: The position of a step, which aligns the others.
    """

    unit: str
    stride: float
    slots: tuple[int, ...] = ()
    days: tuple[int | str, ...] = ()
    zone: str | None = None
    anchor: float = 0

    def steps(self, times: pd.Index) -> np.ndarray:
        """The step that each moment belongs to."""
        position = self._position(times)
        if self.unit == "month":
            late = self._wall(times).day >= 8 + 14 * (self.days[0] != 1) if len(self.days) == 2 else 0
            return (position - int(self.anchor)) // int(self.stride) * len(self.days) + np.asarray(late)
        if not self.slots or self.unit == "retail":
            return np.floor((position - self.anchor) / self.stride + 0.5).astype(np.int64)
        weeks, within = np.divmod(position - MONDAY, WEEK)
        if (strays := self.strays(times)).any():
            raise InputError(f"{times[strays][0]} is not among the steps of this timeline ({self})")
        return weeks * len(self.slots) + np.searchsorted(self.slots, within)

    def strays(self, times: pd.Index) -> np.ndarray:
        """Which moments fall on a weekday or an hour that has no step."""
        if self.unit != "clock" or not self.slots:
            return np.zeros(len(times), bool)
        return ~np.isin((self._position(times) - MONDAY) % WEEK, self.slots)

    def ends_early(self, times: pd.Index) -> bool:
        """Whether the months are dated by their ends, but the latest by a day well before: it is a month to date."""
        if self.days not in ((31,), ("last day",), ("last business day",)):
            return False
        distinct = times.unique().sort_values()
        early = distinct.days_in_month - distinct.day > 4
        return bool(early[-1] and not early[:-1].any())

    def check_type(self, times: pd.Index) -> None:
        dated, zoned = isinstance(times, pd.DatetimeIndex), getattr(times, "tz", None) is not None
        if dated == (self.unit == "count") or zoned != (self.zone is not None):
            raise InputError(f"ds is of type {times.dtype}, unlike the times that the forecaster was fitted on")

    def distinct_steps(self, times: pd.Index, series: np.ndarray, ids: pd.Index) -> np.ndarray:
        """The steps of moments that are sorted within each series, none of which may have two in one step."""
        self.check_type(times)
        steps = self.steps(times)
        if (twice := (np.diff(steps) == 0) & (np.diff(series) == 0)).any():
            row = int(twice.argmax()) + 1
            raise InputError(
                f"duplicate timestamps: series {ids[series[row]]!r} has two rows for {times[row]} ({self}); name the "
                'column that tells series apart (id=...), or combine the rows (duplicates="sum", "mean" or "last")'
            )
        return steps

    def wall_steps(self, times: pd.Index, steps: np.ndarray) -> np.ndarray:
        """`steps` as the wall clock counts them, so that 08:00 keeps its place in the day when the clocks change."""
        if self.zone is None or not self._real_time:
            return steps
        at_anchor = pd.Timestamp(int(self.anchor), unit="us", tz=self.zone).utcoffset().total_seconds() * SECOND
        moved = self._wall(times).as_unit("us").asi8 - self._position(times) - at_anchor
        return steps + np.round(moved / self.stride).astype(np.int64)

    def shift(self, times: pd.Index, count: np.ndarray) -> pd.Index:
        """The moments `count` steps after `times`."""
        if self.unit == "count":
            return pd.Index(np.round(times.to_numpy() + count * self.stride, 9))
        if self.unit == "month":
            shifted = self._shift_months(times, count)
        elif self.unit == "retail":
            steps = self.steps(times)
            offset = [step // 3 * 13 * WEEK + np.array(self.slots)[step % 3] for step in (steps, steps + count)]
            shifted = _dates(self._position(times) + offset[1] - offset[0])
        elif self.slots:
            weeks, slot = np.divmod(self.steps(times) + count, len(self.slots))
            shifted = _dates(MONDAY + weeks * WEEK + np.array(self.slots)[slot])
        else:
            shifted = _dates(self._position(times) + count * int(self.stride))
        if self.zone is None:
            return shifted
        if self._real_time:
            return shifted.tz_localize("UTC").tz_convert(self.zone)
        return shifted.tz_localize(self.zone, ambiguous=np.ones(len(shifted), bool), nonexistent="shift_forward")

    def cycles(self) -> list[int]:
        """The lengths in steps of the calendar's short cycles, the main season first."""
        if self.unit == "month":
            lengths = [12 * len(self.days) / self.stride]
        elif self.unit == "retail":
            lengths = [12]
        elif self.slots:
            lengths = [len({slot % DAY for slot in self.slots}), len(self.slots)]
        elif self.unit == "clock":
            spans = [MINUTE, HOUR] if self.stride < MINUTE else [DAY, WEEK]
            lengths = [span / self.stride for span in spans]
        else:
            lengths = []
        return list(dict.fromkeys(int(length) for length in lengths if length > 1 and length == int(length)))

    def steps_a_year(self) -> float:
        """How many steps make a year, where that is no cycle of whole steps; otherwise 0."""
        if self.unit != "clock" or self.stride > 4 * WEEK:
            return 0
        return YEAR / WEEK * len(self.slots) if self.slots else YEAR / self.stride

    def __str__(self) -> str:
        if self.unit == "count":
            return "numbered steps" if self.stride == 1 else f"steps of {self.stride:g}"
        if self.unit == "retail":
            return "months of 4, 4 and 5 weeks, continued with no 53rd week"
        if self.unit == "month":
            names: dict[float, str] = {1: "monthly", 3: "quarterly", 12: "yearly"}
            return "twice a month" if len(self.days) == 2 else names.get(self.stride, f"every {self.stride:g} months")
        unit, span = next(((name, span) for name, span in UNITS.items() if self.stride % span == 0), ("second", SECOND))
        text = f"every {unit}" if self.stride == span else f"every {self.stride / span:g} {unit}s"
        weekdays, hours = {slot // DAY for slot in self.slots}, sorted({slot % DAY for slot in self.slots})
        if self.slots and len(hours) * self.stride < DAY:
            text += " from {:%H:%M} to {:%H:%M}".format(*_dates(np.array([hours[0], hours[-1]])))
        if 0 < len(weekdays) < 7:
            text += " on " + ", ".join(_dates(MONDAY + DAY * np.array(sorted(weekdays))).day_name().str[:3])
        return "business days" if text == "every day on Mon, Tue, Wed, Thu, Fri" else text

    @property
    def _real_time(self) -> bool:
        return self.unit == "clock" and self.stride < DAY and not self.slots

    def _wall(self, times: pd.Index) -> pd.DatetimeIndex:
        return times.tz_convert(self.zone).tz_localize(None) if self.zone else times

    def _position(self, times: pd.Index) -> np.ndarray:
        if self.unit == "count":
            return times.to_numpy()
        if self.unit == "month":
            return self._wall(times).to_numpy().astype("datetime64[M]").astype(np.int64)
        return (times if self._real_time else self._wall(times)).as_unit("us").asi8

    def _shift_months(self, times: pd.Index, count: np.ndarray) -> pd.DatetimeIndex:
        strides, half = np.divmod(self.steps(times) % len(self.days) + count, len(self.days))
        firsts = _dates((self._position(times) + strides * int(self.stride)).astype("datetime64[M]"))
        days = np.choose(half, [_day_of_month(firsts, rule) for rule in self.days])
        wall = self._wall(times)
        return firsts + pd.to_timedelta(days - 1, "D") + (wall - wall.normalize())


def infer(times: pd.Index, series: np.ndarray) -> Timeline:
    """Find the timeline of moments that are sorted within each series."""
    if not isinstance(times, pd.DatetimeIndex):
        stride = _usual(np.round(_gaps(times.to_numpy(), series), 9))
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
    return _fitted(replace(timeline, anchor=int(timeline._position(times)[-1])), times, series)


def of_frequency(offset: offsets.BaseOffset, last: pd.Timestamp) -> Timeline:
    """The timeline of a pandas frequency, of which `last` is a step."""
    times = pd.date_range(end=last.tz_localize(None), periods=120, freq=offset, unit="us")
    timeline = replace(infer(times, np.zeros(len(times))), zone=_zone(pd.DatetimeIndex([last])))
    return replace(timeline, anchor=int(timeline._position(pd.DatetimeIndex([last]))[0]))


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
        raise InputError("no series has two different times, so the frequency cannot be told")
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()].item()


def _fitted(timeline: Timeline, times: pd.Index, series: np.ndarray) -> Timeline:
    """Accept a timeline only if the moments keep to its steps."""
    strides = _gaps(timeline._position(times), series) / timeline.stride
    if (abs(strides - strides.round()) > 0.3).mean() > 0.02:
        raise InputError(
            f"the times are irregular: the usual step is {timeline}, but many fall in between; "
            "choose a step with freq=... (such as h, D or MS) and say how to combine rows with duplicates=..."
        )
    return timeline


def _monthly(wall: pd.DatetimeIndex, series: np.ndarray, gaps: np.ndarray) -> Timeline | None:
    month = wall.to_numpy().astype("datetime64[M]").astype(np.int64)
    if 13 * DAY <= gaps.min() < 20 * DAY and (gaps % WEEK).any():
        for days in ((1, 15), (1, 16), (15, "last day")):
            if np.any([wall.day == _day_of_month(wall, rule) for rule in days], 0).all():
                return Timeline("month", 1, days=days)
    rules: list[int | str] = [_usual(wall.day.to_numpy()), *DAY_RULES, *_nth_weekday(wall)]
    shares = [(wall.day == _day_of_month(wall, rule)).mean() for rule in rules]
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


def _day_of_month(dates: pd.DatetimeIndex, rule: int | str) -> np.ndarray:
    if isinstance(rule, int):
        return np.minimum(rule, dates.days_in_month)
    if rule not in DAY_RULES:
        nth, weekday = int(rule.split()[0]), WEEKDAYS.index(rule.split()[1])
        earliest = 7 * nth - 6 if nth > 0 else dates.days_in_month + 7 * nth + 1
        return np.asarray(earliest + (weekday - dates.day_of_week + dates.day - earliest) % 7)
    return (_dates(dates.to_numpy().astype("datetime64[M]")) + DAY_RULES[rule]).day.to_numpy()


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


def _dates(values: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(values.astype("datetime64[us]"))

"""The calendar of a table: which moments are its steps, what follows the last one, and which cycles they pass."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from recurra.errors import InputError

SECOND = 1_000_000  # Clock time is counted in microseconds.
MINUTE, HOUR, DAY, WEEK = 60 * SECOND, 3600 * SECOND, 86400 * SECOND, 7 * 86400 * SECOND
YEAR = int(365.25 * DAY)
MONDAY = 4 * DAY  # 1970 began on a Thursday.
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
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
        position = self.position(times)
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
        return ~np.isin((self.position(times) - MONDAY) % WEEK, self.slots)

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
        moved = self._wall(times).as_unit("us").asi8 - self.position(times) - at_anchor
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
            shifted = _dates(self.position(times) + offset[1] - offset[0])
        elif self.slots:
            weeks, slot = np.divmod(self.steps(times) + count, len(self.slots))
            shifted = _dates(MONDAY + weeks * WEEK + np.array(self.slots)[slot])
        else:
            shifted = _dates(self.position(times) + count * int(self.stride))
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

    def position(self, times: pd.Index) -> np.ndarray:
        """Each moment in the unit of `stride`."""
        if self.unit == "count":
            return times.to_numpy()
        if self.unit == "month":
            return self._wall(times).to_numpy().astype("datetime64[M]").astype(np.int64)
        return (times if self._real_time else self._wall(times)).as_unit("us").asi8

    def _shift_months(self, times: pd.Index, count: np.ndarray) -> pd.DatetimeIndex:
        strides, half = np.divmod(self.steps(times) % len(self.days) + count, len(self.days))
        firsts = _dates((self.position(times) + strides * int(self.stride)).astype("datetime64[M]"))
        days = np.choose(half, [day_of_month(firsts, rule) for rule in self.days])
        wall = self._wall(times)
        return firsts + pd.to_timedelta(days - 1, "D") + (wall - wall.normalize())


def day_of_month(dates: pd.DatetimeIndex, rule: int | str) -> np.ndarray:
    if isinstance(rule, int):
        return np.minimum(rule, dates.days_in_month)
    if rule not in DAY_RULES:
        nth, weekday = int(rule.split()[0]), WEEKDAYS.index(rule.split()[1])
        earliest = 7 * nth - 6 if nth > 0 else dates.days_in_month + 7 * nth + 1
        return np.asarray(earliest + (weekday - dates.day_of_week + dates.day - earliest) % 7)
    return (_dates(dates.to_numpy().astype("datetime64[M]")) + DAY_RULES[rule]).day.to_numpy()


def _dates(values: np.ndarray) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(values.astype("datetime64[us]"))

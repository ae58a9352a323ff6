"""Local time: zones, and the hours that a change of clocks doubles or skips."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from recurra.errors import InputError

# One zone for each of the widespread rules of summer time.
COMMON_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Athens", "America/New_York", "America/Chicago", "America/Denver"),
    *("America/Los_Angeles", "America/Halifax", "Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)


def check_zone(zone: str) -> None:
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, TypeError, OSError) as error:
        raise InputError(f"tz=... takes the name of a time zone, such as Europe/Berlin, got {zone!r}") from error


def zone_with_offsets(instants: pd.Series, minutes: pd.Series) -> str | None:
    """A zone whose clocks change just as a table's offsets from UTC do."""
    if minutes.nunique() == 1:
        return None
    wall = instants.dt.tz_localize(None) + pd.to_timedelta(minutes, unit="min")
    return next(
        (zone for zone in COMMON_ZONES if (instants.dt.tz_convert(zone).dt.tz_localize(None) == wall).all()), None
    )


def are_doubled(times: pd.DatetimeIndex) -> bool:
    """Whether all these local times lie in the hour that some zone has twice."""
    return any(
        times.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna().all() for zone in COMMON_ZONES
    )


def are_skipped(times: pd.Index) -> bool:
    """Whether all these are local times in the hour that some zone skips."""
    if not isinstance(times, pd.DatetimeIndex) or times.tz is not None:
        return False
    summer = np.ones(len(times), bool)
    return any(times.tz_localize(zone, ambiguous=summer, nonexistent="NaT").isna().all() for zone in COMMON_ZONES)


def localise(frame: pd.DataFrame, zone: str, notes: list[str]) -> pd.DataFrame:
    """Put `ds` into `zone`. Of two rows for one local time, the order of the rows tells which came first."""
    times = frame["ds"]
    if not pd.api.types.is_datetime64_any_dtype(times):
        raise InputError("tz=... needs a column of dates")
    if times.dt.tz is not None:
        return frame.assign(ds=times.dt.tz_convert(zone))
    if (times == times.dt.normalize()).all():  # Whole days have no clock to change.
        return frame
    series = pd.factorize(frame["unique_id"])[0] if "unique_id" in frame else np.zeros(len(frame), int)
    changes = times.groupby(series).diff().dropna()
    newest_first = (changes < pd.Timedelta(0)).mean() > 0.5
    first = ~pd.DataFrame({"series": series, "ds": times.array}).duplicated(keep="last" if newest_first else "first")
    local = times.dt.tz_localize(zone, ambiguous=first.to_numpy(), nonexistent="NaT")
    if (skipped := local.isna().to_numpy()).any():
        notes.append(f"left out {skipped.sum():,} rows at times that {zone} skips, such as {times[skipped].iloc[0]}")
    return frame.assign(ds=local.array)[~skipped]

"""Forecasts as CSV."""

import pandas as pd


def to_csv(forecast: pd.DataFrame) -> str:
    """The text of a CSV file. A name that a spreadsheet would run as a formula gets an apostrophe before it."""
    names = forecast["unique_id"].astype(str)
    names = names.mask(names.str.match(r"\s*[=+\-@]|[\t\r]"), "'" + names)
    return forecast.assign(unique_id=names).to_csv(index=False, float_format="%.10g", lineterminator="\n")

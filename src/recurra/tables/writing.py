"""Forecasts as CSV."""

import pandas as pd

from recurra.tables import periods


def to_csv(forecast: pd.DataFrame, fiscal_labels: str | None = None) -> str:
    """The text of a CSV file. A name that a spreadsheet would run as a formula gets an apostrophe before it.

    Args:
        fiscal_labels: The pattern that `read_table` found, by which `ds` is written as the table's own labels.
    """
    if fiscal_labels is not None:
        forecast = forecast.assign(ds=periods.spell(forecast["ds"], fiscal_labels))
    names = forecast["unique_id"].astype(str)
    names = names.mask(names.str.match(r"\s*[=+\-@]|[\t\r]"), "'" + names)
    return forecast.assign(unique_id=names).to_csv(index=False, float_format="%.10g", lineterminator="\n")

"""Forecasting: tables in, forecasts with calibrated bands out."""

from recurra.errors import require

require("pandas", "forecast")

from recurra.forecast.forecaster import Forecaster  # noqa: E402
from recurra.forecast.panel import SeriesWarning  # noqa: E402
from recurra.tables import read_table  # noqa: E402

__all__ = ["Forecaster", "SeriesWarning", "read_table"]

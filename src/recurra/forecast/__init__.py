"""Forecasting: tables in, forecasts with calibrated bands out."""

from recurra.errors import require

require("pandas", "forecast")

from recurra.forecast.forecaster import Forecaster  # noqa: E402
from recurra.forecast.tables import read_table  # noqa: E402

__all__ = ["Forecaster", "read_table"]

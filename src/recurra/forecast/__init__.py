"""Forecasting: tables in, forecasts with calibrated bands out.

`forecaster` lays a frame out as a `panel`, and `tracks` takes its `typos` and `effects` out. `model` forecasts the rest
with the pretrained `network`, which `neural` feeds with `features` and fine-tunes. A fit adds the `linear` map and the
`blend`.
"""

from recurra.errors import require

require("pandas", "forecast")

from recurra.forecast.forecaster import Forecaster  # noqa: E402
from recurra.forecast.panel import SeriesWarning  # noqa: E402
from recurra.tables import read_table  # noqa: E402

__all__ = ["Forecaster", "SeriesWarning", "read_table"]

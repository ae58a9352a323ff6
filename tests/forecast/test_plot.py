import numpy as np
import pandas as pd

from recurra.forecast.plot import plot


def test_a_typo_does_not_flatten_the_panel():
    history = pd.DataFrame({"unique_id": "shop", "ds": range(40), "y": 100.0 + np.arange(40) % 7})
    history.loc[[20, 30], "y"] = 90_000, np.nan
    forecast = pd.DataFrame({"unique_id": "shop", "ds": [40, 41], "forecast": 104.0, "q0.1": 95.0, "q0.9": 120.0})
    low, high = plot(history, forecast).axes[0].get_ylim()
    assert 90 < low < 95 and 120 < high < 125

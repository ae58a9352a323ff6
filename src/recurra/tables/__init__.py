"""Tables as people save them, made into series that are ready to forecast.

`reading` takes a file through `cells`, `layouts` or `header`, and `table` to a frame. `preparing` puts any frame on
its `timeline`, through `zones`, `combining` and `absent`.

Messages name options as keyword arguments, such as freq="D" or id=...; the command rewrites them as its flags.
"""

from recurra.errors import require

require("pandas", "forecast")

from recurra.tables.frames import Roles  # noqa: E402
from recurra.tables.reading import read_table  # noqa: E402
from recurra.tables.writing import to_csv  # noqa: E402

__all__ = ["Roles", "read_table", "to_csv"]

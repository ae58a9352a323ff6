"""Tables as people save them: `cells` opens the file, `header` finds the table in it, `reading` gives it meaning."""

from recurra.forecast.tables.reading import read_table
from recurra.forecast.tables.writing import to_csv

__all__ = ["read_table", "to_csv"]

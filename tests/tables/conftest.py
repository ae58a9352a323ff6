import pandas as pd
import pytest

from recurra.tables import read_table


@pytest.fixture
def read(tmp_path):
    """Reads bytes, text or a frame as a file, and likewise what is given as `future`."""

    def save(name, content):
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    def read(content, future=None, **options):
        return read_table(save("t.csv", content), future=None if future is None else save("f.csv", future), **options)

    return read

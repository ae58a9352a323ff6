import os

import pytest

from tests.gpu.check import Stage, write_report

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the check runs from make")


def test_the_report_has_every_stage_although_one_fails_and_one_hangs(tmp_path):
    def stage(title, code, seconds=60):
        return Stage(title, ["timeit", "-n1", "-r1", code], seconds)

    stages = [
        stage("Fails", "1 / 0"),
        stage("Hangs", "import time; time.sleep(60)", 0.2),
        stage("Works", "print(6 * 7)"),
    ]
    assert not write_report(tmp_path / "report.md", "A card", stages)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    for expected in ("Fails: failed", "ZeroDivisionError", "Hangs: ran out of time", "Works: passed", "42"):
        assert expected in report
    assert write_report(tmp_path / "report.md", "A card", stages[2:])

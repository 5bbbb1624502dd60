import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Public problem sets that are kept outside the repository."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI must really run Megatron and SGLang, so there a skip of such a test is a failure."""
    report = yield
    required = any(item.get_closest_marker(name) for name in ("megatron", "sglang"))
    if os.environ.get("CI") and report.skipped and required:
        report.outcome, report.longrepr = "failed", f"skipped, but required in CI: {report.longrepr}"
    return report

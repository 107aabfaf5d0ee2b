"""Under `./dev test`, which installs all that the tests need, a skip is a failure."""

import os

import pytest

# But for these reasons, which no installation removes.
EXCUSES = [
    "builds detfuse a second time",
    "gives files to another user",
    "root may not become another user here",
    "this user's group may be shared",
    "this file system has no access lists",
    "sets bits of MXCSR",
    "it takes Mask R-CNN",
]
ON_SIMULATOR = os.environ.get("DETFUSE_TEST_DEVICE", "sim") == "sim"  # A GPU skips more.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("DETFUSE_TEST_COMPLETE") and ON_SIMULATOR:
        reason = str(report.longrepr)
        if not any(excuse in reason for excuse in EXCUSES):
            report.outcome, report.longrepr = "failed", f"DETFUSE_TEST_COMPLETE forbids {reason}"
    return report

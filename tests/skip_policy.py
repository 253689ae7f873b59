"""pytest hooks: where `CI` is set, a skip is a failure unless the test has the `gpu` marker."""

import os

import pytest


def reject_skip(report):
    if os.environ.get("CI") and report.skipped:
        report.outcome, report.longrepr = "failed", f"CI allows skips only for GPU tests: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else reject_skip(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return reject_skip((yield))

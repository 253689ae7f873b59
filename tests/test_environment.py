import os
import selectors

import pytest

from fishray.environment import disable_telemetry


@pytest.mark.parametrize(("timeout_s", "expected"), [("30", 30), ("1500000000", 2_000_000)])
def test_the_hubs_timeout_is_limited_to_what_a_selector_accepts(monkeypatch, timeout_s, expected):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", timeout_s)
    disable_telemetry()
    assert int(os.environ["HF_HUB_ETAG_TIMEOUT"]) == expected

    with selectors.DefaultSelector() as selector, os.fdopen(os.pipe()[1], "wb") as writable:
        selector.register(writable, selectors.EVENT_WRITE)
        assert selector.select(expected)

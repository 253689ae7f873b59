import socket

import pytest
from huggingface_hub import constants

from fishray.detector.loading import fetch_model
from fishray.errors import FishrayError


@pytest.mark.parametrize(("timeout_s", "cause"), [(10, "refused"), (10**9, "refused|too large")])
def test_an_unreachable_hub_is_a_one_line_error(monkeypatch, timeout_s, cause):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout_s)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # bound but not listening, so a connection is refused
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed_socket.getsockname()[1]}")
        with pytest.raises(FishrayError, match=rf"\Ahf://owner/repo/model\.pt: .*cannot be read: .*({cause}).*\Z"):
            fetch_model("hf://owner/repo/model.pt")

import logging

from amdinfer_server import progress
from tests.support.triton import wait_until


def test_a_long_step_keeps_writing_to_a_log(caplog, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0.01)
    with caplog.at_level(logging.INFO), progress.step("digging"):
        wait_until(lambda: len(caplog.messages) > 2)
    assert caplog.messages[0] == "digging"
    assert all(line.startswith("still digging (") for line in caplog.messages[1:])

"""What the caller and the log are told when a worker is at fault."""

import re
import secrets

import numpy as np
import pytest

import amdinfer_client as amd
from amdinfer_server.repository.entries import ORIGIN
from amdinfer_worker.running.faults import Faults
from amdinfer_worker.running.pulse import DIRECTORY_VARIABLE
from tests.support.exactness import TRANSPORTS
from tests.support.observe import metric
from tests.support.triton import wait_until


def records(server, text):
    """The log's records, with their indented lines, that hold `text`."""
    return [
        record for record in re.findall(r"^\S.*(?:\n    .*)*", server.log(), re.MULTILINE) if text in record
    ]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("fault", "cause", "source"),
    [
        ("raise", "the worker raised KeyError: 'a bug'", 'raise KeyError("a bug")'),
        ("dtype", "the worker's output 'y' is int64", "def run(self, inputs, out):"),
        ("missing", "the worker did not return 'y'", "def run(self, inputs, out):"),
    ],
)
def test_a_fault_is_logged_once_with_the_request_and_the_users_line(probes, transport, fault, cause, source):
    name, inputs = secrets.token_hex(8), {"x": np.ones(1, np.float32)}
    with amd.HttpClient(probes.http) as client, pytest.raises(amd.BadStatus, match=cause) as raised:
        client.infer("probe", inputs, transport, parameters={"fault": fault}, request_id=name)
    (record,) = wait_until(lambda: records(probes, name))
    assert f"model 'probe' version 1: request '{name}' failed: {cause}" in record
    assert "\n    Traceback (most recent call last):\n" in record
    assert "amdinfer-server-" not in record and "amdinfer_worker/" not in record
    file, line = re.search(r"\((\S+/probe/1/model.py), line (\d+)\)", str(raised.value)).groups()
    assert f'File "{file}", line {line}' in record and "amdinfer-server-" not in file
    with open(file) as lines:
        assert lines.readlines()[int(line) - 1].strip() == source


def test_a_refusal_is_not_logged_and_is_not_the_workers_fault(probes):
    name = secrets.token_hex(8)
    with amd.HttpClient(probes.http) as client:
        for asked, request_id in (
            ({"refuse": "no"}, name),
            ({"fault": "raise"}, f"{name}\nSignal (11) received."),
        ):
            with pytest.raises(amd.BadStatus):
                client.infer("probe", {"x": [1]}, "wire", parameters=asked, request_id=request_id)
    (record,) = wait_until(lambda: records(probes, name))
    assert f"'{name}\\nSignal (11) received.' failed: the worker raised KeyError" in record

    def counts():
        names = "amdinfer_request_failures_total", "amdinfer_worker_faults_total"
        return [metric(probes, name, model="probe", transport="wire") for name in names]

    wait_until(lambda: (found := counts())[0] > found[1] > 0)


def test_a_model_that_runs_from_the_servers_copy_is_still_named_by_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "pulses"))
    copy, shown, own = tmp_path / "copies/0/scale", tmp_path / "endpoints/scale-0", r"/srv/my \1 models/scale"
    copy.mkdir(parents=True)
    shown.parent.mkdir()
    shown.symlink_to(copy)
    (copy / ORIGIN).write_text(own)
    logged, files = [], f"{copy}/1/vocab.txt {tmp_path}/opt/backends/amdinfer_echo/model.py"
    with pytest.raises(OSError) as raised:
        exec(compile(f"\nraise OSError({files!r})", f"{shown}/1/words.py", "exec"))
    _, message = Faults(shown / "1", logged.append).explain(raised.value)
    assert f"OSError: {own}/1/vocab.txt amdinfer_echo/model.py ({own}/1/words.py, line 2)" in message
    assert f'File "{own}/1/words.py", line 2' in logged[0] and str(tmp_path) not in logged[0]

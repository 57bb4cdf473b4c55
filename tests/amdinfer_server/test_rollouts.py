"""Shipping, rolling back and restarting, on a real server."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import threading
import time

import pytest

from amdinfer_client import BadStatus, GrpcClient, HttpClient, InferenceStage, ModelNotFoundError
from amdinfer_client.admin import Admin
from amdinfer_server.cli import main
from tests.support.callers import outcome_of
from tests.support.exactness import TRANSPORTS
from tests.support.faulty import QUICK, is_gone, kill, workspace_of
from tests.support.triton import RunningServer, wait_until
from tests.support.versioned import BROKEN, ZERO, amount_of, write_adder, write_ensemble

CACHE = "response_cache { enable: true }"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("rollouts")


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    flags = (f"--state-dir={tmp_path_factory.mktemp('state')}", "--cache-config=local,size=1048576")
    with RunningServer(repository, QUICK, "--copy-limit-mb=1", *flags) as running:
        yield running


@pytest.fixture
def client(server):
    with HttpClient(server.http, timeout=60) as client:
        yield client
        while loaded := client.modelList():
            client.modelUnload(loaded[0])


@pytest.fixture
def amdinfer(capsys, server):
    def run(*words, address=server.http):
        status = main([*map(str, words), "-s", address])
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in words else out

    return run


@contextlib.contextmanager
def traffic(server, model, load_count):
    """Callers on each transport and a stage. Yields their (loads before, answer, loads after) by name."""
    seen, is_over = {name: [] for name in (*TRANSPORTS, "stage")}, threading.Event()

    def call(transport):
        with GrpcClient(server.grpc, transport=transport, timeout=60) as client:
            while not is_over.wait(0.002):
                seen[transport].append((load_count(), outcome_of(amount_of, client, model), load_count()))

    def stream():
        sent = []

        def items():
            while not is_over.wait(0.002):
                sent.append(load_count())
                yield ZERO

        for index, result in enumerate(InferenceStage(server.http, model, errors="yield").map(items())):
            answer = result if isinstance(result, Exception) else result["y"].item()
            seen["stage"].append((sent[index], answer, load_count()))

    threads = [*(threading.Thread(target=call, args=(name,)) for name in TRANSPORTS)]
    threads.append(threading.Thread(target=stream))
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def answer_after(fault, server, client, model):
    workers = server.worker_pids(model)
    kill(workers[0] if fault == "worker" else server.triton_pid)
    wait_until(lambda: is_gone(workers[0]) and set(server.worker_pids(model)) - set(workers), 60)
    return wait_until(lambda: type(answer := outcome_of(amount_of, client, model)) is int and answer, 60)


def test_a_rollout_fails_no_request_and_none_after_it_gets_the_old_model(server, client, repository):
    def refused():
        write_adder(repository, "busy", 3, setup=BROKEN)
        with pytest.raises(BadStatus, match="KeyError"):
            client.modelLoad("busy")

    def reload(version, amount):
        source = write_adder(repository, "busy", version, amount) / "model.py"
        if amount == 2:  # As from a zip file made further east. Triton reloads only for a newer file.
            os.utime(source, (time.time() + 3600,) * 2)
        client.modelLoad("busy")

    steps = [
        (2, lambda: reload(2, 2)),
        (20, lambda: reload(2, 20)),
        (1, lambda: client.modelLoad("busy", version="1", switch=True)),
        (1, refused),
        (20, lambda: client.modelLoad("busy", version="2", switch=True)),
    ]
    reload(1, 1)
    amounts, done = [1, *(amount for amount, _ in steps)], 0
    with traffic(server, "busy", lambda: done) as seen:
        for _, step in [*steps, (None, None)]:
            wait_until(lambda now=done: all(calls and calls[-1][0] == now for calls in seen.values()))
            if step:
                step()
                done += 1
    for name, calls in seen.items():
        wrong = [call for call in calls if call[1] not in amounts[call[0] : call[2] + 2]]
        assert not wrong, f"{name}: {len(wrong)} of {len(calls)}"


def test_a_restart_brings_back_what_was_loaded_whatever_became_of_the_files(server, client, repository):
    (repository / "common").mkdir()
    (repository / "common/ten").write_text("10")
    reads = """here = Path(__file__).resolve()
self.amount += int((here.parents[2] / "common/ten").read_text())
self.amount += int((here.parents[1] / "more").read_text())"""
    version = write_adder(repository, "kept", 1, setup=reads)
    (version.parent / "more").write_text("100")
    write_ensemble(repository, "whole", "kept")
    client.modelLoad("whole")
    assert amount_of(client, "whole") == 111

    write_adder(repository, "kept", 2, setup=BROKEN)
    with pytest.raises(BadStatus, match="KeyError") as failure:
        client.modelLoad("kept")
    assert str(repository / "kept/2/model.py") in str(failure.value)
    assert "amdinfer-server-" not in str(failure.value)
    assert amount_of(client, "whole") == 111, "a refused load of its step leaves an ensemble serving"

    write_adder(repository, "kept", 1, amount=5, config='parameters {key: "extra" value {string_value: "7"}}')
    write_adder(repository, "kept", 2)
    (version.parent / "more").write_text("200")
    assert answer_after("worker", server, client, "kept") == 111
    assert amount_of(client, "whole") == 111
    shutil.rmtree(version.parent)
    assert answer_after("triton", server, client, "kept") == 111
    assert amount_of(client, "whole") == 111

    client.modelUnload("kept")
    assert len(list((workspace_of(server.triton_pid) / "copies").iterdir())) == 1, "the control model's"


def test_versions_follow_the_policy_and_come_and_go_one_at_a_time(client, repository, amdinfer):
    def served():
        return amdinfer("models", "many", "--json")["models"][0]["versions"]

    for version in (1, 2, 10):
        write_adder(repository, "many", version, config="version_policy { latest { num_versions: 2 } }")
    client.modelLoad("many")
    assert (served(), amount_of(client, "many", "lane")) == (["2", "10"], 10)
    client.modelLoad("many", version="1")
    assert [amount_of(client, "many", "lane", version) for version in ("1", "2", "")] == [1, 2, 10]

    write_adder(repository, "many", 11, setup=BROKEN)
    with pytest.raises(BadStatus, match="KeyError"):
        client.modelLoad("many")
    assert served() == ["1", "2", "10"], "Triton would drop the versions that a failed load keeps"
    shutil.rmtree(repository / "many/11")

    with HttpClient(client._protocol.address, transport="lane") as other:
        assert [amount_of(other, "many", version=version) for version in ("1", "10", "")] == [1, 10, 10]
        client.modelUnload("many", "10")
        client.modelUnload("many", "7")
        assert [amount_of(other, "many", version=version) for version in ("1", "")] == [1, 2]
        with pytest.raises(ModelNotFoundError):
            amount_of(other, "many", version="10")
    with pytest.raises(ModelNotFoundError, match=r"no version 7; .* has 1, 2, 10"):
        client.modelLoad("many", version="7")


def test_trying_a_later_version_does_not_undo_a_rollback(client, repository, amdinfer):
    for version in (1, 2):
        write_adder(repository, "tried", version)
    assert "version 1 (chosen with --version)" in amdinfer("load", "tried", "--version", 1)
    client.modelLoad("tried")
    client.modelLoad("tried", version="2")
    assert client.modelReady("tried", "2")
    assert [amount_of(client, "tried", version=version) for version in ("", "2", "2")] == [1, 2, 2]
    assert amdinfer("load", "tried", "--version", "default", "--json")["versions"] == ["2"]
    client.modelUnload("tried", "2")
    assert (client.modelList(), amount_of(client, "tried", version="2")) == (["tried"], 2)


def test_an_ensemble_keeps_the_version_that_it_names(client, repository):
    write_adder(repository, "part", 1)
    write_ensemble(repository, "fixed", "part", version=1)
    client.modelLoad("fixed")
    write_adder(repository, "part", 2)
    client.modelLoad("part")
    assert (amount_of(client, "part"), amount_of(client, "fixed")) == (2, 1)
    with pytest.raises(BadStatus, match="the ensemble 'fixed' runs version 1"):
        client.modelUnload("part", "1")


def test_an_ensemble_that_a_changed_step_stops_says_so(client, repository, amdinfer):
    source = write_adder(repository, "shifty", 1) / "model.py"
    write_ensemble(repository, "broken_by", "shifty")
    client.modelLoad("broken_by")
    for file in (source, repository / "shifty/config.pbtxt"):
        file.write_text(file.read_text().replace('"y"', '"z"'))
    client.modelLoad("shifty")
    assert "broken_by: NOT LOADED\n  error: Triton stopped it when 'shifty' changed" in amdinfer("models")
    assert not Admin(client).control.absence("broken_by").coming


def test_the_response_cache_never_answers_for_a_replaced_model(client, repository, amdinfer):
    write_adder(repository, "cached", 1, config=CACHE)
    write_ensemble(repository, "around", "cached", config=CACHE)
    client.modelLoad("around")
    assert [amount_of(client, name) for name in ("cached", "around")] == [1, 1]
    write_adder(repository, "cached", 1, amount=5)
    assert "warning: its response cache is off" in amdinfer("load", "cached")
    assert [amount_of(client, name) for name in ("cached", "around")] == [5, 5]
    write_adder(repository, "cached", 2)
    assert "warning" not in amdinfer("load", "cached")
    assert Admin(client).signature("cached").is_cached


def test_failures_and_warnings_are_listed(client, repository, amdinfer):
    write_adder(repository, "bad", 1, setup=BROKEN)
    (write_adder(repository, "large", 1) / "weights").write_bytes(bytes(2 << 20))
    assert "failed to load" in amdinfer("load", "bad")
    assert "no model 'typo'" in amdinfer("load", "typo")
    assert "large/1 is too large to keep a copy of" in amdinfer("load", "large", "-p", "exrta=1")
    assert "warning: nothing reads the parameter 'exrta'; did you mean 'extra'?" in amdinfer("models")
    (failure,) = amdinfer("models", "--json")["failed"]
    assert failure["name"] == "bad"
    assert f"bad: NOT LOADED\n  error: {failure['error'].splitlines()[0]}" in amdinfer("models")
    control = Admin(client).control
    assert [control.absence(name) for name in ("bad", "large")] == [(False, failure["error"]), (True, None)]
    assert control.absence("large", version="2") == (False, None)
    assert amdinfer("unload", "bad") == "unloaded bad\n"
    assert amdinfer("models", "--json")["failed"] == []


def test_a_choice_outlives_the_server_and_a_watch_follows_later_versions(tmp_path, amdinfer):
    repository, state = tmp_path / "repository", f"--state-dir={tmp_path / 'state'}"
    for version in (1, 2):
        write_adder(repository, "model", version)
    before = {path: path.read_bytes() for path in repository.rglob("*") if path.is_file()}
    with RunningServer(repository, QUICK, state) as first:
        amdinfer("load", "model", "--version", 1, address=first.http)
        first.process.send_signal(signal.SIGKILL)
    files = (path for path in repository.rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {path: path.read_bytes() for path in files} == before

    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.05")
    with RunningServer(repository, QUICK, state, *flags) as second, HttpClient(second.http) as client:
        answers = (amount_of(client, "model", "lane") for _ in itertools.count())
        assert next(answers) == 1
        write_adder(repository, "model", 3)
        assert wait_until(lambda: (answer := next(answers)) != 1 and answer) == 3
        wait_until(lambda: not any((tmp_path / "state/versions").iterdir()))

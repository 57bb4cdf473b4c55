import subprocess
import sys
import time
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

import model_runtime as mr

pytestmark = pytest.mark.skipif("cuda" in mr.available_providers(), reason="counts on having no GPU devices")
SOON = timedelta(milliseconds=5)
X = {"x": np.float32([[1, 2]])}
manager = mr.DeviceManager()


@pytest.fixture
def on_first_pause(monkeypatch):
    """Acts when a wait for a device pauses, which shows that it did wait."""
    return lambda action: monkeypatch.setattr(
        "model_runtime._devices.device.time",
        SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: action()),
    )


def test_leases_are_exclusive_until_detached_or_dropped(negate):
    first, second = manager.getDevice(mr.popef.Model(negate)), manager.getDevice(num_ipus=1)
    assert (first.getId(), second.getId(), first.getNumIPUs(), first.kind) == (0, 1, 1, "cpu")
    assert manager.tryGetDevice(1) is None and manager.tryGetSpecificDevice(1) is None
    with pytest.raises(mr.DeviceUnavailableError, match="every cpu device is in use"):
        manager.getDevice(1)

    second.detach()
    second.detach()
    taken = manager.getSpecificDevice(1, mr.popef.Model(negate))
    with pytest.raises(mr.DeviceUnavailableError, match="device 1 is in use"):
        second.attach()
    del taken
    second.attach()
    assert manager.tryGetSpecificDevice(dev_id=1) is None


def test_several_devices_are_taken_together_or_not_at_all():
    with manager.getSpecificDevice(1):
        assert manager.tryGetDevice(2) is None
        assert manager.getDevice(1).getId() == 0
    both = manager.getDevice(2)
    assert both.getNumIPUs() == 2 and manager.tryGetDevice(1) is None


def test_wait_with_timeout_gives_up_on_time_whatever_the_pause():
    wait = mr.DeviceWaitConfig(
        mr.DeviceWaitStrategy.WAIT_WITH_TIMEOUT, timedelta(seconds=0.1), timedelta(hours=1)
    )
    with manager.getDevice(2):
        start = time.monotonic()
        with pytest.raises(mr.DeviceUnavailableError, match=r"waited 0\.1 s"):
            manager.getDevice(1, wait_config=wait)
    assert time.monotonic() - start >= 0.1


@pytest.mark.parametrize("strategy, seconds", [("WAIT_WITH_TIMEOUT", 600), ("WAIT_FOREVER", 0)])
def test_waiting_gets_a_device_once_it_is_free(negate, strategy, seconds, on_first_pause):
    wait = mr.DeviceWaitConfig(mr.DeviceWaitStrategy[strategy], timedelta(seconds=seconds), SOON)
    on_first_pause(manager.getDevice(2).detach)
    assert manager.getDevice(mr.popef.Model(negate), wait).attached


def test_what_can_never_be_had_is_not_waited_for():
    forever = mr.DeviceWaitConfig(mr.DeviceWaitStrategy.WAIT_FOREVER)
    with pytest.raises(mr.DeviceUnavailableError, match="there are 2; set MODEL_RUNTIME_CPU_DEVICES"):
        manager.getDevice(3, wait_config=forever)
    with pytest.raises(mr.DeviceUnavailableError, match="ids are 0 to 1"):
        manager.getSpecificDevice(2, wait_config=forever)
    with pytest.raises(mr.DeviceUnavailableError, match="onnxruntime-gpu"):
        manager.getDevice(1, mr.OptionFlags(), forever, mr.DeviceConstraints(kind="cuda"))
    with pytest.raises(mr.DeviceUnavailableError, match="only CPU devices have remote buffers"):
        manager.getDevice(1, constrains=mr.DeviceConstraints(True, kind="cuda"))
    assert manager.getDevice(1, constrains=mr.DeviceConstraints(True)).kind == "cpu"


HOLDER = """
import os, sys, model_runtime
device = model_runtime.DeviceManager().getSpecificDevice(0)
if os.fork() == 0:
    print("held", flush=True)
    print("child lived to read", sys.stdin.readline(), end="")
else:
    os.wait()
"""


def test_a_lease_holds_across_processes_and_dies_with_its_holder_not_its_child():
    command = [sys.executable, "-W", "ignore", "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "held\n"
        assert manager.tryGetSpecificDevice(0) is None
        holder.kill()
        holder.wait()
        assert manager.getSpecificDevice(0).attached
        assert holder.communicate("this\n")[0] == "child lived to read this\n"


FORKER = """
import os, sys, numpy, model_runtime as mr
mine = mr.DeviceManager().getSpecificDevice(0)
runner = mr.ModelRunner(bytes.fromhex(sys.argv[1]), mr.ModelRunnerConfig(onnx=mr.OnnxOptions(threads=1)))
if os.fork() == 0:
    print(mine.attached, runner.execute({"x": numpy.float32([[1, 2]])})["y"].tolist())
    try:
        mine.attach()
    except mr.DeviceUnavailableError:
        print("in use", flush=True)
    os._exit(0)
os.wait()
print(mine.attached)
"""


def test_a_forked_child_knows_that_it_holds_no_lease(negate):
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", FORKER, negate.hex()], text=True)
    assert printed == "False [[-1.0, -2.0]]\nin use\nTrue\n"


def test_runners_share_a_device_but_respect_leases(negate, on_first_pause):
    runners = [mr.ModelRunner(negate) for _ in range(3)]
    assert manager.tryGetDevice(2) is None
    for runner in runners:
        runner.close()

    held = manager.getDevice(2)
    with pytest.raises(mr.DeviceUnavailableError, match="in use"):
        mr.ModelRunner(negate)
    for options in ({"replica_to_device": {0: held}}, {"onnx": mr.OnnxOptions(device_id=0)}):
        with mr.ModelRunner(negate, mr.ModelRunnerConfig(**options)) as runner:
            assert runner.execute(X)["y"].tolist() == [[-1, -2]]
    assert held.attached

    config = mr.ModelRunnerConfig()
    config.device_wait_config = mr.DeviceWaitConfig(mr.DeviceWaitStrategy.WAIT_FOREVER, sleepTime=SOON)
    on_first_pause(held.detach)
    assert mr.ModelRunner(negate, config).execute(X)["y"].tolist() == [[-1, -2]]


def test_stand_ins_run_on_the_cpu_with_no_lease(negate):
    model = mr.popef.Model(negate)
    with manager.getDevice(2) as real:
        assert (real.ipuVersion(), manager.ipuHardwareVersion()) == (-1, -1)
        stand_ins = [
            manager.createIpuModelDevice(model),
            manager.createSmallIpuModelDevice(2, 21),
            manager.createSimulatorDevice(1, 0, 1),
        ]
        assert [(each.getNumIPUs(), each.ipuVersion()) for each in stand_ins] == [(1, 2), (2, 21), (1, 1)]
        config = mr.ModelRunnerConfig(3, replica_to_device=mr.ReplicaIdToDevice(enumerate(stand_ins)))
        assert mr.ModelRunner(model, config).execute(X, 2)["y"].tolist() == [[-1, -2]]


def test_a_provider_must_suit_its_device(negate):
    config = mr.ModelRunnerConfig(replica_to_device={0: manager.getDevice(1)}, onnx=mr.OnnxOptions("cuda"))
    with pytest.raises(ValueError, match="'cuda' cannot run on Device"):
        mr.ModelRunner(negate, config)


def test_bad_settings_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL_RUNTIME_LEASE_DIR", str(tmp_path / "absent"))
    with pytest.raises(mr.DeviceUnavailableError, match="set MODEL_RUNTIME_LEASE_DIR"):
        manager.getDevice(1)
    monkeypatch.setenv("MODEL_RUNTIME_CPU_DEVICES", "many")
    with pytest.raises(ValueError, match="MODEL_RUNTIME_CPU_DEVICES is 'many'"):
        manager.getDevice(1)


def test_option_flags():
    flags = mr.OptionFlags([("a", "1")])
    flags.set("b", "2")
    flags.set([("a", "3")])
    assert (flags.at("a"), flags.at("b")) == ("3", "2")
    flags.clear()
    with pytest.raises(KeyError):
        flags.at("a")

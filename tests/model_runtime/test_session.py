import threading
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import numpy as np
import pytest

import model_runtime as mr
from model_runtime.predicate_factory import anchor_callbacks, popef_data_usage

X = np.float32([[1, 2]])
FLOW = mr.popef.ProgramFlow()
USER, EMPTY, SKIP = mr.AnchorCallbackPolicy
SOON = timedelta(milliseconds=5)


def started(model, **options):
    return mr.Session(model, mr.SessionConfig(mr.LaunchPolicy.Immediate, **options))


def names(anchors):
    return [anchor.name() for anchor in anchors]


def connect(session, **arrays):
    for name, array in arrays.items():
        is_input = name in names(session.getInputAnchors())
        session.setCallbackForAnchor(array, name, mr.HandlerType.Input if is_input else mr.HandlerType.Output)


def test_a_deferred_session_runs_only_while_bound(negate):
    session, source, target = mr.Session(mr.popef.Model(negate)), X.copy(), np.zeros_like(X)
    connect(session, x=source, y=target)
    device = mr.DeviceManager().getDevice(session.model())
    for factor in (1, 2):
        with pytest.raises(mr.StateError, match="bindToDevice"):
            session.runMainPrograms()
        session.bindToDevice(device)
        source[:] = X * factor
        session.runPrograms(FLOW.load() + FLOW.main() + FLOW.save())
        assert target.tolist() == (-X * factor).tolist()
        session.unloadFromDevice()
    assert device.attached


def test_an_immediate_session_holds_a_device_until_unloaded(negate):
    manager, on_cpu = mr.DeviceManager(), mr.DeviceConstraints(kind="cpu")
    with started(negate, onnx=mr.OnnxOptions("cpu")):
        assert manager.tryGetDevice(2, constrains=on_cpu) is None
    with manager.getDevice(2, constrains=on_cpu), pytest.raises(mr.DeviceUnavailableError):
        started(negate, onnx=mr.OnnxOptions("cpu"))


def test_callbacks_fill_and_read_through_capsules(negate):
    session, seen = started(negate), []

    def fill(capsule):
        np.frombuffer(mr.TensorMemoryView(capsule, 8), np.float32)[:] = len(seen), 5

    session.setCallbackForAnchor("x", fill)
    assert {p: names(a) for p, a in session.anchorsNotConnectedToCallbacks([0, 1, 2]).items()} == {1: ["y"]}
    with pytest.raises(mr.StateError, match=r"\['y'\] are not connected"):
        session.runMainPrograms()
    session.setCallbackForAnchor(
        "y", lambda capsule: seen.append(mr.TensorMemoryView(capsule).numpy().tolist())
    )
    session.runMainPrograms()
    session.runMainPrograms()
    session.runSavePrograms()
    assert seen == [[[0, -5]], [[-1, -5]]]


def test_an_empty_name_connects_every_anchor_of_a_type(arithmetic):
    session, total, product = started(arithmetic), np.zeros_like(X), np.zeros_like(X)
    session.setCallbackForAnchor(X * 3, "", mr.HandlerType.Input)
    connect(session, sum=total, product=product)
    session.runMainPrograms()
    assert (total.tolist(), product.tolist()) == ([[6, 12]], [[9, 36]])


def test_wrong_connections_are_refused(scale):
    session = started(scale)
    with pytest.raises(ValueError, match="pred_tensor_data"):
        session.setCallbackForAnchor("factor", print)
    with pytest.raises(mr.InvalidTensorError, match="read-only"):
        connect(session, y=bytes(8))
    with pytest.raises(ValueError, match="no program 3"):
        session.runPrograms([3])
    queues = session.createQueueManager()
    with pytest.raises(KeyError, match=r"\['x'\]"):
        queues.inputQueue("y")
    with pytest.raises(mr.InvalidTensorError, match="float64"):
        queues.inputQueue("x").enqueue(np.ones((1, 2)))
    with pytest.raises(mr.InvalidTensorError, match="strided"):
        queues.outputQueue("y").enqueue(np.ones((2, 2), np.float32).T)


def test_the_load_program_takes_the_users_weights(scale):
    assert names(started(scale).getUserInputAnchors()) == ["x"]
    session = started(scale, pred_tensor_data=popef_data_usage.predProgramFlowLoad(FLOW))
    assert names(session.getUserInputAnchors()) == names(session.getInputAnchors()) == ["x", "factor"]
    assert names(session.getUserOutputAnchors()) == ["y"]
    factor, target = np.array(3, np.float32), np.zeros_like(X)
    connect(session, x=X, y=target, factor=factor)
    with pytest.raises(mr.StateError, match="runLoadPrograms first"):
        session.runMainPrograms()
    session.runLoadPrograms()
    factor[...] = 4
    session.runMainPrograms()
    assert target.tolist() == [[3, 6]]
    session.runPrograms(FLOW.load() + FLOW.main())
    assert target.tolist() == [[4, 8]]

    session.createQueueManager(2, None, 0, lambda a: EMPTY if a.name() == "factor" else SKIP, lambda a: SKIP)
    session.runPrograms(FLOW.load() + FLOW.main())
    assert target.tolist() == [[10, 20]]


def test_queue_callbacks_surround_the_run(negate):
    session, source, target, events = started(negate), np.zeros_like(X), np.zeros_like(X), []
    queues = session.createQueueManager()
    queues.inputs["x"].enqueue(source, lambda: np.copyto(source, X), lambda: events.append("read"))
    queues.outputs["y"].enqueue(target, lambda: events.append(target.tolist()))
    assert events == []
    session.runMainPrograms()
    assert events == ["read", [[-1, -2]]]


def test_a_producer_thread_streams_through_small_queues(negate):
    session, targets = started(negate), np.zeros((100, 1, 2), np.float32)
    queues = session.createQueueManager(1)

    def produce():
        for number, target in enumerate(targets):
            queues.inputQueue("x").enqueue(X * number)
            queues.outputQueue("y").enqueue(target)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(produce)
        for _ in targets:
            session.runMainPrograms()
    assert targets[:, 0, 1].tolist() == [-2 * number for number in range(100)]


def test_a_failed_run_leaves_the_queues_in_step(lookup):
    session, targets, events = started(lookup), np.zeros((3, 1), np.float32), []
    queues = session.createQueueManager(3)
    for index, target in zip([[9], [0, 1], [2]], targets, strict=True):
        queues.inputQueue("index").enqueue(np.int64(index), None, lambda: events.append("read"))
        queues.outputQueue("value").enqueue(target, lambda: events.append("written"))
    with pytest.raises(mr.ExecutionError):
        session.runMainPrograms()
    with pytest.raises(mr.InvalidTensorError, match=r"\[2\] is refused"):
        session.runMainPrograms()
    session.runMainPrograms()
    assert (targets.tolist(), events) == ([[0], [0], [30]], ["read"] * 3 + ["written"])


def test_a_callback_may_enqueue_and_may_raise(negate):
    session, target, written = started(negate), np.zeros_like(X), []
    queues = session.createQueueManager(1)
    queues.inputQueue("x").enqueue(X, None, lambda: [queues.inputQueue("x").enqueue(X * 2), 1 / 0])
    queues.outputQueue("y").enqueue(target, lambda: written.append(target.tolist()))
    with pytest.raises(ZeroDivisionError):
        session.runMainPrograms()
    queues.outputQueue("y").enqueue(target)
    session.runMainPrograms()
    assert (written, target.tolist()) == ([[[-1, -2]]], [[-2, -4]])


def test_a_timeout_loses_no_entry(arithmetic):
    session, total = started(arithmetic), np.zeros_like(X)
    only_sum = anchor_callbacks.predAnchorsPolicies([("sum", USER)])
    queues = session.createQueueManager(timeout_ns=SOON, output_handle_predicate=only_sum)
    assert list(queues.outputs) == ["sum"]
    queues.inputQueue("a").enqueue(X)
    queues.outputQueue("sum").enqueue(total)
    with pytest.raises(TimeoutError, match="'b'"):
        session.runMainPrograms()
    queues.inputQueue("b").enqueue(X * 10)
    session.runMainPrograms()
    assert total.tolist() == [[11, 22]]


def test_the_timeout_callback_can_supply_the_input(negate):
    session, target = started(negate), np.zeros_like(X)

    def supply(ring):
        entry = ring.writeLock()
        entry.data, entry.data_size = X.tobytes() + b"spare", 8
        ring.writeComplete()

    session.createQueueManager(timeout_cb=supply, timeout_ns=SOON).outputQueue("y").enqueue(target)
    session.runMainPrograms()
    assert target.tolist() == [[-1, -2]]


def test_flush_completes_partial_and_waiting_runs_with_zeros(arithmetic):
    session, rows = started(arithmetic), np.float32([[1, 2], [3, 4], [5, 6]])
    queues = session.createQueueManager(1, lambda ring: queues.flushAll(), SOON)
    session.runMainPrograms()
    for _ in range(2):
        total = np.zeros_like(rows)
        queues.inputQueue("a").enqueue(rows)
        queues.outputQueue("sum").enqueue(total)
        session.runMainPrograms()
        assert total.tolist() == rows.tolist()


def test_stop_ends_a_waiting_run_and_reload_recovers(negate):
    session, target = started(negate), np.zeros_like(X)
    queues = session.createQueueManager()
    queues.inputQueue("x").enqueue(X * 9)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.runMainPrograms)
        while "1 being read" not in repr(queues.inputQueue("x")):
            assert not wait([run], 0.005).done
        session.stop()
    assert run.result() is None
    with pytest.raises(mr.StateError, match="call reload"):
        session.runMainPrograms()
    session.reload()
    queues.inputQueue("x").enqueue(X)
    queues.outputQueue("y").enqueue(target)
    session.runMainPrograms()
    assert target.tolist() == [[-1, -2]]


def test_stop_interrupts_a_long_computation(build):
    session = started(
        build(
            """(int64 trips, float x) => (float y) <bool go = {1}> { y = Loop(trips, go, x) <body = step
                (int64 i, bool on, float a) => (bool still, float b) { still = Identity(on) b = Neg(a) }> }"""
        )
    )
    begun = threading.Event()
    connect(session, trips=np.int64(2**62), y=np.zeros((), np.float32))
    session.setCallbackForAnchor("x", lambda capsule: begun.set())
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.runMainPrograms)
        assert begun.wait(30) and not wait([run], 0.05).done
        session.stop()
    assert run.result() is None


def test_disconnect_and_reset(negate):
    session, target = started(negate), np.zeros_like(X)
    queues = session.createQueueManager()
    queues.inputQueue("x").enqueue(X * 9)
    queues.disconnectAll()
    for use in (session.runMainPrograms, lambda: queues.inputQueue("x").enqueue(X)):
        with pytest.raises(mr.StateError, match="invalidated"):
            use()
    queues.resetAll()
    queues.inputQueue("x").enqueue(X)
    queues.outputQueue("y").enqueue(target)
    session.runMainPrograms()
    assert target.tolist() == [[-1, -2]]

    session.createQueueManager(input_handle_predicate=lambda anchor: SKIP)
    assert names(session.anchorsNotConnectedToCallbacks(FLOW.main())[1]) == ["x"]
    with pytest.raises(mr.StateError):
        queues.inputQueue("x").enqueue(X)


def test_ring_sizes_by_program(scale):
    session = started(scale, pred_tensor_data=lambda anchor: mr.PopefDataUsagePolicy.USE_USER_DATA)
    factory = mr.ring_size_multiplier_factory
    for producer in (
        factory.ringSizeMultForMainProgs(session.model(), 5, 3),
        factory.ringSizeMultForProgs([0], 3, 5),
    ):
        queues = session.createQueueManager(producer)
        assert "of 5" in repr(queues.inputQueue("x")) and "of 3" in repr(queues.inputQueue("factor"))


@pytest.mark.parametrize(
    "family, yes, no",
    [(anchor_callbacks, USER, EMPTY), (popef_data_usage, *reversed(mr.PopefDataUsagePolicy))],
)
def test_predicates(scale, family, yes, no):
    anchors = x, _factor, _y = mr.popef.Model(scale).metadata.anchors()
    for predicate, expected in [
        (family.predProgramFlowLoad(FLOW), [no, yes, no]),
        (family.predProgramFlowMain(FLOW), [yes, no, yes]),
        (family.predProgramFlowMain(FLOW, no, reject_policy=yes), [no, yes, no]),
        (family.predProgramFlowSave(FLOW), [no, no, no]),
        (family.predProgramNotAssigned(), [no, no, no]),
        (family.predProgramIndexes([0, 2]), [no, yes, no]),
        (family.predProgramIndexes([mr.predicate_factory.ProgramsWithPolicy([0], no)], yes), [yes, no, yes]),
        (family.predAnchorsPolicies([mr.predicate_factory.AnchorWithPolicy(x, yes)]), [yes, no, no]),
    ]:
        assert list(map(predicate, anchors)) == expected


def test_a_failed_reload_says_to_reload_and_can_be_repeated(negate, tmp_path):
    path, target = tmp_path / "m.onnx", np.zeros_like(X)
    path.write_bytes(negate)
    session = started(path)
    connect(session, x=X, y=target)
    path.unlink()
    with pytest.raises(mr.ModelFileError):
        session.reload()
    with pytest.raises(mr.StateError, match="call reload"):
        session.runMainPrograms()
    path.write_bytes(negate)
    session.reload()
    session.runMainPrograms()
    assert target.tolist() == [[-1, -2]]

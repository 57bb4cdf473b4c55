import hypothesis
import ml_dtypes
import numpy as np
import onnx
import pytest
from amdinfer_onnxruntime.model import OnnxWorker
from hypothesis import strategies as st

from amdinfer_worker import BadInput, Inputs, Settings, Tensor, WorkerError
from amdinfer_worker.config import settings_from
from model_runtime import available_providers
from shm.limits import INLINE_BYTES
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.workers import run, settings

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WEIGHTED = "(float[n, 4] x) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}> { y = Mul(x, w) }"
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def worker_for(folder, graph, **parameters):
    write_onnx(folder, graph)
    return OnnxWorker(settings(folder, **parameters))


def test_the_output_is_written_into_the_callers_array(tmp_path):
    x = np.tile(X, (INLINE_BYTES // X.nbytes + 1, 1))
    y = np.zeros_like(x)
    assert worker_for(tmp_path, DOUBLE, threads=2, spin_us=0).run(Inputs(x=x), {"y": y})["y"] is y
    np.testing.assert_array_equal(y, 2 * x)


def test_small_outputs_keep_their_names(tmp_path):
    graph = "(float[n, 4] x) => (float[n, 4] z, float[n, 4] y) { y = Neg(x) z = Add(x, x) }"
    outputs = run(worker_for(tmp_path, graph), x=X)
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "y": (-X).tolist(),
        "z": (2 * X).tolist(),
    }


@pytest.mark.parametrize(
    ("count", "parameters", "spin"),
    [(1, {}, "2000"), (2, {}, "200"), (2, {"spin_us": {"string_value": "7"}}, "7")],
)
def test_instances_that_share_their_cores_spin_less(tmp_path, count, parameters, spin):
    write_onnx(tmp_path, DOUBLE)
    config = {"name": "m", "instance_group": [{"count": count}], "parameters": parameters}
    engine = OnnxWorker(settings_from(config, tmp_path))._session._runner._replicas[0]._engine
    options = engine._wrapper.get_session_options()
    assert options.get_session_config_entry("session.intra_op.spin_duration_us") == spin


def test_scalars_stay_scalars(tmp_path):
    worker = worker_for(tmp_path, "(int64 a, int64 b) => (int64 y) { y = Mul(a, b) }")
    np.testing.assert_array_equal(run(worker, a=6, b=7)["y"], np.array(42), strict=True)


def test_a_file_that_misstates_its_output_still_gives_the_right_answer(tmp_path, capfd):
    worker = worker_for(tmp_path, "(float[n, 4] x) => (float[1, 4] y) { y = Neg(x) }")
    np.testing.assert_array_equal(run(worker, x=X)["y"], -X)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("length", [1, INLINE_BYTES])
def test_values_that_the_model_rejects_are_the_callers_fault_and_change_nothing(tmp_path, length):
    worker = worker_for(tmp_path, "(int64[n] i) => (float[n] y) <float[2] t = {5, 6}> { y = Gather(t, i) }")
    with pytest.raises(BadInput, match="out of data bounds"):
        worker.run(Inputs(i=np.full(length, 2)), {"y": np.zeros(length, np.float32)})
    outputs = worker.run(Inputs(i=np.full(length, 1)), {"y": np.zeros(length, np.float32)})
    assert outputs["y"].tolist() == [6] * length


@pytest.mark.parametrize("linked", [False, True])
def test_weights_may_lie_in_another_file(tmp_path, linked):
    model = write_onnx(tmp_path / "store", WEIGHTED, **EXTERNAL)
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "model.onnx").symlink_to(model)
    chosen = settings(tmp_path / ("1" if linked else "store"))
    assert OnnxWorker.declare(chosen).max_batch_size > 0
    np.testing.assert_array_equal(run(OnnxWorker(chosen), x=X)["y"], X * [1, 2, 3, 4])
    model.with_name("weights.bin").unlink()
    with pytest.raises(WorkerError, match=r"weights\.bin.*missing"):
        OnnxWorker.declare(chosen)


def test_weights_may_not_lie_outside_the_models_folder(tmp_path):
    model = write_onnx(tmp_path / "1", WEIGHTED, **EXTERNAL)
    model.with_name("weights.bin").rename(tmp_path / "outs.bin")
    model.write_bytes(model.read_bytes().replace(b"weights.bin", b"../outs.bin"))
    with pytest.raises(WorkerError, match=r"outside its folder.*outs\.bin"):
        OnnxWorker(settings(model.parent))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Constant<value = float[1] {1}>() y = Add(x, c)",
        """go = Constant<value_int = 1>() on = Cast<to = 9>(go) y = If(on) <
            then_branch = a () => (float[n] p) { c = Constant<value = float[1] {1}>() p = Add(x, c) },
            else_branch = b () => (float[n] q) { q = Neg(x) }>""",
    ],
)
def test_data_files_are_found_in_constants_and_subgraphs_too(tmp_path, nodes):
    model = onnx.load(file := write_onnx(tmp_path, f"(float[n] x) => (float[n] y) {{ {nodes} }}"))
    last = model.graph.node[-1]
    graph = last.attribute[0].g if last.op_type == "If" else model.graph
    graph.node[0].attribute[0].t.external_data.add(key="location", value="../secret")
    file.write_bytes(model.SerializeToString())
    with pytest.raises(WorkerError, match=r"outside its folder.*secret"):
        OnnxWorker.declare(settings(tmp_path))


def test_an_output_that_cannot_travel_may_be_left_out_of_the_config(tmp_path):
    graph = "(float[n] x) => (float8e5m2[n] s, float[n] y) { s = Cast<to = 19>(x) y = Neg(x) }"
    write_onnx(tmp_path, graph, opset=19)
    with pytest.raises(WorkerError, match=r"'s' is F8E5M2.*list the other outputs"):
        OnnxWorker.declare(settings(tmp_path))
    worker = OnnxWorker(Settings(directory=tmp_path, outputs=(Tensor("y", np.float32, [-1]),)))
    assert {name: array.tolist() for name, array in run(worker, x=X[0]).items()} == {"y": [0, -1, -2, -3]}


def test_a_sequence_is_refused_by_name_unless_the_config_leaves_it_out(tmp_path):
    write_onnx(
        tmp_path, "(float[n] x) => (seq(float[n]) s, float[n] y) { s = SequenceConstruct(x) y = Neg(x) }"
    )
    with pytest.raises(WorkerError, match=r"'s' is a sequence.*list the other outputs"):
        OnnxWorker.declare(settings(tmp_path))
    worker = OnnxWorker(Settings(directory=tmp_path, outputs=(Tensor("y", np.float32, [-1]),)))
    assert run(worker, x=X[0])["y"].tolist() == [0, -1, -2, -3]


ODD_BYTES = st.lists(st.sampled_from([b"", b"\0", b"\xff", b"\xc3", "é".encode(), "\U0010fe80".encode()]))


def test_strings_cross_the_model_byte_for_byte(tmp_path):
    worker = worker_for(tmp_path, "(string[n, 1] x) => (string[n, 2] y) { y = Concat<axis = 1>(x, x) }")
    assert worker.declare(worker.settings).max_batch_size > 0

    @hypothesis.settings(max_examples=60, deadline=None, derandomize=True)
    @hypothesis.given(st.lists(st.binary(max_size=6) | ODD_BYTES.map(b"".join), max_size=4))
    def check(items):
        answer = run(worker, x=np.array(items, object).reshape(-1, 1))["y"]
        assert answer.tolist() == [[item, item] for item in items]

    check()


def test_bfloat16_works_but_not_beside_strings(tmp_path):
    worker = worker_for(tmp_path, "(bfloat16[n] x) => (bfloat16[m] y) { y = Concat<axis = 0>(x, x) }")
    x = np.array([1.5, 2.0**100], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(run(worker, x=x)["y"], np.tile(x, 2), strict=True)
    with pytest.raises(WorkerError, match=r"cannot pass \['x'\].*add a Cast"):
        worker_for(tmp_path, "(bfloat16[n] x, string[n] s) => (string[n] y) { y = Identity(s) }")


def test_a_text_pipeline_needs_no_locale_installed(tmp_path):
    graph = '(string[n] x) => (string[n] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }'
    assert run(worker_for(tmp_path, graph), x=np.array(["ÉTÉ".encode()], object))["y"][0].decode() == "été"


def test_the_model_sees_text_and_not_its_bytes_spelled_out(tmp_path):
    worker = worker_for(tmp_path, "(string[n] x) => (float[n] y) { y = Cast<to = 1>(x) }")
    assert run(worker, x=np.array([b"1.5", b"-2"], object))["y"].tolist() == [1.5, -2]


@pytest.mark.parametrize("filename", ["", "model.onnx"])
def test_the_model_may_be_a_folder_with_its_data(tmp_path, filename):
    write_onnx(tmp_path / "model.onnx", WEIGHTED, **EXTERNAL)
    worker = OnnxWorker(Settings(directory=tmp_path, filename=filename))
    np.testing.assert_array_equal(run(worker, x=X)["y"], X * [1, 2, 3, 4])


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(WorkerError, match="not an ONNX model"):
        OnnxWorker.declare(settings(tmp_path))


def test_a_provider_that_was_asked_for_is_never_replaced(tmp_path):
    absent = next(name for name in ("tensorrt", "migraphx") if name not in available_providers())
    with pytest.raises(WorkerError, match="replace onnxruntime with"):
        worker_for(tmp_path, DOUBLE, provider=absent)
    with pytest.raises(WorkerError, match="choose from"):
        worker_for(tmp_path, DOUBLE, provider="abacus")


def test_a_gpu_that_triton_chose_unasked_gives_way_to_the_cpu_with_a_warning(tmp_path, caplog):
    write_onnx(tmp_path, DOUBLE)
    worker = OnnxWorker(Settings(directory=tmp_path, device="cuda:99"))
    assert worker.device == "cpu"
    assert "runs on the CPU" in caplog.text
    np.testing.assert_array_equal(run(worker, x=X)["y"], 2 * X)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_gpu_arrays_stay_on_the_gpu(tmp_path, provider):
    import cupy

    if provider not in available_providers():
        pytest.skip(f"needs an onnxruntime with the {provider} provider")
    write_onnx(tmp_path, DOUBLE)
    worker = OnnxWorker(Settings(directory=tmp_path, device="cuda:0", parameters={"provider": provider}))
    for out in ({}, {"y": cupy.empty_like(cupy.asarray(X))}):
        y = worker.run(Inputs(x=cupy.asarray(X)), out)["y"]
        np.testing.assert_array_equal(y.get(), 2 * X)


def test_repeated_small_requests_get_their_own_answers_as_shapes_change(tmp_path):
    worker = worker_for(tmp_path, "(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Sub(a, b) }")
    chance, addresses = np.random.default_rng(0), []
    for rows in [2] * 20 + [3] * 20 + [2, 3, 0] * 10:
        a, b = chance.random((2, 4, rows), np.float32).transpose(0, 2, 1)
        y = run(worker, b=b, a=a)["y"]
        np.testing.assert_array_equal(y, a - b)
        addresses.append(y)
    assert addresses[18] is addresses[19] and addresses[38] is addresses[39], "the arrays did not stay bound"


def test_a_bad_value_among_repeated_requests_fails_alone(tmp_path):
    graph = "(int64[n] i) => (float[n] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }"
    worker = worker_for(tmp_path, graph)
    for _ in range(3):
        assert [run(worker, i=[n % 3])["y"][0] for n in range(12)] == [5, 6, 7] * 4
        with pytest.raises(BadInput, match="out of data bounds"):
            run(worker, i=[3])


def test_an_output_may_change_its_size_after_many_requests_of_one_size(tmp_path):
    graph = (
        "(float[n] x) => (float[n] y) <float zero = {0}> { keep = Greater(x, zero) y = Compress(x, keep) }"
    )
    worker = worker_for(tmp_path, graph)
    for x in [[1, 2, 3]] * 12 + [[1, -2, 3], [4, 5, 6]] * 12:
        y = worker.run(Inputs(x=np.float32(x)), {"y": np.empty(3, np.float32)})["y"]
        assert y.tolist() == [value for value in x if value > 0]

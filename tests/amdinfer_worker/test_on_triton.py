"""Sequences, ragged batches and workers' mistakes, on one real Triton."""

import queue
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import amdinfer_client as amd
from amdinfer_server.cli import main
from tests.support.exactness import TRANSPORTS
from tests.support.onnx_models import write_onnx
from tests.support.triton import RunningServer, wait_until

CONTROLS = """control_input [
    {name: "start" control {kind: CONTROL_SEQUENCE_START int32_false_true: [5, 6]}},
    {name: "end" control {kind: CONTROL_SEQUENCE_END fp32_false_true: [0, 0.5]}},
    {name: "ready" control {kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true]}},
    {name: "id" control {kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64}}]"""
PATIENT = "max_sequence_idle_microseconds: 600000000"
ONNX = {
    # It lists no tensors. `total` has an initial state in a file, and `seen` grows from nothing.
    "oldest": (
        """(float[n, 1] x, float[n, 1] total, float[n, k] seen, int32[n, 1] start)
        => (float[n, 1] y, float[n, m] history, int32[n, 1] started, float[n, 1] total2, float[n, m] seen2) {
            y = Add(x, total)  total2 = Identity(y)  started = Identity(start)
            seen2 = Concat<axis = 1>(seen, x)  history = Identity(seen2) }""",
        f"""max_batch_size: 4 instance_group {{count: 2 kind: KIND_CPU}}
        sequence_batching {{ {PATIENT} oldest {{max_candidate_sequences: 4 max_queue_delay_microseconds: 900}}
            control_input {{name: "start" control {{kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]}}}}
            state {{input_name: "total" output_name: "total2" data_type: TYPE_FP32 dims: 1
                initial_state {{name: "a" data_type: TYPE_FP32 dims: 1 data_file: "hundred"}}}}
            state {{input_name: "seen" output_name: "seen2" data_type: TYPE_FP32 dims: -1
                initial_state {{name: "b" data_type: TYPE_FP32 dims: 0 zero_data: true}}}} }}""",
    ),
    # Its state is also an output, and has no initial value.
    "direct": (
        "(int32[n, 2] x, int32[n, 2] total) => (int32[n, 2] y) { y = Add(x, total) }",
        f"""max_batch_size: 4 instance_group {{count: 1 kind: KIND_CPU}}
        input {{name: "x" data_type: TYPE_INT32 dims: 2}} output {{name: "y" data_type: TYPE_INT32 dims: 2}}
        sequence_batching {{ {PATIENT} direct {{}}
            state {{input_name: "total" output_name: "y" data_type: TYPE_INT32 dims: 2
                use_same_buffer_for_input_output: true}} }}
        model_warmup {{name: "w" batch_size: 2
            inputs {{key: "x" value {{data_type: TYPE_INT32 dims: 2 random_data: true}}}}}}""",
    ),
    "ragged": (
        """(float[?] x, int32[?] ends) => (float[?, 1] y, float[?, 1] running, int64[?, 1] batch)
        <int64[1] one = {1}, int32 zero = {0}, int32 step = {1}> {
            twice = Add(x, x)  y = Unsqueeze(twice, one)
            sums = CumSum(x, zero)  last = Sub(ends, step)  picked = Gather(sums, last)
            running = Unsqueeze(picked, one)
            requests = Shape(ends)  all = Expand(requests, requests)  batch = Unsqueeze(all, one) }""",
        """max_batch_size: 3 instance_group {count: 1 kind: KIND_CPU}
        dynamic_batching {preferred_batch_size: 3 max_queue_delay_microseconds: 200000}
        input {name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true}
        output [{name: "y" data_type: TYPE_FP32 dims: -1}, {name: "running" data_type: TYPE_FP32 dims: 1},
            {name: "batch" data_type: TYPE_INT64 dims: 1}]
        batch_input {kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_INT32
            source_input: "x"}
        batch_output {kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x"}
        parameters [{key: "thraeds" value {string_value: "1"}},
            {key: "spin_us" value {string_value: "0"}}]""",
    ),
}
HEAD = "import numpy as np\nfrom amdinfer_worker import *\n"
WORKERS = {
    "slots": (
        """
        class Model(Worker):
            inputs = [Tensor(name, dtype, [-1, 1]) for name, dtype in dict(
                x="int64", start="int32", end="float32", ready="bool", id="uint64").items()]
            outputs = [Tensor("y", "float64", [-1, 6])]
            totals = np.zeros((3, 1))

            def run(self, inputs, out):
                totals = self.totals[: len(inputs["x"])]
                totals[inputs["start"] == 6] = 0
                totals += np.where(inputs["ready"], inputs["x"], 0)
                steps = np.array(inputs.sequences)
                return {"y": np.hstack([totals, inputs["end"], inputs["id"], steps])}
        """,
        f"max_batch_size: 3 sequence_batching {{ {PATIENT} {CONTROLS} }}",
    ),
    "talk": (
        """
        import words

        class Model(StreamingWorker):
            inputs = [Tensor("x", "int64", [1])]
            outputs = [Tensor("text", "uint8", [-1])]

            def stream(self, inputs):
                yield {"text": np.frombuffer(repr(tuple(*inputs.sequences)).encode(), np.uint8)}
                if inputs["x"] == 1:
                    yield {"text": np.ones(1)}
                if inputs["x"] == 2:
                    words.look_up()
        """,
        f"sequence_batching {{ {PATIENT} }}",
    ),
    "forgetful": (
        """
        class Model(Worker):
            inputs = outputs = [Tensor("x", "float32", ["n"])]

            def run(self, inputs, out):
                written = inputs.parameters.get("written")
                out["x"][:written] = inputs["x"][:written]
                return out
        """,
        "",
    ),
    "at_import": ("import words\nwords.look_up()\nModel = Worker", ""),
    "at_start": (
        """
        import words

        class Model(Worker):
            outputs = [Tensor("y", "uint8", [1])]
            run = None

            @classmethod
            def declare(cls, settings):
                words.look_up()
        """,
        "",
    ),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scheduled")
    for name, (graph, config) in ONNX.items():
        write_onnx(folder / name / "1", graph)
        (folder / name / "config.pbtxt").write_text(f'platform: "onnxruntime_onnx"\n{config}')
    (folder / "oldest/initial_state").mkdir()
    np.float32(100).tofile(folder / "oldest/initial_state/hundred")
    for name, (source, config) in WORKERS.items():
        (folder / name / "2").mkdir(parents=True)
        source = f"{HEAD}{textwrap.dedent(source)}\nTritonPythonModel = triton_model(Model)\n"
        (folder / name / "2/model.py").write_text(source)
        (folder / name / "2/words.py").write_text("def look_up():\n    return {}['vocab']\n")
        (folder / name / "config.pbtxt").write_text(
            f'backend: "python" instance_group {{kind: KIND_CPU}} {config}'
        )
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(
        repository, "--exit-on-error=false", f"--log-file={repository.parent}/scheduled.log"
    ) as running:
        running.logged = (repository.parent / "scheduled.log").read_text
        yield running


@pytest.fixture(scope="module")
def plain(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        yield client


def given(x):
    return [grpc.InferInput("x", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)]


def step(plain, model, x, sequence, start=False, end=False):
    result = plain.infer(model, given(x), sequence_id=sequence, sequence_start=start, sequence_end=end)
    return {output.name: result.as_numpy(output.name)[0].tolist() for output in result.get_response().outputs}


def test_an_onnx_model_carries_its_state_through_sequences_that_overlap(plain):
    metadata = plain.get_model_metadata("oldest")
    assert [tensor.name for tensor in (*metadata.inputs, *metadata.outputs)] == [
        "x",
        "y",
        "history",
        "started",
    ]

    def run(sequence):
        values = [float(sequence * 10 + index) for index in range(2 + sequence % 4)]
        for count, value in enumerate(values, 1):
            name = sequence if sequence % 2 else f"call {sequence}"
            answer = step(plain, "oldest", np.float32([[value]]), name, count == 1, count == len(values))
            assert answer == {
                "y": [100 + sum(values[:count])],
                "history": values[:count],
                "started": [count == 1],
            }

    with ThreadPoolExecutor(12) as threads:  # More than the eight that Triton keeps at once.
        list(threads.map(run, range(1, 25)))


def test_state_starts_as_zeros_and_idle_rows_disturb_nothing(plain):
    def add(sequence, value, **flags):
        return step(plain, "direct", np.int32([[value, -value]]), sequence, **flags)["y"]

    assert [add(sequence, sequence, start=True) for sequence in (1, 2, 3)] == [[1, -1], [2, -2], [3, -3]]
    assert [add(3, 10), add(1, 10), add(3, 10, end=True)] == [[13, -13], [11, -11], [23, -23]]
    assert [add(3, 5, start=True, end=True), add(2, 7, start=True), add(2, 1)] == [[5, -5], [7, -7], [8, -8]]
    with pytest.raises(InferenceServerException, match="must specify the START flag"):
        add(3, 1)


def test_a_worker_may_keep_state_by_row_and_learns_each_rows_sequence(plain):
    def add(sequence, value, **flags):
        return step(plain, "slots", np.int64([[value]]), sequence, **flags)["y"]

    for sequence in (11, 12, 13):
        assert add(sequence, sequence, start=True) == [sequence, 0, sequence, sequence, True, False]
    assert add(13, 100) == [113, 0, 13, 13, False, False]
    assert add(11, 100, end=True) == [111, 0.5, 11, 11, False, True]
    assert add(14, 1, start=True)[0] == 1
    with ThreadPoolExecutor(3) as threads:
        totals = threads.map(lambda sequence: [add(sequence, 1)[0] for _ in range(20)][-1], (12, 13, 14))
    assert list(totals) == [32, 133, 21]


def test_requests_of_different_lengths_make_one_ragged_batch(plain):
    def call(length):
        result = plain.infer("ragged", given(np.full((1, length), length, np.float32)))
        assert result.as_numpy("y").tolist() == [[2 * length] * length]
        return result.as_numpy("batch").item(), result.as_numpy("running").item()

    def merged():
        with ThreadPoolExecutor(3) as threads:
            sizes, sums = zip(*threads.map(call, (1, 2, 3)), strict=True)
        return sizes == (3, 3, 3) and max(sums)

    assert wait_until(merged) == 1 + 4 + 9


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_ragged_model_takes_every_transport(server, transport):
    x = np.ones((3, 30_000), np.float32)
    with amd.HttpClient(server.http) as client:
        result = client.infer("ragged", {"x": x[:1]}, transport)
    assert (result.transport, result["running"].tolist()) == (transport, [[30_000]])
    assert np.array_equal(result["y"], x[:1] * 2)


@pytest.mark.parametrize("transport", TRANSPORTS[::-1])
@pytest.mark.parametrize("size", [3, 50_000])
def test_an_unwritten_output_shows_nothing_of_an_earlier_request(server, transport, size):
    with amd.HttpClient(server.http, transport=transport) as client:
        for written in (size // 2, 0):
            assert client.infer("forgetful", {"x": np.full(size, 7, np.float32)})["x"].min() == 7
            answer = client.infer(
                "forgetful", {"x": np.ones(size, np.float32)}, parameters={"written": written}
            )
            assert np.array_equal(answer.pop("x"), np.arange(size) < written)


def test_a_parameter_that_nothing_reads_is_named_with_the_nearest(server, capsys):
    warning = "nothing reads the parameter 'thraeds'; did you mean 'threads'?"
    assert server.logged().count("nothing reads") == 1 and f"model 'ragged': {warning}" in server.logged()
    assert main(["models", "-s", server.http]) == 0
    assert warning in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("value", "cause", "place"),
    [
        (1, "the worker's output 'text' is float64", "model.py, line 13"),
        (2, "the worker raised KeyError: 'vocab'", "words.py, line 2"),
    ],
)
def test_a_stream_knows_its_sequence_and_its_fault_is_logged(server, repository, value, cause, place):
    answers = queue.SimpleQueue()
    with grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: answers.put(error or result.as_numpy("text").tobytes()))
        flags = {"sequence_id": "chat", "sequence_start": True, "sequence_end": True}
        client.async_stream_infer("talk", given(np.int64([value])), request_id=f"stream-{value}", **flags)
        assert answers.get(timeout=60) == b"('chat', True, True)"
        error = str(answers.get(timeout=60))
    assert cause in error and f"({repository}/talk/2/{place})" in error
    assert server.logged().count(f"model 'talk' version 2: request 'stream-{value}' failed: {cause}") == 1


@pytest.mark.parametrize("model", ["at_import", "at_start"])
def test_a_failed_load_names_the_line_in_the_users_helper(server, repository, model):
    with amd.HttpClient(server.http) as client, pytest.raises(amd.BadStatus) as raised:
        client.modelLoad(model)
    assert str(raised.value).endswith(f"KeyError: 'vocab' ({repository}/{model}/2/words.py, line 2)")
    assert f'\n      File "{repository}/at_start/2/words.py", line 2, in look_up\n' in server.logged()

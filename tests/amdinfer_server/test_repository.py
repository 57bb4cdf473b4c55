"""Configs in both dialects, as people save them, and the watch for changes. No Triton is needed."""

import json
import shutil

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.model_config_pb2 import ModelConfig

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository.dialect import PLATFORMS
from amdinfer_server.repository.folders import MAX_CONFIG_BYTES, find_model
from amdinfer_server.repository.monitor import QUIET_SECONDS, Monitor
from amdinfer_server.repository.names import parameter_texts
from amdinfer_server.repository.recipes import folder_recipe, worker_recipe
from amdinfer_server.repository.view import View

MNIST = """name: "mnist"
platform: "tensorflow_graphdef"
inputs [ { name: "images_in" datatype: "FP32" shape: [28, 28, 1] } ]
outputs [ { name: "flatten/Reshape" datatype: "FP32" shape: [10] } ]
"""

texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
values = (
    st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts
)
keys = st.from_regex(r"[a-z][a-z0-9_]{0,8}", fullmatch=True).filter(
    lambda key: key not in ("worker", "share", "device", "next")
)
parameter_sets = st.dictionaries(keys, values, max_size=4)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs") / "Model"

    def read(content, parameters=None, name="config.pbtxt"):
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "1").mkdir(parents=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder_recipe(folder, parameters or {})

    return read


def value_field(value):
    if isinstance(value, str):
        escaped = (f"\\{ord(c):03o}" if c in '"\\' or c < " " else c for c in value)
        return f'string_param: "{"".join(escaped)}"'
    return {bool: "bool", int: "int64", float: "double"}[type(value)] + f"_param: {json.dumps(value)}"


@st.composite
def saved(draw, lines):
    """The lines as some editor might save them, with a file name."""
    fillers = st.lists(st.sampled_from(["", "  \t", '# platform: "x" é', "#"]), max_size=2)
    spaced = [part for line in lines for part in [*draw(fillers), line + draw(st.sampled_from(["", " # }"]))]]
    text = draw(st.sampled_from(["\n", "\r\n", "\r"])).join(spaced)
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    return text.encode(encoding), draw(st.sampled_from(["config.pbtxt", "Config.PBTXT"]))


@given(
    st.data(), st.sampled_from(sorted(PLATFORMS.keys() - {"amdinfer_cpp"})), parameter_sets, parameter_sets
)
def test_an_amdinfer_config_reads_the_same_however_it_is_saved(read, data, platform, own, callers):
    spelling = data.draw(st.sampled_from([str.lower, str.upper, str.title]))(platform)
    lines = [f'parameters {{ key: "{key}" value {{ {value_field(value)} }} }}' for key, value in own.items()]
    lines += [f'platform: "{spelling}"', 'name: "unused"', 'inputs [ { datatype: "fp32" } ]']
    content, name = data.draw(saved(data.draw(st.permutations(lines))))
    recipe = read(content, callers, name)
    worker, suffix = PLATFORMS[platform]
    assert (recipe.family, recipe.worker) == ("model", worker)
    assert recipe.parameters == parameter_texts({"model": f"saved_model{suffix}"} | own | callers)


@given(saved(['backend: "python"', "max_batch_size: 8", 'input { name: "é" dims: [ 3 ] }']))
def test_triton_gets_a_clean_copy_of_its_own_dialect(read, file):
    content, name = file
    text = read(content, name=name).config_text("Model", 1)
    config = text_format.Parse(text, ModelConfig())
    assert (config.backend, config.max_batch_size, config.input[0].name) == ("python", 8, "é")


@given(parameter_sets)
def test_a_parameter_stays_text_in_the_config_that_we_write(parameters):
    config = text_format.Parse(worker_recipe("echo", parameters).config_text("echo", 1), ModelConfig())
    assert {key: value.string_value for key, value in config.parameters.items()} == parameter_texts(
        parameters
    )
    assert {field.name for field, _ in config.ListFields()} <= {
        "name",
        "instance_group",
        "parameters",
        "backend",
    }


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@given(
    st.integers(0, len(MNIST)),
    st.integers(0, 20),
    st.binary(max_size=8) | st.sampled_from([b"{", b"\\", b'"\\x']),
)
def test_a_damaged_config_is_read_or_refused_and_never_crashes(read, start, length, damage):
    try:
        recipe = read(MNIST.encode()[:start] + damage + MNIST.encode()[start + length :])
    except InvalidRequest as error:
        assert "config.pbtxt: " in str(error)
    else:
        assert recipe.config_text("model", 2)


def test_only_tensorflow_takes_its_tensors_from_the_config(read):
    assert read(MNIST).parameters == {
        "model": "saved_model.pb",
        "input_node": "images_in",
        "input_size": "28",
        "image_channels": "1",
        "output_node": "flatten/Reshape",
        "output_classes": "10",
    }
    assert read(MNIST.replace("tensorflow_graphdef", "onnx_onnxv1")).parameters == {
        "model": "saved_model.onnx"
    }
    assert read(MNIST, {"worker": "Echo"}).worker == "echo"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (MNIST + "max_batch_size: 8", r"5:1 .*max_batch_size"),
        (MNIST.replace("inputs", "Inputs"), r"3:1 .*Inputs"),
        (MNIST.replace("tensorflow_graphdef", "caffe"), "'caffe' is unknown; use one of"),
        (MNIST + 'parameters { key: "a" }', "'a' has no value"),
        (MNIST + 'parameters { key: "worker" value { string_param: "../x" } }', "cannot be the name"),
        ('backend: "python" name: "other"', "make them agree"),
        ('backend: "python" default_model_filename: "my model.py"', "cannot be the name"),
        ('backend: "python" instance_group { name: "a;b" }', "cannot be the name"),
        ("a {" * 5000, "recursion|nest|deep"),
        ("#" * (MAX_CONFIG_BYTES + 1), "at most 1048576 bytes"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_names_its_fault(read, config, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(config)


@pytest.mark.parametrize(("device", "gpus"), [("cpu", []), ("0", []), ("cuda", [0]), (" CUDA:3", [3])])
def test_a_load_may_place_its_worker_on_a_gpu(device, gpus):
    text = worker_recipe("echo", {"device": device}).config_text("echo", 2)
    (group,) = text_format.Parse(text, ModelConfig()).instance_group
    assert (group.kind == group.KIND_GPU, group.gpus, group.count) == (bool(gpus), gpus, 2)


def test_a_folder_is_found_in_any_case_but_an_exact_name_wins(tmp_path):
    for name in ("Net", "net", "Nested/Nested"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.pbtxt").touch()
    found = [find_model([str(tmp_path)], name) for name in ("Net", "net", "nested")]
    assert found == [tmp_path / "Net", tmp_path / "net", tmp_path / "Nested/Nested"]
    with pytest.raises(NotFound, match="no version folder"):
        folder_recipe(found[0], {})


def test_the_view_never_writes_through_its_links(read, tmp_path):
    view, plain = View(tmp_path / "view", 1 << 20, stays_live=True), read('backend: "python"')
    entry = view.make(plain)
    for instances in (1, 2, 1):
        view.show("Model", entry, plain, instances)
        assert ("count: 2" in (view.path / "Model/config.pbtxt").read_text()) == (instances == 2)
    view.remove("Model")
    entry.close()
    assert sorted(path.name for path in plain.folder.iterdir()) == ["1", "config.pbtxt"]
    assert (plain.folder / "config.pbtxt").read_text() == 'backend: "python"'


def test_the_monitor_reports_a_folder_once_each_time_that_it_comes_to_rest(tmp_path):
    monitor, folder = Monitor(follow_edits=False), tmp_path / "model"
    clock = iter(range(1, 100))

    def scan():
        changes = monitor.scan([str(tmp_path)], next(clock) * QUIET_SECONDS)
        return changes.whole, changes.gone

    nothing = ([], [])
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").touch()
    assert scan() == nothing
    with (folder / "1/model.onnx").open("wb"):
        assert [scan(), scan(), scan()] == [nothing] * 3, "a stalled copy is not whole"
    assert [scan(), scan()] == [([folder], []), nothing]
    (folder / "1/model.onnx").write_bytes(b"mended")
    assert [scan(), scan()] == [nothing, ([folder], [])]
    monitor.mark_loaded(folder, (1,))
    (folder / "1/model.onnx").write_bytes(b"edited later")
    assert [scan(), scan()] == [nothing] * 2
    (folder / "2").mkdir()
    assert [scan(), scan(), scan()] == [nothing, ([folder], []), nothing], "a new version is followed"
    (folder / "config.pbtxt").unlink()
    assert [scan(), scan(), scan()] == [([], [folder]), nothing, nothing]

"""amdinfer 0.4's repositories, as recipes. No Triton is needed."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.repository.choices import Choice, SavedChoice
from amdinfer_server.repository.configs import parse_triton
from amdinfer_server.repository.recipes import Recipe, folder_recipe, worker_recipe
from amdinfer_server.repository.toml_config import parse_steps
from amdinfer_server.repository.versions import selected, versions_in

MNIST = """name = "mnist"  # platform = "x"
platform = "tensorflow_graphdef"
[[inputs]]
name = "images_in"
datatype = "FP32"
shape = [28, 28, 1]
[[outputs]]
name = "flatten/Reshape"
shape = [10]
"""
STEP = """[[models]]
name = "{}"
platform = "amdinfer_cpp"
id = "{}"
inputs = [{{id = "{}"}}]
outputs = [{{id = "{}"}}]
"""
CHAIN = STEP.format("chain", "echo.so", "", "a") + STEP.format("end", "libecho.so", "a", "")


@pytest.fixture
def read(tmp_path):
    def read(files, parameters=None):
        for name, content in files.items():
            (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "m" / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder_recipe(tmp_path / "m", parameters or {})

    return read


@pytest.mark.parametrize("name", ["config.toml", "Other.TOML"])
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_toml_config_wins_however_it_is_saved(read, name, encoding, ending):
    config = MNIST.replace("\n", ending).encode(encoding)
    files = {name: config, "config.pbtxt": 'platform: "onnx_onnxv1"', "1/net.pb": "", "1/labels.txt": ""}
    recipe = read(files)
    assert (recipe.family, recipe.worker, recipe.warnings) == ("mnist", "tfzendnn", ())
    assert recipe.parameters == {
        "model": "net.pb",
        "input_node": "images_in",
        "input_size": "28",
        "image_channels": "1",
        "output_node": "flatten/Reshape",
        "output_classes": "10",
    }


@pytest.mark.parametrize("config", [{}, {"config.pbtxt": 'backend: "python"'}])
def test_a_models_own_settings_are_not_taken_for_its_config(read, config):
    own = {
        "config.toml": 'platform = "linux"\n[[models]]',
        "labels.pbtxt": "item { id: 1 }",
        "1/model.py": "",
    }
    assert read(own | config).text == config.get("config.pbtxt", "")


def test_a_callers_parameters_reach_every_step_but_next_only_the_last(read):
    first = read({"config.toml": CHAIN, "1/model.onnx": ""}, {"batch_size": 2, "next": "other"})
    assert [(step.family, step.worker, step.next) for step in (first, first.then)] == [
        ("chain", "echo", ""),
        ("end", "echo", "other"),
    ]
    assert first.parameters["batch_size"] == first.then.parameters["batch_size"] == "2"
    assert "echo.so is not opened" in first.warnings[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("name = ", r"config\.toml: Invalid value"),
        ('name = "m"', "'platform' is missing"),
        (MNIST.replace("[10]", '["ten"]'), r"'outputs\[0\]\.shape' must hold whole numbers"),
        (MNIST.replace('"mnist"', "3"), "'name' must be a string"),
        (MNIST.replace('"mnist"', '"a b"'), "cannot be the name"),
        (MNIST, r"any of a\.pb, b\.pb in .* could be the model"),
        ("models = []", "1 to 32"),
        ("models = [1]", r"'models\[0\]' must be a table"),
        (CHAIN.replace('"end"', '"Chain"'), "a name of its own"),
        (CHAIN.replace('[{id = "a"}]', '[{id = "b"}]', 1), r"gives the ids \['b'\], but 'end' takes \['a'\]"),
        (
            CHAIN.replace("libecho", "mine"),
            r"in the step 'end', the C\+\+ model 'mine.so' .*amdinfer_worker.Worker",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_names_its_fault(read, config, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read({"config.toml": config, "1/a.pb": "", "1/b.pb": ""})


@given(
    st.sampled_from([MNIST, CHAIN]),
    st.integers(0, 200),
    st.integers(0, 20),
    st.text('[]{}=,."\n1a ', max_size=6),
)
def test_a_damaged_config_is_read_or_refused_and_never_crashes(config, start, length, damage):
    with contextlib.suppress(InvalidRequest):
        steps, _ = parse_steps(config[:start] + damage + config[start + length :])
        assert all(step.name and step.platform for step in steps)


@pytest.mark.parametrize(
    ("worker", "parameters", "cause"),
    [
        ("cplusplus", {}, "needs the parameter 'model'"),
        ("cplusplus", {"model": "/opt/libmine.so"}, "Python class that derives from amdinfer_worker.Worker"),
        ("echo", {"worker": "echomulti"}, "its parameter 'worker' says 'echomulti'"),
    ],
)
def test_a_load_that_cannot_be_honoured_is_refused(worker, parameters, cause):
    with pytest.raises(InvalidRequest, match=cause):
        worker_recipe(worker, parameters)


def test_version_folders_are_those_that_triton_takes(tmp_path):
    for name in ("0", "2", "10", "03", "-1", "\N{ARABIC-INDIC DIGIT FOUR}", "v5"):
        (tmp_path / name).mkdir()
    (tmp_path / "6").touch()
    assert versions_in(tmp_path) == (0, 2, 10)


POLICIES = {
    "": (10,),
    "version_policy { latest { num_versions: 2 } }": (2, 10),
    "version_policy { all {} }": (1, 2, 10),
    "version_policy { specific { versions: [7, 1] } }": (1,),
}


@given(st.sampled_from(sorted(POLICIES)), st.sets(st.sampled_from([1, 2, 10]), min_size=1))
def test_triton_is_told_to_serve_exactly_the_versions_that_are_wanted(policy, wanted):
    assert selected(parse_triton(policy).version_policy, (1, 10, 2)) == POLICIES[policy]
    recipe = Recipe("m", text=policy, versions=tuple(sorted(wanted)))
    config = parse_triton(recipe.config_text("m", 1, (1, 2, 10)))
    assert selected(config.version_policy, (1, 2, 10)) == recipe.versions


def test_a_saved_choice_has_a_format_and_is_never_guessed_at(tmp_path):
    saved = SavedChoice(tmp_path, tmp_path / "m", {})
    saved.write(Choice(1, 2))
    content = json.loads(saved.file.read_text())
    assert content == {
        "format": 1,
        "folder": str(tmp_path / "m"),
        "parameters": {},
        "version": 1,
        "newest": 2,
    }
    assert (saved.read(), SavedChoice(tmp_path, tmp_path / "m", {"a": "b"}).read()) == ((1, 2), None)
    for text in ("", "[]", json.dumps(content | {"format": 2})):
        saved.file.write_text(text)
        with pytest.raises(ServerError, match="delete that file"):
            saved.read()

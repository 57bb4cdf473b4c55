import pytest

from amdinfer_worker import Settings, WorkerError
from amdinfer_worker.loading.files import model_file
from amdinfer_worker.media.labels import read_labels
from tests.support.workers import settings

LABELS = ["tench", "tabby, tabby cat", "café"]


@pytest.fixture
def version(tmp_path):
    path = tmp_path / "repository" / "net" / "1"
    path.mkdir(parents=True)
    return path


@pytest.mark.parametrize("name", ["model.pt", "saved_model.pt"])
def test_the_usual_names_are_found(version, name):
    (version / name).touch()
    assert model_file(settings(version), ".pt") == version / name


def test_the_config_may_name_the_file(version):
    (version / "net.pt").touch()
    assert model_file(Settings(directory=version, filename="net.pt"), ".pt") == version / "net.pt"
    assert model_file(settings(version, model="net"), ".pt") == version / "net.pt"


def test_a_parameter_gets_its_suffix_and_its_variables(folder, monkeypatch):
    (folder / "net.pt").touch()
    monkeypatch.setenv("MODELS", str(folder))
    assert model_file(settings(model="${MODELS}/net"), ".pt") == folder / "net.pt"


def test_an_error_does_not_show_a_variables_value(folder, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    for name in ("${PRIVATE}", f"{folder}/${{PRIVATE}}"):
        with pytest.raises(WorkerError) as caught:
            model_file(settings(model=name), ".pt")
        assert "hunter2" not in str(caught.value)


def test_a_parameter_cannot_leave_the_allowed_folders(folder, version):
    outside = folder.parent / "net.pt"
    outside.touch()
    (folder / "link.pt").symlink_to(outside)
    for name in (outside, "../../../net.pt", folder / "link.pt", "nul\0.pt"):
        with pytest.raises(WorkerError, match="--allow-dir"):
            model_file(settings(version, model=name), ".pt")


def test_a_missing_file_is_named(folder, version):
    with pytest.raises(WorkerError, match=r"absent\.pt' was not found"):
        model_file(settings(model=folder / "absent"), ".pt")
    with pytest.raises(WorkerError, match="set the parameter 'model'"):
        model_file(settings(version), ".pt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "layout", ["{}\n{}\n{}\n", "{}\r\n{}\r\n{}", "{}\r{}\r{}\r", "# classes\n\n {} \n\n{}\t\n{}\n\n\n"]
)
def test_labels_read_the_same_however_they_were_saved(tmp_path, encoding, layout):
    (tmp_path / "labels").write_bytes(layout.format(*LABELS).encode(encoding))
    assert read_labels(tmp_path / "labels", 3) == LABELS


@pytest.mark.parametrize(
    "text",
    [
        "2 café\n0 tench\n1 tabby, tabby cat",
        "3. café\n1. tench\n2. tabby, tabby cat",
        "1\ttench\n2\ttabby, tabby cat\n3\tcafé",
        'id,name\n2,café\n1,"tabby, tabby cat"\n0,tench',
        "{0: 'tench',\n 2: \"café\",\n 1: 'tabby, tabby cat'}",
        "café;2\ntench;0\ntabby, tabby cat;1",
    ],
)
def test_numbered_labels_go_by_their_numbers(tmp_path, text):
    (tmp_path / "labels").write_text(text, encoding="utf-8")
    assert read_labels(tmp_path / "labels", 3) == LABELS


@pytest.mark.parametrize(
    "labels",
    [
        ["3 stars", "2 stars", "1 star"],
        ["class 1", "class 0"],
        ["10 cents", "1 euro"],
        ["2", "0", "1"],
        ["0-9", "10-19"],
        ["1.5", "0.5"],
    ],
)
def test_a_number_that_is_part_of_a_label_stays_there(tmp_path, labels):
    (tmp_path / "labels").write_text("\n".join(labels))
    assert read_labels(tmp_path / "labels", len(labels)) == labels


def test_a_label_may_begin_with_a_hash(tmp_path):
    (tmp_path / "labels").write_text("#1 fan\nother\n")
    assert read_labels(tmp_path / "labels", 2) == ["#1 fan", "other"]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"name\na\nb\nc\n", "4 labels but the model has 3"),
        ("a\nb\ncafé".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_labels_that_would_be_misread_are_refused(tmp_path, content, error):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(WorkerError, match=error):
        read_labels(tmp_path / "labels", 3)

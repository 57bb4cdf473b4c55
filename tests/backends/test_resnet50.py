import base64

import cv2
import numpy as np
import pytest
from amdinfer_resnet50.model import ResNet50
from amdinfer_resnet50stream.model import ResNet50Stream

from amdinfer_server.demo import resnet50_labels, sample_photos
from amdinfer_worker import BadInput, WorkerError
from amdinfer_worker.loading.cache import cache_folder
from tests.support.media import bgr_of, photo_video
from tests.support.models import resnet50_onnx
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.resnet50_reference import TOP_3
from tests.support.workers import messages, run, settings, text

PHOTOS = {photo.name: photo for photo in sample_photos()}
STOCK_GRAPH = "${AKS_ROOT}/graph_zoo/graph_tf_resnet_v1_50_u200_u250_amdinfer.json"


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    resnet50_onnx()


@pytest.fixture(scope="module")
def worker(downloaded):
    return ResNet50(settings(aks_graph=STOCK_GRAPH, aks_graph_name="resnet50"))


@pytest.mark.parametrize("name", TOP_3)
def test_pixels_and_files_get_the_reference_classes(worker, name):
    from_pixels = run(worker, image=cv2.imread(str(PHOTOS[name])))["classes"]
    from_file = run(worker, image_text=text(base64.b64encode(PHOTOS[name].read_bytes())))["classes"]
    assert (from_pixels.dtype, from_pixels.shape) == (np.uint32, (5,))
    assert from_pixels[:3].tolist() == from_file[:3].tolist() == [index for index, _, _ in TOP_3[name]]


def test_grey_and_bgra_pixels_are_taken(worker):
    grey = cv2.imread(str(PHOTOS["camera.png"]), cv2.IMREAD_GRAYSCALE)
    assert run(worker, image=grey[..., None])["classes"][0] == 872
    assert run(worker, image=cv2.cvtColor(grey, cv2.COLOR_GRAY2BGRA))["classes"][0] == 872


def test_a_thin_strip_is_not_scaled_whole(worker):
    assert run(worker, image=np.zeros((1, 10**6, 3), np.uint8))["classes"].shape == (5,)


@pytest.mark.parametrize("shape", [(3, 224, 224), (0, 4, 3)])
def test_other_layouts_are_refused(worker, shape):
    with pytest.raises(BadInput, match=r"\[height, width, 3\]"):
        run(worker, image=np.zeros(shape, np.uint8))


def test_loads_that_cannot_work_name_the_way_forward(folder, monkeypatch):
    with pytest.raises(WorkerError, match=r"AKS graph 'mine\.json' cannot run here; export"):
        ResNet50(settings(aks_graph="mine.json"))
    with pytest.raises(WorkerError, match=r"\[1, 3, 224, 224\]"):
        ResNet50(settings(model=write_onnx(folder, DOUBLE)))
    monkeypatch.setenv("AMDINFER_CACHE_DIR", str(folder))
    with pytest.raises(WorkerError, match="amdinfer demo --download-only"):
        ResNet50(settings())


@pytest.mark.parametrize(
    ("variable", "value"), [("XDG_CACHE_HOME", "{}/xdg"), ("AMDINFER_CACHE_DIR", "~/mine")]
)
def test_the_weights_are_found_where_the_demo_puts_them(tmp_path, monkeypatch, variable, value):
    weights = resnet50_onnx()
    monkeypatch.delenv("AMDINFER_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, value.format(tmp_path))
    link = cache_folder() / "models/resnet50/model.onnx"
    link.parent.mkdir(parents=True)
    link.symlink_to(weights)
    assert run(ResNet50(settings()), image=cv2.imread(str(PHOTOS["coffee.png"])))["classes"][0] == 967


def test_a_stream_sends_amdinfers_messages_in_groups_of_four(folder):
    video = photo_video(folder / "clip.avi", [PHOTOS["coffee.png"], PHOTOS["camera.png"]], repeats=3)
    first, *frames = messages(ResNet50Stream(settings()), video, key="k", count=100)
    assert first == {"key": "k", "data": {"img": "15.000000", "labels": [384, 256]}}
    assert [frame["data"]["labels"][0]["label"] for frame in frames] == ["967", "967", "967", "872"]
    last = frames[-1]["data"]
    assert bgr_of(last["img"].partition(",")[2]).shape == (224, 224, 3)
    assert [(each["fill"], each["box"]) for each in last["labels"]] == [
        (True, [0, top, 224, 10]) for top in range(0, 50, 10)
    ]


def test_a_stream_can_send_every_frame_with_names(folder):
    (folder / "names.txt").write_text("\r\n".join(resnet50_labels()), encoding="utf-8-sig")
    worker = ResNet50Stream(settings(labels=folder / "names.txt", batch_size=1))
    _, frame = messages(worker, photo_video(folder / "clip.avi", [PHOTOS["coffee.png"]]))
    assert frame["data"]["labels"][0]["label"] == "espresso"

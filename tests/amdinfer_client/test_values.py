"""What our value classes and helpers do where amdinfer's crash, or have nothing to compare with."""

from pathlib import Path

import cv2
import numpy as np
import pytest

import amdinfer
import shm
from amdinfer import DataType, InferenceRequestInput, pre_post
from tests.support.api_models import tensor


@pytest.fixture
def photo(tmp_path):
    path = tmp_path / "my fötö.png"
    path.write_bytes(cv2.imencode(".png", np.arange(72, dtype=np.uint8).reshape(4, 6, 3))[1])
    return path


def test_a_list_is_cast_and_kept():
    one = InferenceRequestInput(None, [2])
    one.setInt32Data([1.7, -2.7])
    assert one.getInt32Data().tolist() == [1, -2]
    one.setUint64Data([2**64 - 1, 1])
    assert one.getUint64Data().tolist() == [2**64 - 1, 1]


def test_missing_data_is_an_error_and_not_garbage():
    with pytest.raises(amdinfer.InvalidArgumentError, match="has no data"):
        InferenceRequestInput().getUint32Data()
    with pytest.raises(amdinfer.InvalidArgumentError, match="holds 8 bytes"):
        tensor([1, 2], "f").getFp64Data()


def test_a_large_cast_lands_in_shareable_memory():
    one = InferenceRequestInput(None, [100_000], DataType.FP32)
    one.setFp32Data(np.arange(100_000, dtype=np.float64))
    assert shm.is_shared(np.asarray(one)) and one.getFp32Data()[-1] == 99_999


def test_an_image_request_copies_all_but_shareable_arrays():
    ordinary, shareable = np.zeros(4, np.uint8), shm.empty(4, np.uint8)
    shareable[:] = 0
    inputs = amdinfer.ImageInferenceRequest([ordinary, shareable]).getInputs()
    ordinary[:] = shareable[:] = 1
    assert [one.getUint8Data()[0] for one in inputs] == [0, 1]


def test_an_image_request_as_in_0_4(photo):
    metadata = amdinfer.ModelMetadata("m", "p")
    metadata.addInputTensor("pixels", DataType.FP32, [-1, 6])
    (one,) = amdinfer.ImageInferenceRequest(np.ones(6, ">f4"), metadata, True, [1, 6]).getInputs()
    assert (one.name, one.shape, one.getFp32Data().tolist()) == ("pixels", [1, 6], [1] * 6)
    assert amdinfer.ImageInferenceRequest(photo, None, False).getInputs()[0].datatype == DataType.BYTES
    with pytest.raises(amdinfer.InvalidArgumentError, match="2 images"):
        amdinfer.ImageInferenceRequest([photo, photo], metadata)


def test_unreadable_images_are_named(tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(amdinfer.FileReadError, match=r"empty\.jpg"):
        amdinfer.ImageInferenceRequest(tmp_path / "empty.jpg")
    with pytest.raises(FileNotFoundError, match=r"absent\.jpg"):
        amdinfer.ImageInferenceRequest(tmp_path / "absent.jpg")


def test_parameters():
    parameters = amdinfer.ParameterMap(["a", "path"], [1, Path("x/y")])
    parameters.put("a", 2)
    assert dict(parameters) == {"a": 2, "path": "x/y"}
    with pytest.raises(TypeError):
        parameters.put("a", None)
    with pytest.raises(amdinfer.InvalidArgumentError, match="64 bits"):
        parameters.put("a", 2**63)
    with pytest.raises(amdinfer.InvalidArgumentError, match="1 keys but 0 values"):
        amdinfer.ParameterMap(["a"], [])


@pytest.mark.parametrize("code", [21, cv2.CV_32FC3])
def test_preprocessing_takes_the_type_codes_of_every_opencv(photo, code):
    options = pre_post.ImagePreprocessOptionsFp16()
    options.resize = False
    options.convert_type, options.type, options.convert_scale = True, code, 0.5
    options.normalize, options.mean, options.std = True, [1, 1, 1], [2, 2, 2]
    rows = pre_post.imagePreprocessFp16([photo], options)
    np.testing.assert_array_equal(rows, np.arange(-2, 70, dtype=np.float16)[None], strict=True)


@pytest.mark.parametrize(
    "fields", [{"channels": 1}, {"mean": [0]}, {"height": 0}, {"convert_color": True, "color_code": 6}]
)
def test_unusable_options_are_refused(photo, fields):
    with pytest.raises(amdinfer.InvalidArgumentError):
        pre_post.imagePreprocessFloat([photo], pre_post.ImagePreprocessOptionsFloat(**fields))


def test_postprocessing_refuses_more_classes_than_there_are():
    assert pre_post.resnet50PostprocessFp16(tensor([1, 3, 2], "e"), 3) == [1, 2, 0]
    with pytest.raises(amdinfer.InvalidArgumentError):
        pre_post.resnet50PostprocessFp32(tensor([1, 3, 2], "f"), 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("folder", ["external/artifacts", "tests/assets"])
def test_the_asset_list_as_people_save_it(tmp_path, monkeypatch, encoding, folder):
    monkeypatch.setenv("AMDINFER_ROOT", str(tmp_path))
    with pytest.raises(amdinfer.FileNotFoundError):
        amdinfer.testing.getPathToAsset("dog")
    (tmp_path / folder).mkdir(parents=True)
    lines = "dog_2:two.jpg\r\n\r\n# cat: none\r\ndog : my dög:1.jpg \r\n"
    (tmp_path / folder / "artifacts.txt").write_bytes(lines.encode(encoding))
    assert amdinfer.testing.getPathToAsset("dog") == f"{tmp_path}/my dög:1.jpg"
    assert amdinfer.testing.getPathToAsset("dog_") == f"{tmp_path}/two.jpg"
    with pytest.raises(amdinfer.InvalidArgumentError):
        amdinfer.testing.getPathToAsset("cat")

"""What the command settles before it reaches a server."""

import subprocess
import sys

import pytest

from amdinfer_client._routing import choosing
from amdinfer_server.cli import arguments
from amdinfer_server.inputs import images
from tests.support.triton import free_port


@pytest.mark.parametrize(
    "text", ["N,3,224", "[-1, 3, 224]", "(batch, 3, 224)", "max1,3,224", "Nx3x224", "Bx3x224", "batchx3x224"]
)
def test_shapes_as_people_type_them(text):
    assert arguments.shape(text) == (-1, 3, 224)


def test_an_x_parts_letters_but_not_a_word():
    assert arguments.shape("NxCxHxW") == (-1, -1, -1, -1)
    assert arguments.shape("boxes") == arguments.shape("maxLength") == (-1,)


def test_a_parameter_is_a_number_only_if_written_as_one():
    pairs = [("a", "7"), ("b", "007"), ("c", "1.10"), ("d", "0.5"), ("e", "True"), ("f", '"7"')]
    assert list(arguments.request_parameters(pairs).values()) == [7, "007", "1.10", 0.5, True, "7"]


def test_the_choices_are_those_of_the_code_behind_them():
    assert ("auto", *arguments.TRANSPORTS) == choosing.TRANSPORTS
    assert tuple(images.SCALES) == arguments.PIXEL_SCALES


def test_help_does_not_wait_for_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "amdinfer_server.cli", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "amdinfer_server.cli.arguments" in imported and "numpy" not in imported


@pytest.mark.parametrize("file", ["absent.pem", "junk.pem"])
def test_a_bad_tls_file_is_a_bad_argument(amdinfer, tmp_path, file):
    (tmp_path / "junk.pem").write_text("no certificate")
    refused = amdinfer("models", "--server", f"127.0.0.1:{free_port()}", "--ca-file", file)
    assert refused.status == 2 and file in refused.err


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("aiohttp", "gateway", "gateway"),
        ("matplotlib", "bench m --plot a.png", "plot"),
        ("huggingface_hub", "add a/b", "hub"),
    ],
)
def test_a_missing_extra_is_named(amdinfer, monkeypatch, module, words, extra):
    monkeypatch.setitem(sys.modules, module, None)
    failed = amdinfer(*words.split())
    assert failed.status == 1 and f"pip install 'amdinfer-triton[{extra}]'" in failed.err

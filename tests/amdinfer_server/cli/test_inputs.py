"""Files as people save them, read for a declared tensor with no server."""

import io
import json
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from amdinfer_client._routing.signature import Signature
from amdinfer_server.demo import preprocess, sample_photos
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs.json_text import MAX_JSON_BYTES, parse_json
from amdinfer_server.inputs.labels import read_labels
from amdinfer_server.inputs.request import Requests
from shm.tensors.spec import Tensor

X = Tensor("x", "float32", [-1, 2])
IDS = Tensor("ids", "int64", [-1, -1])
ROWS = [[1, 2.5], [3, 4]]


@pytest.fixture(autouse=True)
def in_an_awkward_folder(tmp_path, monkeypatch):
    (tmp_path / "mes données").mkdir()
    monkeypatch.chdir(tmp_path / "mes données")


def read(inputs, *words, **options):
    signature = Signature("m", "", {})
    signature.inputs = inputs
    requests = Requests(signature, words, **options)
    (group,) = requests.groups
    return requests.read(group)


def saved(content, name="une entrée=1.JSON"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def npy(array, save=np.save, **options):
    file = io.BytesIO()
    save(file, array, **options)
    return file.getvalue()


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def huge_npy():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 2)}
    )
    return file.getvalue()


SAME_ROWS = {
    "plain": json.dumps(ROWS),
    "bom-crlf": "\ufeff\r\n[\r\n[1, 2.5],\r\n\r\n[3, 4]\r\n]\r\n",
    "utf-16": json.dumps(ROWS).encode("utf-16"),
    "comments": '// "rows"\n[[1, 2.5], /* a, ] */ [3, 4,], # last\n]',
    "flat": "[1, 2.5, 3, 4]",
    "named": json.dumps({"x": ROWS}),
    "other-case": json.dumps({"X": ROWS}),
    "v2": json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2, 2], "data": [1, 2.5, 3, 4]}]}
    ),
    "float64": npy(np.array(ROWS)),
    "big-endian": npy(np.array(ROWS, ">f4")),
    "fortran": npy(np.asfortranarray(np.float32(ROWS))),
    "npz": npz(x=np.array(ROWS)),
    "unnamed-npz": npy(np.array(ROWS), np.savez),
}


@pytest.mark.parametrize("form", SAME_ROWS)
def test_every_form_reads_the_same(form):
    x = read((X,), saved(SAME_ROWS[form]))["x"]
    assert x.dtype == np.float32 and x.tolist() == ROWS


REFUSED = {
    "line 3, column 1": "[[1, 2],\n // fine\n'three']",
    "line 2": "[1, 2]\n[3, 4]",
    "is empty": "\r\n",
    "rows differ in length": "[[1, 2], [3]]",
    "null, text": '[["1", "2"]]',
    "more than real numbers": "[[1, null]]",
    "float32 cannot hold 1e\\+300": "[[1, 1e300]]",
    "'x' twice": '{"x": [1, 2], "x": [3, 4]}',
    "no input 'z'; 'm' takes 'x' float32": '{"z": [1, 2]}',
    "shape \\[2, 3\\]": "[[1, 2, 3], [4, 5, 6]]",
    "fills its": '{"inputs": [{"name": "x", "shape": [2, 2], "data": [1]}]}',
    "nested too deeply": "[" * 200_000,
    "not UTF-8": '{"é": 1}'.encode("latin-1"),
    "cut short": npy(np.array(ROWS))[:-3],
    "cut short or damaged": npz(x=np.array(ROWS))[:-30],
    "there is memory for": huge_npy(),
    "real numbers": npy(np.array(ROWS, complex)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_named_with_its_cause(message):
    with pytest.raises(InvalidRequest, match=f"(?s)entrée.*{message}"):
        read((X,), saved(REFUSED[message]))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    "content",
    [pickle.dumps(Trap()), pickle.dumps(Trap(), 0), npy(np.array([Trap()])), npz(x=np.array([Trap()]))],
    ids=["pickle", "text-pickle", "npy", "npz"],
)
def test_nothing_is_ever_unpickled(content):
    with pytest.raises(InvalidRequest, match=r"never loaded|not in NumPy's format"):
        read((X,), saved(content, "x.npy"))
    assert not os.path.exists("unpickled")


@pytest.mark.filterwarnings("ignore")  # NumPy warns of some headers that it can still read.
@pytest.mark.parametrize("form", ["npz", "float64"])
def test_damage_to_any_byte_is_never_a_traceback(form):
    content, refused = SAME_ROWS[form], 0
    for place, byte in enumerate(content):
        try:
            read((X,), saved(content[:place] + bytes([byte ^ 0x61]) + content[place + 1 :]))
        except InvalidRequest:
            refused += 1
    assert refused > len(content) // 2


def test_json_has_a_size_limit():
    with open("big.json", "wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(InvalidRequest, match=r"use a \.npy file"):
        read((X,), "big.json")


def test_integers_keep_their_values():
    assert read((IDS,), f"[{2**62 + 1}, 7]")["ids"].tolist() == [[2**62 + 1, 7]]
    assert read((IDS,), f"[{2**62 + 1}, 7.0]")["ids"].tolist() == [[2**62 + 1, 7]]
    assert read((Tensor("n", "uint64", [-1]),), f"[{2**63 + 1}, 7]")["n"].tolist() == [2**63 + 1, 7]


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("[1.5]", "int64"),
        ("[NaN]", "int64"),
        (f"[{2**63}, 7]", "int64"),
        ("[-1]", "uint8"),
        ("[256]", "uint8"),
        ("[256.0]", "uint8"),
        ("[2]", "bool"),
    ],
)
def test_a_number_that_the_type_cannot_hold_is_refused(text, dtype):
    with pytest.raises(InvalidRequest, match=f"{dtype} cannot hold"):
        read((Tensor("n", dtype, [-1]),), text)


def test_several_inputs_go_by_position_or_name():
    for words in (["[1, 2]", "[7]"], ["IDS=[7]", "[1, 2]"], ['{"ids": [7]}', "x=[1, 2]"]):
        assert {name: a.tolist() for name, a in read((X, IDS), *words).items()} == {
            "x": [[1, 2]],
            "ids": [[7]],
        }
    with pytest.raises(InvalidRequest, match="no input is left"):
        read((X, IDS), "[1, 2]", "[7]", "[8]")
    with pytest.raises(InvalidRequest, match="given twice"):
        read((X, IDS), "x=[1, 2]", "x=[3, 4]")


def test_text_stays_text():
    text = (Tensor("text", "uint8", [-1]),)
    for words in ["[1] $(é)", "a=b", "rtsp://camera/live?id=7", "12"]:
        assert read(text, words)["text"].tobytes().decode() == words
        assert read(text, f"text={words}")["text"].tobytes().decode() == words
    assert read(text, "@" + saved('{"text": "é"}'))["text"].tobytes().decode() == "é"


json_values = st.recursive(
    st.integers(-9, 9) | st.text('a"\\/#*,]} \né', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('/#"a', max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@given(json_values, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_comments_never_change_a_value(value, encoding):
    text = f'/* " */ [{json.dumps(value, indent=1, ensure_ascii=False)},] // "'.replace("\n", " # ]\r\n")
    assert parse_json(text.encode(encoding), "file") == [value]


@given(st.binary(max_size=30) | st.text('[]{}",:/*#\\1e- \n', max_size=30).map(str.encode))
def test_any_bytes_parse_or_are_refused(content):
    try:
        parse_json(content, "that file")
    except InvalidRequest as error:
        assert str(error).startswith("that file")


def pixels_of(image, dims, name="une photo é.PNG", dtype="uint8", save=None, **options):
    image.save(name, **(save or {}))
    return read((Tensor("image", dtype, dims),), name, **options)["image"]


def test_an_image_takes_the_declared_layout():
    rgb = np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3)
    image = Image.fromarray(rgb)
    assert (pixels_of(image, [-1, -1, -1]) == rgb).all()
    assert (pixels_of(image, [-1, 6, 8, 3], bgr=True) == rgb[None, ..., ::-1]).all()
    assert (pixels_of(image, [1, 3, -1, -1]) == rgb.transpose(2, 0, 1)[None]).all()
    assert pixels_of(image, [-1, 3, 12, -1]).shape == (1, 3, 12, 16)
    for dims, shape in [([-1, 1, 6, 8], (1, 1, 6, 8)), ([-1, 6, 8], (1, 6, 8)), ([6, 8], (6, 8))]:
        assert np.array_equal(pixels_of(image, dims), np.asarray(image.convert("L")).reshape(shape))
    for scale, expected in [("unit", rgb / 255), ("signed", rgb / 127.5 - 1), ("raw", rgb)]:
        assert np.allclose(pixels_of(image, [6, 8, 3], dtype="float32", pixels=scale), expected, atol=1e-6)
    with pytest.raises(InvalidRequest, match="no height, width"):
        pixels_of(image, [-1, 4])
    with pytest.raises(InvalidRequest, match="--pixels unit cannot make"):
        pixels_of(image, [6, 8, 3], pixels="unit")


def test_imagenet_is_assumed_aloud_and_agrees_with_the_demo(caplog):
    photo = sample_photos()[0]
    ours = read((Tensor("image", "float32", [-1, 3, 224, 224]),), str(photo))["image"]
    assert np.abs(ours[0] - preprocess(photo)).mean() < 0.06
    assert "assuming --pixels imagenet" in caplog.text


def test_an_image_reads_as_a_viewer_shows_it():
    red = Image.new("RGB", (8, 6), "red")
    turned = Image.Exif()
    turned[0x0112] = 6
    assert pixels_of(red, [-1, -1, 3], "phone.JPG", save={"exif": turned}).shape == (8, 6, 3)
    assert pixels_of(red.convert("P"), [-1, -1, 3], "no suffix", save={"format": "GIF"})[0, 0, 0] == 255
    assert np.allclose(pixels_of(red.convert("CMYK"), [-1, -1, 3], "print.jpeg")[0, 0], [255, 0, 0], atol=2)
    assert (pixels_of(Image.new("RGBA", (8, 6)), [-1, -1, 3]) == 255).all()
    assert (pixels_of(Image.fromarray(np.full((6, 8), 0x8000, np.uint16)), [-1, -1, 3]) == 128).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    name = saved(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""), "big.png")
    with pytest.raises(InvalidRequest, match="the limit is 67108864 pixels"):
        read((Tensor("image", "uint8", [-1, -1, 3]),), name)


def test_a_damaged_image_or_a_folder_is_named():
    image = (Tensor("image", "uint8", [-1, -1, 3]),)
    with pytest.raises(InvalidRequest, match=r"cannot read cut\.png"):
        read(image, saved(sample_photos()[0].read_bytes()[:9000], "cut.png"))
    with pytest.raises(InvalidRequest, match="is a folder"):
        read(image, ".")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "\ufeff# animals\r\n\r\nchat noir \r\n猫\r\n\r\n"),
        ("LABELS.TXT", "chat noir\n猫".encode("utf-16")),
        ("labels.JSON", '\ufeff["chat noir", "猫",]'),
        ("config.json", '{"id2label": {"1": "猫", "0": "chat noir"}}'),
        ("keras.json", '{"0": ["n01", "chat noir"], "1": ["n02", "猫"]}'),
    ],
)
def test_label_files(name, content):
    file = Path(saved(content, name))
    assert read_labels(file, [7, 2]) == ["chat noir", "猫"]
    with pytest.raises(InvalidRequest, match="has 2 labels but the model has 5 classes"):
        read_labels(file, [5])

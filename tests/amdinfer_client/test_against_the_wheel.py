"""Each probe runs once on our classes and once on those of the real amdinfer wheels."""

import json
import os
import subprocess
import sys
from collections import ChainMap

import cv2
import numpy as np
import pytest

import amdinfer
from tests.support import surface
from tests.support.amdinfer_wheel import run_with_wheel
from tests.support.triton import CHECKOUT

# A probe is statements, then an expression. Its outcome is that value, or the names of the error's classes.
RUNNER = """
import json, os, pickle, sys
import numpy as np
import amdinfer
from amdinfer import *
T, V = DataType, DataType.Value
Parameters = getattr(amdinfer, "RequestParameters", None) or ParameterMap
photo, grey, broken, missing = (f"{sys.argv[2]}/{name}.png" for name in ("photo", "grey", "broken", "no"))

def tensor(kind="Uint32", data=(1, 2, 3), **fields):
    made = InferenceRequestInput()
    held.append(np.array(data, kind.lower().replace("fp", "float")))
    getattr(made, f"set{kind}Data")(held[-1])
    for name, value in {"shape": [len(data)], "datatype": T(kind), **fields}.items():
        setattr(made, name, value)
    return made

def options(kind, **fields):
    made = getattr(pre_post, f"ImagePreprocessOptions{kind}")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made

def plain(value):
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tolist()]
    if isinstance(value, InferenceRequestInput):
        return [value.name, value.shape, str(value.datatype), dict(value.parameters), value.getSize()]
    return sorted(value) if isinstance(value, set) else type(value).__name__

outcomes = {}
for probe in json.loads(sys.argv[1]):
    held = []
    scope = {**globals(), "t": InferenceRequestInput(), "r": InferenceRequest(), "p": Parameters()}
    statements, _, expression = probe.rpartition(";")
    try:
        exec(statements, scope)
        outcomes[probe] = {"value": json.dumps(eval(expression.strip(), scope), default=plain)}
    except Exception as error:
        outcomes[probe] = {"error": [kind.__name__ for kind in type(error).__mro__]}
print(json.dumps(outcomes))
"""

NUMBERS = ["Uint8", "Uint16", "Uint32", "Uint64", "Int8", "Int16", "Int32", "Int64", "Fp32", "Fp64"]
MEMBERS = [name.upper() for name in NUMBERS] + ["BOOL", "FP16", "FLOAT32", "FLOAT64", "STRING"]
NORMALIZE = "height=6, width=4, normalize=True, mean=[123, 107, 104], std=[1, 2, 3]"

SAME = [
    *(f"d = T.{name}; d.str(), str(d), d.size(), int(V.{name}), V.{name}.name" for name in MEMBERS),
    *(
        f"str(T({name!r}))"
        for name in ["FP32", "Fp32", "Uint8", "String", "Bool", "fp32", "FLOAT32", "Float32", "nonsense"]
    ),
    *(f"T({argument})" for argument in ("3", "T.FP32", "1.5")),
    "str(T(V.INT16)), V(3).name, V.FP32.value, repr(V.FP32), str(V.FP32)",
    "T.FP32 == T.FLOAT32, T.FP32 != T.FP64, T.FP32 == V.FP32, T.FP32 == 'FP32', T.FP32 == 10",
    "T().size()",
    "T().str()",
    "t",
    "t.shape = (2, 3); t",
    "t.shape = np.array([2, 0]); t",
    "t.shape = [2]; t.shape.append(5); t.shape",
    *(
        f"t.{field}; t"
        for field in ("shape = [-1]", "shape = [1.0]", "shape = 3", "shape = '12'", "name = 1")
    ),
    *(f"t.{field}; t" for field in ("datatype = 'FP32'", "datatype = V.INT8", "parameters = {}", "typo = 1")),
    "t.name = b'bytes'; t.name",
    "t.parameters.put('a', 1); t",
    "t.parameters = p; p.put('late', 1); t",
    *(f"tensor({kind!r}, [0, 1, 127]).get{kind}Data()" for kind in NUMBERS),
    "tensor('Uint64', [2**64 - 1]).getUint64Data(), tensor('Int64', [-2**63]).getInt64Data()",
    "a = np.ones(4, 'f'); t.setFp32Data(a); t",
    "a = np.ones((2, 2), 'f'); t.setFp32Data(a); t.shape = [2, 2]; a[1, 0] = 7; t.getFp32Data()",
    "x = tensor(); x.getUint32Data()[0] = 9; x.getUint32Data()",
    "tensor(shape=[2]).getUint32Data()",
    "tensor('Fp32', [1.0, -2.0]).getInt32Data(), tensor('Uint32', [258, 0]).getUint8Data()",
    "t.setFp32Data('text'); t",
    "s = 'h\\xe9\\0'; t.setStringData(s); t.shape = [4]; t.getStringData()",
    "t.setStringData(b'\\xff\\0\\0'); t.shape = [3]; t.getStringData()",
    "t.setStringData(5); t",
    "r.id, r.parameters, r.getInputs(), r.getOutputs(), r.getInputSize()",
    "r.parameters = p; p.put('late', 1); dict(r.parameters)",
    "r.parameters = {}; r.id",
    "r.id = 5; r.id",
    "r.typo = 5; r.id",
    "r.addInputTensor(t); t.name = 'b'; t.shape = [7]; r.addInputTensor(t); r.getInputs(), r.getInputSize()",
    "r.addInputTensor(t); t.parameters.put('late', 1); r.getInputs()",
    "r.addInputTensor(t); r.getInputs()[0].name = 'live'; r.getInputs().clear(); r.getInputs()",
    "r.addInputTensor(np.ones(1)); r.id",
    "o = InferenceRequestOutput(); o.name, o.data, dict(o.parameters)",
    "o = InferenceRequestOutput(); o.name = 'a'; r.addOutputTensor(o); o.name = 'b'; r.getOutputs()[0].name",
    "x = InferenceResponse(); x.id, x.model, x.isError(), x.getError(), x.getOutputs(), "
    "dict(x.getParameters())",
    "x = InferenceResponse('bad'); x.isError(), x.getError(), x.getParameters()",
    "InferenceResponse('').isError()",
    "x = InferenceResponse(); x.id = 'i'; x.model = 'm'; x.addOutput(tensor()); "
    "x.id, x.model, x.getOutputs()",
    "p.put('d', True); p.put('c', 1); p.put('b', 1.0); p.put('a', '1'); p.put('e', b'x'); list(p), len(p)",
    "p.put('i', np.int64(-3)); p.put('f', np.float64(0.5)); p.getInt('i'), p.getFloat('f')",
    "p.put('a', 1); p.put('a', 2); p.getInt('a'), p.size(), p.empty(), bool(p), p.has('a'), p.has('b')",
    "p.put('a', 1); p.erase('a'); p.erase('b'); p.empty(), bool(p), p == RequestParameters()",
    "p.put('a', True); p.put('s', 'x'); p.getBool('a'), p.getString('s')",
    "p.put('a', [1]); p",
    "p.put(1, 1); p",
    "p.getInt('absent')",
    "p.put('a', 1); p.getFloat('a')",
    "p.put('a', True); p.getInt('a')",
    "p.put('a', 1); p['a']",
    "m = ModelMetadata('n', 'p'); m.addInputTensor('x', T.FP32, [-1]); m.name, m.getPlatform(), m.isReady()",
    "m = ModelMetadata('n', 'p'); m.addOutputTensor(name='y', datatype=T.INT8, shape=[1]); m.setReady(True); "
    "m.isReady()",
    "m = ModelMetadataTensor('x', T.FP32, [2, 3]); m.getName(), str(m.getDataType()), m.getShape()",
    "m = ServerMetadata(); m.extensions = {'a'}; m.name, m.version, m.extensions",
    "Client()",
    "ImageInferenceRequest([np.ones((2, 3), 'f'), np.ones(2, 'b')], False).getInputs()",
    "ImageInferenceRequest(photo).getInputs(), ImageInferenceRequest(grey, asTensor=True).getInputs()",
    "ImageInferenceRequest([photo], False).getInputs()",
    "x = ImageInferenceRequest(photo, False); x.getInputs()[0].getStringData()",
    "ImageInferenceRequest(missing, False)",
    "ImageInferenceRequest(7)",
    "r.addInputTensor(tensor('Fp32', [0.5, 2], name='x')); inference_request_to_dict(r)",
    "p.put('k', 1); r.id = 'i'; r.parameters = p; r.addInputTensor(tensor(parameters=p)); "
    "o = InferenceRequestOutput(); o.parameters = p; r.addOutputTensor(o); inference_request_to_dict(r)",
    "t.setStringData(b'a\\xff'); t.shape = [2]; t.datatype = T.STRING; r.addInputTensor(t); "
    "inference_request_to_dict(r)",
    "o = options('Float'); o.height, o.width, o.channels, int(o.order), o.convert_color, o.convert_type, "
    "o.normalize, o.assign, o.color_code, o.type, o.convert_scale, o.mean == o.std == [0, 0, 0]",
    "options('Float', typo=1)",
    "pre_post.imagePreprocessFloat([photo, grey], options('Float', height=2, width=3))",
    "pre_post.imagePreprocessFloat([photo], options('Float', height=6, width=4, assign=True, "
    "convert_color=True, color_code=4, order=pre_post.ImageOrder.NCHW))",
    f"pre_post.imagePreprocessInt8([photo, grey], options('Int8', {NORMALIZE}))",
    f"pre_post.imagePreprocessInt8([photo], options('Int8', {NORMALIZE}, order=pre_post.ImageOrder.NCHW))",
    f"pre_post.imagePreprocessFloat(paths=[photo], options=options('Float', {NORMALIZE}, convert_type=True, "
    "type=21, convert_scale=1 / 255, convert_color=True, color_code=4, order=pre_post.ImageOrder.NCHW))",
    "pre_post.imagePreprocessFloat([broken], options('Float'))",
    "pre_post.imagePreprocessFloat([missing], options('Float'))",
    "pre_post.resnet50PostprocessFloat(tensor('Fp32', [0.5, 3, -1, 3, 2]), 4)",
    "pre_post.resnet50PostprocessInt8(output=tensor('Int8', [5, -9, 5, 6]), k=3)",
    "os.environ.pop('AMDINFER_ROOT', 0); testing.getPathToAsset('x')",
    "os.environ['AMDINFER_ROOT'] = sys.argv[2]; testing.getPathToAsset('asset_dog')",
]

# What amdinfer does here is a defect, or an error where we can simply do what was meant.
DIFFERENT = {
    "repr(T.FP32)": "DataType(FP32)",
    "len({T.FP32, T.FLOAT32})": 1,
    "str(T('BYTES'))": "BYTES",
    "a = np.int32([[0, 1], [2, 3]]); t.setInt32Data(a.T); t.shape = [2]; t.getInt32Data().tolist()": [0, 2],
    "t.setFp16Data(np.array([1.5], 'e')); t.getFp16Data().tolist()": [1.5],
    "p.put('a', 2**31); p.put('b', np.float32(0.5)); dict(p)": {"a": 2**31, "b": 0.5},
    "p.put('a', 1); 'a' in p": True,
    "x = InferenceResponse(); x.setContext({'a': 'b'}); x.getContext()": {"a": "b"},
    "r.addInputTensor(tensor()); pickle.loads(pickle.dumps(r)).getInputs()[0].shape": [3],
    "str(ImageInferenceRequest(np.ones(1, 'e')).getInputs()[0].datatype)": "FP16",
    "inference_request_to_dict(ImageInferenceRequest(np.ones(1, bool)))['inputs'][0]['data']": [True],
    "issubclass(ConnectionError, BadStatus), issubclass(BadStatus, RuntimeError)": [True, True],
}


SAME_IN_0_4 = [
    "d = T.BYTES; d.str(), str(d), d.size(), int(V.BYTES), T('Bytes').size(), T('BYTES') == d == V.BYTES",
    "t.datatype = T.BYTES; t.shape = [2]; r.addInputTensor(t); r.getInputs(), t.datatype.size()",
    "m = ParameterMap(['a', 'b'], [1, 'x']); m.put('a', 2.5); list(m)",
    "ParameterMap(['a'], [])",
    "x = InferenceTensor(Tensor('n', [2, -1], T.INT8)); x.name, x.shape, str(x.datatype), dict(x.parameters)",
    "InferenceTensor(tensor=Tensor(name='n', shape=[2], dataType=T.BYTES)).datatype.str()",
    "InferenceTensor('n')",
    "InferenceTensor(tensor='n')",
    "InferenceRequestInput(tensor=Tensor('n', [2], T.FP16))",
    "InferenceRequestInput(Tensor('m', [1], T.BOOL))",
    "InferenceRequestInput(None, [2], data_type=T.INT8)",
    "m = ModelMetadata('n', 'p'); m.addInputTensor('x', [2, 3], T.FP32); "
    "m.addOutputTensor('y', [1], T.INT8); [(x.name, x.shape, str(x.datatype)) for x in m.getInputs()]",
    "m = ModelMetadata('n', 'p'); m.addInputTensor('x', [-1], T.BYTES); "
    "ImageInferenceRequest(photo, m, False).getInputs()",
    "ImageInferenceRequest(np.ones(6, 'e'), None, True, [2, 3]).getInputs()",
    "stringToArray('abc')",
    "loadEnsemble(HttpClient('http://127.0.0.1:1'), ['a', 'b'], [ParameterMap()])",
]
SAME_WHEN_0_4_IS_CHOSEN = [
    "r.parameters.empty(), type(r.parameters).__name__",
    "m = t.parameters; m.put('a', 1); m.put('a', 2); dict(m)",
    "inference_request_to_dict(ImageInferenceRequest(photo, None, False))",
]


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 3), np.uint8)
    cv2.imwrite(str(folder / "photo.png"), pixels)
    cv2.imwrite(str(folder / "grey.png"), pixels[..., 0])
    (folder / "broken.png").write_text("not an image")
    (folder / "external/artifacts").mkdir(parents=True)
    (folder / "external/artifacts/artifacts.txt").write_text("asset_cat:a/cat.jpg\nasset_dog:b/dog.jpg\n")
    return folder


def both_sides(probes, assets, release, **variables):
    arguments = (json.dumps(probes), os.fspath(assets))
    command = [sys.executable, "-c", RUNNER, *arguments]
    ours = subprocess.check_output(command, cwd=CHECKOUT, env=os.environ | variables)
    return run_with_wheel(RUNNER, *arguments, release=release), json.loads(ours)


@pytest.fixture(scope="module")
def outcomes(assets):
    runs = [
        both_sides([*SAME, *DIFFERENT], assets, "0.3.0"),
        both_sides(SAME_IN_0_4, assets, "0.4.0"),
        both_sides(SAME_WHEN_0_4_IS_CHOSEN, assets, "0.4.0", AMDINFER_API_VERSION="0.4"),
    ]
    return [dict(ChainMap(*side)) for side in zip(*runs, strict=True)]


@pytest.mark.parametrize("probe", SAME + SAME_IN_0_4 + SAME_WHEN_0_4_IS_CHOSEN)
def test_we_behave_as_the_wheel_does(outcomes, probe):
    real, ours = (side[probe] for side in outcomes)
    assert "NameError" not in real.get("error", ()) and "SyntaxError" not in real.get("error", ())
    if "error" in real:
        assert real["error"][0] in ours.get("error", ()), "a script's `except` would miss our error"
    else:
        assert ours == real


@pytest.mark.parametrize("probe", DIFFERENT)
def test_defects_are_not_copied(outcomes, probe):
    real, ours = (side[probe] for side in outcomes)
    assert ours == {"value": json.dumps(DIFFERENT[probe])}
    assert real != ours


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_we_have_every_name_and_take_every_call_of_the_wheel(release):
    described = run_with_wheel(surface.DESCRIBE, release=release)
    assert len(described) > 200
    described.pop("flags", None)  # A variable that its __init__.py left behind.
    assert list(surface.differences(amdinfer, described)) == []


def test_propagate_keeps_the_id_and_the_requested_outputs():
    request = amdinfer.ImageInferenceRequest(np.ones(1))
    request.id, request.parameters = "mine", amdinfer.ParameterMap(["a"], [1])
    request.addOutputTensor(amdinfer.InferenceRequestOutput())
    following = request.propagate()
    following.getOutputs()[0].name = "changed"
    assert (following.id, following.getInputs(), following.parameters) == ("mine", [], None)
    assert [output.name for output in request.getOutputs()] == [""]


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.setenv("AMDINFER_API_VERSION", "5")
    with pytest.raises(
        amdinfer.InvalidArgumentError, match=r"AMDINFER_API_VERSION is '5'; set it to 0\.3 or 0\.4"
    ):
        dict(amdinfer.InferenceRequest().parameters)

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import model_runtime as mr
from model_runtime import popef

AXES = st.one_of(st.integers(0, 2**62), st.from_regex(r"[a-zé批 ]{1,6}", fullmatch=True), st.none())
TENSORS = st.tuples(st.text(min_size=1), st.sampled_from(popef.DataType), st.lists(AXES, max_size=5))


@settings(max_examples=40)
@given(st.lists(TENSORS, min_size=2, max_size=5, unique_by=lambda tensor: tensor[0]))
def test_reads_what_onnx_writes(tensors):
    values = [helper.make_tensor_value_info(name, kind.value, axes) for name, kind, axes in tensors]
    graph = helper.make_graph([], "g", values[1:], values[:1])
    model = popef.Model(helper.make_model(graph).SerializeToString())
    assert [(spec.name, spec.dtype, list(spec.shape)) for spec in (*model.outputs, *model.inputs)] == [
        (name, helper.tensor_dtype_to_np_dtype(kind.value), [-1 if axis is None else axis for axis in axes])
        for name, kind, axes in tensors
    ]


def test_every_cut_before_the_end_of_the_graph_is_refused(scale):
    graph = onnx.load_from_string(scale).graph.SerializeToString()
    for length in range(scale.index(graph) + len(graph)):
        with pytest.raises(mr.ModelFileError, match="not an ONNX model"):
            popef.Model(scale[:length])


def test_a_damaged_byte_raises_only_our_error(scale):
    refused = 0
    for position in range(len(scale)):
        for value in (0, 0x7F, 0xFF):
            try:
                popef.Model(scale[:position] + bytes([value]) + scale[position + 1 :])
            except mr.ModelFileError:
                refused += 1
    assert refused > len(scale)


def test_anchors(scale):
    metadata = popef.Model(scale).metadata
    flow = metadata.programFlow()
    assert [(a.name(), a.isInput(), a.programs(), a.tensorInfo().shape()) for a in metadata.anchors()] == [
        ("x", True, flow.main(), [1, 2]),
        ("factor", True, flow.load(), []),
        ("y", False, flow.main(), [1, 2]),
    ]
    info = metadata.anchors()[0].tensorInfo()
    assert (popef.popefTypeToNumpyDType(info.dataType()), info.sizeInBytes()) == (np.float32, 8)


def test_old_files_list_weights_as_inputs_that_cannot_be_replaced(build):
    model = popef.Model(build("(float[2] x, float w) => (float[2] y) <float w = {2}> { y = Mul(x, w) }", 3))
    assert ([spec.name for spec in model.inputs], model.weights) == (["x"], ())


def test_an_undeclared_output_is_inferred(negate):
    proto = onnx.load_from_string(negate)
    proto.graph.output[0].ClearField("type")
    assert popef.Model(proto.SerializeToString()).outputs == (
        popef.TensorSpec("y", popef.DataType.F32, ("n", 2)),
    )


def test_axis_sizes_fix_the_shapes(negate):
    runner = mr.ModelRunner(popef.Model(negate, axis_sizes={"n": 3}))
    assert [(each.shape, each.size_in_bytes) for each in runner.getExecuteOutputs()] == [([3, 2], 24)]
    with pytest.raises(mr.InvalidTensorError, match=r"\[3, 2\].*\[1, 2\]"):
        runner.execute({"x": np.ones((1, 2), np.float32)})
    with pytest.raises(ValueError, match=r"'batch'.*\['n'\]"):
        popef.Model(negate, axis_sizes={"batch": 3})


def test_every_way_to_name_a_model_with_external_data(build, tmp_path):
    proto = onnx.load_from_string(build("(float[2] x) => (float[2] y) { y = Add(x, w) }"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    path, data = tmp_path / "my modèle" / "Net.ONNX", tmp_path / "my modèle" / "net.data"
    path.parent.mkdir()
    onnx.save(proto, path, "protobuf", save_as_external_data=True, location=data.name, size_threshold=0)
    reader = popef.Reader()
    reader.parseFile(str(path))
    built = popef.ModelBuilder(reader).createModel()
    for source in (path, str(path), mr.PopefPaths(str(path)), mr.PopefPaths([data, path]), built):
        assert mr.ModelRunner(source).execute({"x": np.float32([10, 20])})["y"].tolist() == [11, 22]
    assert "Net.ONNX" in repr(mr.ModelRunner(popef_path=str(path)))

    with pytest.raises(mr.ModelFileError, match="not a data file"):
        popef.Model([path, tmp_path / "weights.popef"])
    data.unlink()
    with pytest.raises(mr.ModelFileError, match=r"net\.data', which is missing"):
        popef.Model(path)


@pytest.mark.parametrize(
    "name, content, advice",
    [
        ("model.popef", b"\x00\x01" * 50, "compiled for an IPU.*Pass the ONNX file"),
        ("MODEL.POPEF", None, "Pass the ONNX file"),
        ("model.onnx", None, "No such file"),
        ("model.onnx", b"", "cut short"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_wrong_file_says_how_to_proceed(tmp_path, name, content, advice):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    for opener in (mr.ModelRunner, mr.Session):
        with pytest.raises(mr.ModelFileError, match=advice):
            opener(str(tmp_path / name))


def test_values_that_are_not_tensors_are_refused(build):
    with pytest.raises(mr.ModelFileError, match="only dense tensors"):
        popef.Model(build("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"))


@pytest.mark.parametrize(
    "opener, config", [(mr.ModelRunner, None), (mr.Session, mr.SessionConfig(mr.LaunchPolicy.Immediate))]
)
def test_a_graph_that_cannot_load_gives_its_device_back(build, opener, config):
    # The traceback keeps the device alive, so the garbage collector cannot be what frees it.
    with pytest.raises(mr.ModelFileError) as failure:
        opener(build("(float[2] x) => (float[2] y) { y = NoSuchOp(x) }"), config)
    assert mr.DeviceManager().getDevice(2, constrains=mr.DeviceConstraints(kind="cpu")).getNumIPUs() == 2
    failure.match("NoSuchOp")

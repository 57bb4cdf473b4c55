import numpy as np
import pytest
from amdinfer_tfzendnn.model import TensorFlowWorker

from amdinfer_worker import BadInput, Settings, Tensor, WorkerError
from tests.support.framework_models import PARAMETERS, tensorflow_classifier, tensorflow_saved_model
from tests.support.workers import run, settings

IMAGES = np.random.default_rng(0).standard_normal((4, 8, 8, 3), np.float32)


def save_graph(path, build):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        build(tf)
    path.write_bytes(graph.as_graph_def().SerializeToString())


@pytest.mark.parametrize("nodes", [{}, {"input_node": "images", "output_node": "net/scores"}])
def test_each_row_gets_tensorflows_own_numbers(folder, nodes):
    in_process = tensorflow_classifier(folder / "net.pb", **nodes)
    parameters = {"batch_size": 4, "inter_op": 1, "intra_op": 2, **nodes, **PARAMETERS}
    worker = TensorFlowWorker(settings(model=folder / "net.pb", **parameters))
    np.testing.assert_allclose(run(worker, input=IMAGES)["output"], in_process(IMAGES), 1e-6, 1e-5)
    worker.close()


def test_a_config_may_list_other_nodes(folder):
    def build(tf):
        tf.add(*(tf.compat.v1.placeholder(tf.int64, [None], name) for name in "ab"), name="sum")

    save_graph(folder / "model.pb", build)
    a, b, total = (Tensor(name, np.int64, [-1]) for name in ("a", "b", "sum"))
    worker = TensorFlowWorker(Settings(directory=folder, inputs=(a, b), outputs=(total,)))
    assert run(worker, a=[1, 2], b=[10, 20])["sum"].tolist() == [11, 22]
    with pytest.raises(BadInput, match="Incompatible shapes"):
        run(worker, a=[1, 2], b=[1, 2, 3])


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"input_node": "x"}, r"no node 'x'; its inputs are \['input'\] and its last node is 'predict'"),
        ({"input_size": 9}, "'input_size'"),
        ({"output_classes": 11}, "'output_classes'"),
    ],
)
def test_a_wrong_parameter_fails_the_load(folder, wrong, error):
    tensorflow_classifier(folder / "model.pb")
    with pytest.raises(WorkerError, match=error):
        TensorFlowWorker(settings(folder, **PARAMETERS | wrong))


@pytest.mark.parametrize("content", [b"", b"not a graph"])
def test_another_kind_of_file_is_refused(folder, content):
    (folder / "model.pb").write_bytes(content)
    with pytest.raises(WorkerError, match="not a frozen TensorFlow graph"):
        TensorFlowWorker(settings(folder))


def test_a_graph_that_opens_files_is_refused(folder):
    save_graph(folder / "model.pb", lambda tf: tf.io.read_file(str(folder / "notes.txt"), name="predict"))
    with pytest.raises(WorkerError, match="is a ReadFile"):
        TensorFlowWorker(settings(folder))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    version = tmp_path_factory.mktemp("saved")
    tensorflow_saved_model(version / "model.savedmodel")
    return version


def test_a_saved_model_declares_itself_and_brings_its_variables_and_assets(saved):
    worker = TensorFlowWorker(settings(saved))
    assert list(map(str, worker.declare(worker.settings).inputs)) == [
        "'word' object [-1]",
        "'x' float32 [-1, 2]",
    ]
    words = [b"dog", b"\xff\0", b""]
    outputs = run(worker, x=np.float32([[1, 2]]), word=np.array(words, object))
    assert {name: a.tolist() for name, a in outputs.items()} == {
        "y": [[3, 6]],
        "id": [1, -1, -1],
        "echo": words,
    }


def test_a_signature_is_chosen_by_tritons_parameter(saved):
    worker = TensorFlowWorker(settings(saved, TF_SIGNATURE_DEF="negate"))
    assert run(worker, x=np.float32([[1, 2]]))["y"].tolist() == [[-1, -2]]
    for parameters, error in [
        ({"TF_SIGNATURE_DEF": "absent"}, r"\['negate', 'read', 'serving_default'\]"),
        ({"TF_GRAPH_TAG": "train"}, r"TF_GRAPH_TAG to one of \['serve'\]"),
        ({"TF_SIGNATURE_DEF": "read"}, "is a ReadFile"),
    ]:
        with pytest.raises(WorkerError, match=error):
            TensorFlowWorker(settings(saved, **parameters))


def test_a_graph_for_triton_has_init_ops_defaults_and_none_of_amdinfers_names(folder):
    def build(tf):
        v1 = tf.compat.v1
        gain = v1.placeholder_with_default(2.0, [], "gain") * v1.Variable(5.0)
        tf.multiply(v1.placeholder(tf.float32, [None], "input"), gain, name="output")
        tf.zeros([1], name="predict")
        tf.group(v1.global_variables_initializer(), name="start")

    save_graph(folder / "model.graphdef", build)
    (folder / "init.json").write_text('{"init_ops": ["start"]}', encoding="utf-8-sig")
    worker = TensorFlowWorker(
        Settings(
            directory=folder,
            inputs=(Tensor("input", np.float32, [-1]), Tensor("gain", np.float32, [1], optional=True)),
            outputs=(Tensor("output", np.float32, [-1]),),
            parameters={"TF_INIT_OPS_FILE": "init.json"},
            config={"backend": "tensorflow"},
        )
    )
    assert run(worker, input=np.float32([1]))["output"].tolist() == [10]
    assert run(worker, input=np.float32([1]), gain=np.float32([3]))["output"].tolist() == [15]

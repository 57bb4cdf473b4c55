import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from amdinfer_ptzendnn.model import PyTorchWorker

from amdinfer_worker import BadInput, Settings, Tensor, WorkerError
from tests.support.framework_models import export_scorer, scorer_model
from tests.support.workers import run, settings

IDS, GAIN = np.int64([[1, 2, 3], [4, 5, 6], [7, 8, 9]]), np.float32([1, 2, 3])


class Centres(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, given, times: int):
        self.calls.add_(1)
        torch.dropout(x, 0.5, False).view(-1).sub_(times)
        return x, (given["y"], given["y"].nonzero()), self.calls.clone()


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return export_scorer(tmp_path_factory.mktemp("scorer") / "model.pt2").parent


def test_tensors_and_their_axes_are_read_from_the_file(scorer):
    worker = PyTorchWorker(settings(scorer))
    declared = worker.declare(worker.settings)
    assert [(each.name, each.dtype.name, each.shape) for each in (*declared.inputs, *declared.outputs)] == [
        ("ids", "int64", ("ids[0]", "ids[1]")),
        ("gain", "float32", ("ids[0]",)),
        ("vectors", "float32", ("ids[0]", "ids[1]", 4)),
        ("score", "float32", ("ids[0]",)),
    ]
    for rows in (3, 1):
        outputs = run(worker, gain=GAIN[:rows], ids=IDS[:rows])
        for name, expected in scorer_model()(
            torch.tensor(IDS[:rows]), gain=torch.tensor(GAIN[:rows])
        ).items():
            np.testing.assert_array_equal(outputs[name], expected.detach().numpy(), strict=True)
    with pytest.raises(BadInput, match="<= 64"):
        run(worker, ids=np.ones((65, 2), np.int64), gain=np.ones(65, np.float32))
    with pytest.raises(BadInput, match="index out of range"):
        run(worker, ids=IDS + 100, gain=GAIN)


def test_a_batch_size_must_be_one_that_the_export_allows(scorer):
    assert PyTorchWorker.declare(settings(scorer, batch_size=64)).max_batch_size == 64
    with pytest.raises(WorkerError, match="batches of 65 rows"):
        PyTorchWorker.declare(settings(scorer, batch_size=65))


def test_axes_that_the_export_found_by_itself_can_be_a_batch(tmp_path):
    auto, example = {0: torch.export.Dim.AUTO}, (torch.ones(2, 3), torch.ones(2, 3))
    program = torch.export.export(torch.nn.PairwiseDistance(), example, dynamic_shapes=(auto, auto))
    torch.export.save(program, tmp_path / "model.pt2")
    worker = PyTorchWorker(settings(tmp_path, batch_size=8))
    assert run(worker, x1=np.float32([[3, 4, 0]]), x2=np.float32([[0, 0, 0]]))["output"].round(
        3
    ).tolist() == [5]


def test_a_config_may_use_tritons_names(scorer):
    inputs = (Tensor("INPUT__1", np.float32, [-1]), Tensor("INPUT__0", np.int64, [-1, -1]))
    worker = PyTorchWorker(
        Settings(directory=scorer, inputs=inputs, outputs=(Tensor("OUTPUT__1", "f4", [-1]),))
    )
    expected = scorer_model()(torch.tensor(IDS), gain=torch.tensor(GAIN))["score"].tolist()
    assert run(worker, INPUT__0=IDS, INPUT__1=GAIN)["OUTPUT__1"].tolist() == expected


def test_only_an_input_that_the_model_writes_to_is_copied(tmp_path):
    program = torch.export.export(Centres(), (torch.ones(2), {"y": torch.ones(2)}, 3))
    torch.export.save(program, tmp_path / "model.pt2")
    x, y = np.float32([5, 6]), np.float32([0, 1])
    outputs = run(PyTorchWorker(settings(tmp_path)), x=x, given_y=y)
    found = {name: array.tolist() for name, array in outputs.items()}
    assert found == {"output0": [2, 3], "output1_0": [0, 1], "output1_1": [[1]], "output2": [1]}
    assert x.tolist() == [5, 6] and np.shares_memory(outputs["output1_0"], y)


def test_a_pickle_in_the_archive_is_not_run(scorer, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with zipfile.ZipFile(scorer / "model.pt2") as good, zipfile.ZipFile(tmp_path / "model.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, pickle.dumps(Trap(), 2) if "sample_inputs" in name else good.read(name))
    with pytest.raises(WorkerError, match=r"cannot load model\.pt2"):
        PyTorchWorker(settings(tmp_path))
    assert not (tmp_path / "unpickled").exists()

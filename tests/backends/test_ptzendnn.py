import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch
from amdinfer_ptzendnn.model import PyTorchWorker

from amdinfer_worker import BadInput, Inputs, Settings, Tensor, WorkerError
from tests.support.framework_models import PARAMETERS, save_script, torch_classifier
from tests.support.workers import run, settings

IMAGES = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)


class Pair(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x.flatten(1)[:, :10], x.sum()


class Centre(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        x.view(-1).sub_(1)
        return x


class Same(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x


class SumAndProduct(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor):
        return {"product": a * b, "sum": a + b}


class ReadsAFile(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return torch.from_file("numbers.bin", False, 4)


class Steps(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor, gain: torch.Tensor | None = None):
        return a + b, (a - b) * (1.0 if gain is None else float(gain))


class FromADict(torch.nn.Module):
    def forward(self, given: dict[str, torch.Tensor]):
        return given["a"].sub_(given["b"])


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


def configured(module, folder, inputs, outputs, **fields):
    save_script(module, folder / "model.pt")
    tensors = [tuple(Tensor(name, np.float32, [-1]) for name in names) for names in (inputs, outputs)]
    return PyTorchWorker(Settings(directory=folder, inputs=tensors[0], outputs=tensors[1], **fields))


def test_each_row_gets_torchs_own_numbers(folder, recwarn):
    in_process = torch_classifier(folder / "net.pt")
    worker = PyTorchWorker(settings(model=folder / "net", batch_size=4, **PARAMETERS))
    np.testing.assert_array_equal(run(worker, input=IMAGES)["output"], in_process(IMAGES), strict=True)
    # A ResourceWarning comes whenever the collector meets what another test left.
    assert [str(each.message) for each in recwarn if each.category is not ResourceWarning] == []


def test_amdinfers_parameters_declare_the_tensors(folder):
    (folder / "model.pt").touch()
    usual = PyTorchWorker.declare(settings(folder))
    assert [tensor.dims for tensor in (*usual.inputs, *usual.outputs)] == [(-1, 3, 224, 224), (-1, 1000)]
    assert (usual.max_batch_size, usual.batch_delay) == (1, 0)
    batched = PyTorchWorker.declare(settings(folder, batch_size=8, timeout=250))
    assert (batched.max_batch_size, batched.batch_delay) == (8, 0.25)


def test_the_first_element_of_a_tuple_is_the_output(folder):
    save_script(Pair(), folder / "model.pt")
    output = run(PyTorchWorker(settings(folder, **PARAMETERS)), input=IMAGES[:1])["output"]
    np.testing.assert_array_equal(output, IMAGES[:1].reshape(1, -1)[:, :10])


def test_a_config_may_list_other_tensors(folder):
    worker = configured(SumAndProduct(), folder, ["a", "b"], ["sum", "product"])
    outputs = run(worker, b=np.float32([3, 4]), a=np.float32([1, 2]))
    assert {name: array.tolist() for name, array in outputs.items()} == {"sum": [4, 6], "product": [3, 8]}
    with pytest.raises(BadInput, match="must match the size"):
        run(worker, a=np.float32([1, 2]), b=np.float32([1, 2, 3]))


@pytest.mark.parametrize("names", [["b", "a"], ["IN__1", "IN__0"]])
def test_tensors_are_placed_by_tritons_names(folder, names):
    worker = configured(Steps(), folder, names, ["DIFFERENCE__1"])
    arrays = dict(zip(names, (np.float32([1]), np.float32([5])), strict=True))
    assert run(worker, **arrays)["DIFFERENCE__1"].tolist() == [4]


@pytest.mark.parametrize("names", [["a"], ["x__0", "y__0"], ["x__0", "y__1", "z__3"]])
def test_inputs_that_do_not_match_forward_fail_the_load(folder, names):
    with pytest.raises(WorkerError, match=r"do not match forward\(a, b, gain\)"):
        configured(Steps(), folder, names, ["y"])


def test_an_optional_input_leaves_its_argument_at_the_default(folder):
    save_script(Steps(), folder / "model.pt")
    inputs = tuple(Tensor(name, np.float32, [1], optional=name == "gain") for name in ("gain", "a", "b"))
    worker = PyTorchWorker(Settings(directory=folder, inputs=inputs, outputs=(Tensor("y__1", "f4", [1]),)))
    given = {"a": np.float32([5]), "b": np.float32([1])}
    assert run(worker, **given)["y__1"].tolist() == [4]
    assert run(worker, **given, gain=np.float32([3]))["y__1"].tolist() == [12]


def test_a_forward_that_takes_a_dict_gets_copies_to_write_to(folder):
    a = np.float32([5])
    assert run(configured(FromADict(), folder, ["b", "a"], ["y"]), a=a, b=np.float32([1]))["y"].tolist() == [
        4
    ]
    assert a.tolist() == [5]


@pytest.mark.parametrize(
    ("module", "sent", "expected"),
    [
        (Shout(), np.array([b"", "é".encode()], object), [b"!", "é!".encode()]),
        (Centre(), np.array([1.5, 256], ml_dtypes.bfloat16), [0.5, 255]),
    ],
)
def test_text_and_bfloat16(folder, module, sent, expected):
    save_script(module, folder / "model.pt")
    x, y = (Tensor(name, sent.dtype, [-1]) for name in "xy")
    answer = run(PyTorchWorker(Settings(directory=folder, inputs=(x,), outputs=(y,))), x=sent)["y"]
    assert (answer.dtype, answer.tolist()) == (sent.dtype, expected)


def test_tritons_parameters_reach_torch(folder):
    threads = torch.get_num_threads()
    parameters = {"INTRA_OP_THREAD_COUNT": "3", "INFERENCE_MODE": "false"}
    try:
        with configured(Same(), folder, ["x"], ["y"], parameters=parameters)._runtime.running():
            assert (torch.get_num_threads(), torch.is_inference_mode_enabled()) == (3, False)
            assert not torch.is_grad_enabled()
    finally:
        torch.set_num_threads(threads)


def test_an_input_is_copied_only_if_the_model_writes_to_it(folder):
    x = np.float32([1, 2])
    assert run(configured(Centre(), folder, ["x"], ["y"]), x=x)["y"].tolist() == [0, 1]
    assert x.tolist() == [1, 2]
    assert np.shares_memory(run(configured(Same(), folder, ["x"], ["y"]), x=x)["y"], x)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        ({"input_size": 9}, "'input_size'"),
        ({"output_classes": 11}, r"\[1, 10\], not \[1, 11\]"),
        ({"batch_size": 0}, "'batch_size' must be from 1"),
        ({"device": "fpga"}, "cpu or cuda"),
    ],
)
def test_a_wrong_parameter_fails_the_load(folder, wrong, error):
    torch_classifier(folder / "model.pt")
    with pytest.raises(WorkerError, match=error):
        PyTorchWorker(settings(folder, **PARAMETERS | wrong))


def test_a_checkpoint_is_not_unpickled(folder):
    torch.save(torch.nn.Linear(1, 1).state_dict(), folder / "model.pt")
    with pytest.raises(WorkerError, match=r"not a TorchScript model.*torch\.jit\.trace"):
        PyTorchWorker(settings(folder))


def test_a_model_that_opens_files_is_refused(folder):
    with pytest.raises(WorkerError, match="opens files"):
        configured(ReadsAFile(), folder, ["x"], ["y"])


def test_a_gpu_that_torch_cannot_use_is_an_error_only_when_asked_for(folder, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    worker = configured(Same(), folder, ["x"], ["y"], device="cuda:0")
    assert worker.device == "cpu"
    assert "runs on the CPU" in caplog.text
    with pytest.raises(WorkerError, match="CUDA build of torch"):
        PyTorchWorker(dataclasses.replace(worker.settings, parameters={"device": "cuda"}))


@pytest.mark.gpu
def test_gpu_arrays_stay_on_the_gpu(folder):
    import cupy

    worker = configured(SumAndProduct(), folder, ["a", "b"], ["sum", "product"], device="cuda:0")
    a = cupy.arange(4, dtype=np.float32)
    total = worker.run(Inputs(a=a, b=a), {})["sum"]
    assert isinstance(total, cupy.ndarray)
    assert total.tolist() == [0, 2, 4, 6]

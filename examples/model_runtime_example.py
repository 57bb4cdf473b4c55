"""Run an ONNX model the way a Graphcore model_runtime program runs a PopEF file. No server is needed.

    python examples/model_runtime_example.py [model.onnx]

With no file it builds a small classifier. The inputs are random, and the tensors must be numeric.
"""

import argparse
from datetime import timedelta

import numpy as np

import model_runtime
from model_runtime import popef


def small_classifier() -> bytes:
    import onnx.parser

    return onnx.parser.parse_model(
        """
        <ir_version: 10, opset_import: ["" : 21]>
        classifier (float[batch, 2] features) => (float[batch, 3] scores)
        <float[2, 3] weights = {1, 0, -1, 0, 2, 1}> {
            logits = MatMul(features, weights)
            scores = Softmax(logits)
        }
        """
    ).SerializeToString()


def with_futures(model: popef.Model, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    config = model_runtime.ModelRunnerConfig()
    config.device_wait_config = model_runtime.DeviceWaitConfig(
        model_runtime.DeviceWaitStrategy.WAIT_WITH_TIMEOUT,
        timeout=timedelta(seconds=600),
        sleepTime=timedelta(seconds=1),
    )
    with model_runtime.ModelRunner(model, config=config) as runner:
        result = runner.executeAsync(model_runtime.InputMemoryView(inputs))
        result.wait()
        return {name: future.numpy() for name, future in result.items()}


def into_own_memory(
    model: popef.Model, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]
) -> None:
    with model_runtime.ModelRunner(model) as runner:
        runner.execute(inputs, outputs)


def through_queues(model: popef.Model, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
    config = model_runtime.SessionConfig(model_runtime.LaunchPolicy.Immediate)
    with model_runtime.Session(model, config) as session:
        queues = session.createQueueManager()
        for name, array in inputs.items():
            queues.inputQueue(name).enqueue(array)
        for name, array in outputs.items():
            queues.outputQueue(name).enqueue(array)
        session.runLoadPrograms()
        session.runMainPrograms()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="an ONNX file")
    path = parser.parse_args().model
    try:
        model = popef.Model(path or small_classifier())
    except model_runtime.ModelFileError as error:
        parser.error(str(error))

    random = np.random.default_rng(0)
    inputs = {
        spec.name: random.random(popef.TensorInfo(spec).shape()).astype(spec.dtype) for spec in model.inputs
    }
    expected = with_futures(model, inputs)
    for name, array in expected.items():
        print(f"{name} {array.dtype} {list(array.shape)} begins {[f'{x:.3f}' for x in array.flat[:3]]}")

    for run in (into_own_memory, through_queues):
        outputs = {name: np.zeros_like(array) for name, array in expected.items()}
        run(model, inputs, outputs)
        same = all(np.allclose(outputs[name], array) for name, array in expected.items())
        print(f"{run.__name__}: {'the same' if same else 'different'}")


if __name__ == "__main__":
    main()

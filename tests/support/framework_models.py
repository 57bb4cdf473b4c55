"""A small image classifier, 8 x 8 x 3 to 10 classes, in PyTorch and in TensorFlow."""

import warnings

import numpy as np

PARAMETERS = {"input_size": 8, "image_channels": 3, "output_classes": 10}


def save_script(module, path, example=None):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates TorchScript, which amdinfer's models use.
        (torch.jit.script(module) if example is None else torch.jit.trace(module, example)).save(str(path))
    return path


def torch_classifier(path):
    """Save the model as TorchScript, and return a function that runs it in this process."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 10)
    module = nn.Sequential(*layers).eval()
    save_script(module, path, torch.zeros(1, 3, 8, 8))
    return lambda images: module(torch.tensor(images)).detach().numpy()


def tensorflow_classifier(path, input_node="input", output_node="predict"):
    """Save the model as a frozen graph, and return a function that runs it eagerly in this process."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    kernel, matrix = (random.standard_normal(shape, np.float32) for shape in [(3, 3, 3, 4), (144, 10)])

    def network(images):
        return tf.matmul(tf.reshape(tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "VALID")), [-1, 144]), matrix)

    with tf.Graph().as_default() as graph:
        images = tf.compat.v1.placeholder(tf.float32, [None, 8, 8, 3], input_node)
        tf.reshape(network(images), [-1, 1, 1, 10], name=output_node)
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return lambda images: network(images).numpy()


def tensorflow_saved_model(folder):
    """Its default signature multiplies `x` by a variable and looks `word` up in an asset file."""
    import tensorflow as tf

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "words.txt").write_text("cat\ndog\n")
    module = tf.Module()
    module.gain = tf.Variable(3.0)
    lines = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(lines, -1)
    x, word = tf.TensorSpec([None, 2], tf.float32, "x"), tf.TensorSpec([None], tf.string, "word")
    signatures = {
        "serving_default": tf.function(
            lambda x, word: {"y": x * module.gain, "id": module.table[word], "echo": word}, autograph=False
        ).get_concrete_function(x, word),
        "negate": tf.function(lambda x: {"y": -x}, autograph=False).get_concrete_function(x),
        "read": tf.function(
            lambda word: {"y": tf.io.read_file(word[0])}, autograph=False
        ).get_concrete_function(word),
    }
    tf.saved_model.save(module, str(folder), signatures)
    (folder / "words.txt").unlink()


def scorer_model():
    """Token ids `[rows, tokens]` and a `gain` for each row, to `vectors` and a `score`."""
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding.from_pretrained(torch.arange(40.0).reshape(10, 4).sin())

        def forward(self, ids, *, gain):
            vectors = self.table(ids)
            return {"vectors": vectors, "score": vectors.sum((1, 2)) * gain}

    return Model()


def export_scorer(path):
    import torch

    rows, tokens = torch.export.Dim("rows", max=64), torch.export.Dim("tokens")
    example = (torch.ones(2, 5, dtype=torch.long),), {"gain": torch.ones(2)}
    axes = {"ids": {0: rows, 1: tokens}, "gain": {0: rows}}
    torch.export.save(torch.export.export(scorer_model(), *example, dynamic_shapes=axes), path)
    return path

"""`amdinfer add`: put a model file, a worker, or a model from Hugging Face, into a repository."""

from __future__ import annotations

import argparse
import shlex

from amdinfer_server.cli import arguments
from amdinfer_server.cli.output import say, say_json, tensor_json, tensor_lines

_TASKS = ("embedding", "text-classification", "reranking", "image-classification")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "add",
        "add a model, or its next version, to a repository",
        "Copy a model into a repository, write its config, and try it with the worker that will serve it.\n"
        "A model that is there already gets its next version, and keeps the old ones. The folder appears\n"
        "whole or not at all. No server needs to be running.",
        [
            "digits.onnx --labels digits.txt --pixels unit",
            "net.pt2",
            "net.pt --input N,3,224,224 --batch-size 32",
            "digits-retrained.onnx --name digits",
            "my_worker.py",
            "microsoft/resnet-50",
            "sentence-transformers/all-MiniLM-L6-v2",
            "Xenova/all-MiniLM-L6-v2 --name minilm --file onnx/model_quantized.onnx",
        ],
    )
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="an ONNX or PyTorch file, a worker's .py file or folder, or a Hugging Face OWNER/NAME or folder",
    )
    add("-n", "--name", help="the model's name (default: from SOURCE)")
    add(
        "-r",
        "--repository",
        type=arguments.path,
        default=arguments.DEFAULT_REPOSITORY,
        metavar="FOLDER",
        help="made if need be (default: %(default)s)",
    )
    add("--force", action="store_true", help="start over: delete that model's config and all its versions")
    add("--labels", type=arguments.path, metavar="FILE", help="class names, one a line, for `amdinfer infer`")
    arguments.add_pixels_flag(parser)
    add(
        "--batch-size",
        type=arguments.count,
        metavar="N",
        help="merge requests into batches of up to N rows (default: ONNX, if a trial shows that is safe)",
    )
    arguments.add_parameter_flag(parser, "the worker, such as provider=cuda or threads=4")
    add("--no-trial", action="store_true", help="do not open it on this CPU, as it needs another device")
    parser.add_argument_group("TorchScript").add_argument(
        "--input",
        type=_input,
        action="append",
        default=[],
        metavar="SHAPE[:DTYPE]",
        help="one for each argument of forward; a word is an axis of any size, and the default is float32",
    )
    hub = parser.add_argument_group("Hugging Face").add_argument
    hub("--task", choices=_TASKS, help="what to export its safetensors for (default: from its config)")
    hub("--file", metavar="PATH", help="add this ONNX file of the repository as it is, and export nothing")
    hub("--revision", help="a branch, tag or commit (default: main)")
    parser.set_defaults(run=run)


def _input(text: str) -> tuple[tuple[int, ...], str]:
    shape, _, dtype = text.partition(":")
    return arguments.shape(shape), dtype.strip().lower() or "float32"


def run(args: argparse.Namespace) -> None:
    from amdinfer_server.adding import Wishes, add_model

    wishes = Wishes(
        name=args.name,
        replace=args.force,
        labels=args.labels,
        pixels=args.pixels,
        batch_size=args.batch_size,
        parameters=dict(args.param),
        trial=not args.no_trial,
        inputs=args.input,
        hub_file=args.file,
        revision=args.revision,
        task=args.task,
    )
    added = add_model(args.source, args.repository, wishes)
    model = {
        "name": added.folder.name,
        "version": added.version,
        "folder": str(added.folder),
        "backend": added.backend,
        "max_batch_size": added.contract.max_batch_size,
        "inputs": [tensor_json(tensor) for tensor in added.contract.inputs],
        "outputs": [tensor_json(tensor) for tensor in added.contract.outputs],
    }
    if args.json:
        say_json(model)
        return
    serve = ["amdinfer", "serve"]
    if str(args.repository) != arguments.DEFAULT_REPOSITORY:
        serve.append(str(args.repository))
    name, version = added.folder.name, added.version
    what = name if version == 1 else f"{name} version {version}"
    say("\n".join([f"added {what} in {added.folder}", *tensor_lines(model)]))
    if added.is_served:
        say(f"next: `{shlex.join(serve)}`, or `amdinfer load {name}` if it is running")
    else:
        say(f"next: `amdinfer load {name} --version {version}`, as its version_policy names other versions")

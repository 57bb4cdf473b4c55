"""`amdinfer infer`: run a served model on images, arrays or JSON."""

from __future__ import annotations

import argparse

from amdinfer_server.cli import arguments


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = arguments.add_command(
        subparsers,
        "infer",
        "run a served model on images, .npy files or JSON",
        "Send inputs to a model, and print its outputs and how they travelled. For a model with one input,\n"
        "each INPUT is a request of its own. For one with several, they go by position, or as NAME=INPUT,\n"
        "or together in a .npz file or a JSON object. A text input takes the words themselves, or @FILE.",
        [
            "resnet-50 photos/*.jpg",
            "echo '[41]'",
            "minilm input_ids=ids.npy attention_mask=mask.npy token_type_ids=types.npy -o out.npz",
        ],
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="as `amdinfer models` lists it")
    add("inputs", nargs="+", metavar="INPUT", help="an image, .npy, .npz or JSON file, JSON itself, or -")
    add("-o", "--output", type=arguments.path, metavar="FILE", help="save the outputs in a .npz or .npy file")
    add("--labels", type=arguments.path, metavar="FILE", help="class names (default: the model's own)")
    add("--top", type=arguments.count, metavar="N", help="show the N best classes (default: 5, with labels)")
    add(
        "-t",
        "--transport",
        choices=["auto", *arguments.TRANSPORTS],
        default="auto",
        help="how the tensors travel (default: %(default)s)",
    )
    add("--raw", action="store_true", help="@FILE gives a text input the file's own bytes")
    add("--model-version", default="", metavar="N", help="default: the newest")
    arguments.add_parameter_flag(parser, "the request")
    arguments.add_image_flags(parser)
    arguments.add_server_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from amdinfer_server.cli.inference import Inference

    with arguments.connect(args) as client:
        return Inference(client, args).run()

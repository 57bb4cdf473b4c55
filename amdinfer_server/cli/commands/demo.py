"""`amdinfer demo`: classify photos with ResNet-50 on a server of its own."""

from __future__ import annotations

import argparse
import logging

from amdinfer_server.cli import arguments
from amdinfer_server.cli.exits import BAD_USAGE
from amdinfer_server.cli.output import say
from amdinfer_server.errors import InvalidRequest, NotFound, require_extra

log = logging.getLogger(__name__)


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="classify photos with ResNet-50, through shared memory",
        description="Start Triton with microsoft/resnet-50 and print the top labels of each photo. "
        "The first run downloads the model (100 MB) from Hugging Face.",
    )
    add = parser.add_argument
    add("photos", nargs="*", type=arguments.path, metavar="PHOTO", help="default: six sample photos")
    add("--top", type=arguments.count, default=3, metavar="N", help="labels for each photo (default: 3)")
    add(
        "--transport",
        choices=["auto", *arguments.TRANSPORTS],
        default="auto",
        help="how the pixels travel (default: the fastest way)",
    )
    add("--download-only", action="store_true", help="print the ONNX file's path and exit")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from amdinfer_server.demo import resnet50_onnx, sample_photos
    from amdinfer_server.demo.classify import running_classifier

    if args.download_only:
        print(resnet50_onnx())
        return 0
    require_extra("demo", "the demo", "PIL")
    photos = args.photos or sample_photos()
    if missing := [str(photo) for photo in photos if not photo.exists()]:
        raise NotFound(f"there is no file {', '.join(missing)}")
    status = 0
    with running_classifier(args.transport) as classifier:
        for photo in photos:
            try:
                found = classifier.classify(photo)
            except InvalidRequest as error:
                log.error("error: %s", error)
                status = BAD_USAGE
                continue
            name = photo if args.photos else photo.name
            say(f"{name}  (transport: {found.transport}, {found.seconds * 1000:.1f} ms)")
            for label, probability in found.ranking[: args.top]:
                say(f"  {probability:6.1%}  {label}")
    return status

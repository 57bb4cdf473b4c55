"""Runs docs/your-model.md as a new user would, and holds the reference pages to the real flags."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.triton import CHECKOUT, free_port

COMMANDS = [
    "serve",
    "add",
    "models",
    "load",
    "unload",
    "infer",
    "bench",
    "doctor",
    "demo",
    "install-backends",
]


def page(name):
    return (CHECKOUT / "docs" / name).read_text(encoding="utf-8")


def pattern(shown):
    """Output on the page: "..." stands for anything, and a number with a point for any number."""
    words = [re.sub(r"^(\\\()?\d+\\\.\d+$", r"\1[0-9.]+", re.escape(word)) for word in shown.split()]
    return r"\s*".join(".*?" if word == re.escape("...") else word for word in words)


def test_the_walk_through_runs_as_written(tmp_path):
    ports = {"http": free_port(), "grpc": free_port(), "metrics": free_port()}
    text = page("your-model.md")
    for usual, port in zip((8000, 8001, 8002), ports.values(), strict=True):
        text = text.replace(f":{usual}", f":{port}")
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "AMDINFER_SERVER": f"127.0.0.1:{ports['http']}",
    }
    options = {"cwd": tmp_path, "env": environment, "text": True, "stdout": -1, "stderr": -1}
    compared, printed = 0, ""
    with ExitStack() as stack:
        for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if kind == "text":
                assert re.fullmatch(pattern(block), printed.strip(), re.DOTALL), printed
                compared += 1
            elif block == "amdinfer serve\n":
                flags = " ".join(f"--{service}-port={port}" for service, port in ports.items())
                server = stack.enter_context(
                    subprocess.Popen(["sh", "-c", f"exec {block.strip()} {flags}"], **options)
                )
                stack.callback(server.kill)
                printed = "".join(server.stdout.readline() for _ in range(4))
            else:
                done = subprocess.run(
                    ["sh", "-ec", block] if kind == "sh" else [sys.executable, "-c", block], **options
                )
                assert (done.returncode, done.stderr) == (0, ""), block
                printed = done.stdout
        server.send_signal(signal.SIGINT)
        assert server.communicate(timeout=60) == ("", "") and server.returncode == 0
    assert compared >= 6 and (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) - {"--help"}


def flags_in_tables(text):
    return flags_in("".join(re.findall(r"^\| `-.*?\|", text, re.MULTILINE)))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_reference_has_every_flag_and_no_other(amdinfer, command):
    usage = amdinfer(command, "--help").out
    assert command in ("demo", "install-backends") or f"examples:\n  amdinfer {command}" in usage
    sections = {part.partition("\n")[0]: part for part in page("cli.md").split("\n## ")}
    own, shared = sections[command], sections["What all commands share"] + sections["Inputs"]
    assert flags_in_tables(own) <= flags_in(usage) <= flags_in(own + shared)


def test_the_gateways_page_has_every_flag_and_no_other(amdinfer):
    assert flags_in_tables(page("gateway.md")) == flags_in(amdinfer("gateway", "--help").out)

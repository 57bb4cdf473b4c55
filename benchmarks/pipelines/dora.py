"""The three jobs as dora-rs dataflows. It looks for peers by multicast, so it gets a network of its own."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import Report
from benchmarks.peers.environments import PeerError, environment
from benchmarks.pipelines.loads import CAMERAS

_NODES = Path(__file__).with_name("dora_nodes.py")
_WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x1001))  # Up, with multicast.
os.execv(sys.argv[1], sys.argv[1:])
"""


def run(report: Report, job: str, repository: Path, seconds: float) -> None:
    tools = environment("dora") / "bin"
    with tempfile.TemporaryDirectory() as scratch:
        flow, rows = Path(scratch, "flow.yml"), Path(scratch, "rows.json")
        flow.write_text(json.dumps({"nodes": _nodes(job)}))
        settings = {"SECONDS_TO_RUN": str(seconds), "ROWS": str(rows), "REPOSITORY": str(repository)}
        alone = ["unshare", "--map-root-user", "--net", tools / "python", "-c", _WITH_LOOPBACK]
        try:
            done = subprocess.run(
                [*alone, tools / "dora", "run", flow, "--stop-after", f"{int(seconds) * 3 + 30}s"],
                env={**os.environ, **settings, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"},
                cwd=scratch,
                capture_output=True,
                text=True,
            )
        except OSError as error:
            raise PeerError(error) from None
        if not rows.exists():
            lines = (done.stdout + done.stderr).splitlines()
            raise PeerError("; ".join(line.strip() for line in lines if "error" in line.lower())[:1000])
        for label, figure in json.loads(rows.read_text()).items():
            report.row(f"{job}: {label}", figure)


def _nodes(job: str) -> list[dict[str, object]]:
    def node(name: str, role: str, **inputs: object) -> dict[str, object]:
        return {"id": name, "path": str(_NODES), "args": role, "inputs": inputs, "outputs": ["out"]}

    if job == "cameras":
        newest = {f"c{n}": {"source": f"c{n}/out", "queue_size": 1} for n in range(CAMERAS)}
        return [*(node(f"c{n}", f"camera {n}") for n in range(CAMERAS)), node("model", "slow", **newest)]
    first, second = ("log", "score") if job == "records" else ("decode", "receive")
    return [
        node(first, first, back={"source": f"{second}/out", "queue_size": 100}),
        node(second, second, forth={"source": f"{first}/out", "queue_size": 100}),
    ]

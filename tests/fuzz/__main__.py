"""Fuzzes our parsers with atheris: `python -m tests.fuzz [TARGET ...] [--seconds 600]`.

A target is a module in targets/ with `SEEDS` and `check(data)`, which raises if a parser misbehaves.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))
CHECKOUT = Path(__file__).resolve().parents[2]
OURS = ["amdinfer_client", "amdinfer_server", "amdinfer_worker", "model_runtime", "shm"]


def fuzz_here(name, folder, seconds):
    import atheris

    # The lane's thread ends the process on a bug, and libFuzzer keeps the input only if it sees a signal.
    os._exit = lambda _: os.abort()
    with atheris.instrument_imports(include=OURS):
        target = importlib.import_module(f"tests.fuzz.targets.{name}")
    corpus = folder / name
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{index}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=120", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={folder}/{name}-", *flags], target.check)
    atheris.Fuzz()


def start(name, folder, seconds):
    command = [sys.executable, "-m", "tests.fuzz", name, "--here", f"--seconds={seconds}", f"--keep={folder}"]
    (scratch := folder / "tmp").mkdir(exist_ok=True)
    with (folder / f"{name}.log").open("w") as log:
        environment = {**os.environ, "TMPDIR": str(scratch)}
        return subprocess.Popen(command, stdout=log, stderr=log, cwd=CHECKOUT, env=environment)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.fuzz", description="Run fuzz targets, all at once."
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=600, help="default: %(default)s")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the corpus, logs and findings")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}; use {', '.join(TARGETS)}")
    if importlib.util.find_spec("atheris") is None:
        parser.error("fuzzing needs atheris; run `pip install atheris`")
    folder = (args.keep or Path(tempfile.mkdtemp(prefix="amdinfer-fuzz-"))).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if args.here:
        return fuzz_here(args.targets[0], folder, args.seconds)
    running = {name: start(name, folder, args.seconds) for name in args.targets or TARGETS}
    for name, process in running.items():
        verdict = f"FAILED: see {folder / name}.log" if process.wait() else "clean"
        log = (folder / f"{name}.log").read_text(errors="replace")
        runs = re.search(r"number_of_executed_units: (\d+)", log)
        print(f"{name:12}{int(runs[1]) if runs else 0:14,} inputs  {verdict}", flush=True)
    return any(process.returncode for process in running.values())


if __name__ == "__main__":
    sys.exit(main())

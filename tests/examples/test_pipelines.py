"""Runs the three pipeline examples as a user would."""

import re
import subprocess
import sys

import pytest

from tests.support.triton import CHECKOUT

SCRIPTS = {"cameras": "--seconds=1", "log_stream": "--records=60000", "decoder": "--frames=12"}


@pytest.fixture
def lines(request):
    command = [sys.executable, CHECKOUT / f"examples/pipelines/{request.param}.py", SCRIPTS[request.param]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("lines", ["cameras"], indirect=True)
def test_every_camera_is_classified_and_the_rest_of_its_frames_are_dropped(lines):
    seen = [re.fullmatch(r"(\w+: \w+) in (\d+) frames", line).groups() for line in lines[:-1]]
    assert [what for what, _ in seen] == ["dock: red", "door: red", "gate: blue", "yard: green"]
    dropped = 120 - sum(int(count) for _, count in seen)
    assert dropped and lines[-1].startswith(f"{dropped} frames dropped, 0 copied")


@pytest.mark.parametrize("lines", ["log_stream"], indirect=True)
def test_scores_are_joined_to_their_records(lines):
    assert lines[:-1] == ["record 123: risk 1.00", "record 50123: risk 1.00"]
    assert lines[-1].startswith("60000 records")


@pytest.mark.parametrize("lines", ["decoder"], indirect=True)
def test_frames_reach_the_model_from_another_process_uncopied(lines):
    boxes = [f"frame {n}: [[400, {16 * n}, 480, {16 * n + 80}]]" for n in range(12)]
    assert lines == [*boxes, "12 frames, 0 copied"]

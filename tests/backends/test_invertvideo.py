import functools
import http.server
import os
import threading

import numpy as np
import pytest
from amdinfer_invertvideo.model import InvertVideo

from amdinfer_worker import BadInput, Inputs
from amdinfer_worker.access import URLS_VARIABLE
from tests.support.media import bgr_of, write_video
from tests.support.workers import messages, settings, text

LEVELS = (10, 60, 110, 160, 210)
FRAMES = [np.full((48, 64, 3), level, np.uint8) for level in LEVELS]


@pytest.fixture
def video(folder):
    return write_video(folder / "my clip.avi", FRAMES)


@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mov", ".mkv"])
def test_the_rate_comes_first_and_then_each_negative(folder, suffix):
    key = 'a "key"\\ é'
    first, *frames = messages(InvertVideo(), write_video(folder / f"clip{suffix}", FRAMES), key=key)
    assert first == {"key": key, "data": {"img": "15.000000", "labels": []}}
    for message, level in zip(frames, LEVELS, strict=True):
        prefix, jpeg = message["data"]["img"].split(",")
        assert (message["key"], prefix, message["data"]["labels"]) == (key, "data:image/jpg;base64", [])
        np.testing.assert_allclose(bgr_of(jpeg), 255 - level, atol=6)


@pytest.mark.parametrize(("count", "frames"), [(0, 0), (2, 2), (2.0, 2), ("3", 3), (10**6, 5)])
def test_count_limits_the_frames_and_stops_at_the_end(video, count, frames):
    assert len(messages(InvertVideo(), video, count=count)) == 1 + frames


@pytest.mark.parametrize("count", [-1, 1.5, "many", True])
def test_a_bad_count_is_refused(video, count):
    with pytest.raises(BadInput, match="'count' must be"):
        messages(InvertVideo(), video, count=count)


def test_a_missing_key_is_empty(video):
    assert messages(InvertVideo(), video, count=0)[0]["key"] == ""


def test_what_is_not_a_video_gets_amdinfers_error(folder):
    (folder / "notes.mp4").write_text("not a video")
    os.mkfifo(folder / "pipe.mp4")
    for name in ("absent.mp4", "notes.mp4", "pipe.mp4", ""):
        with pytest.raises(BadInput, match="Cannot open video file"):
            messages(InvertVideo(), folder / name)


def test_files_outside_the_allowed_folders_stay_closed(folder):
    outside = write_video(folder.parent / "outside.avi", FRAMES)
    (folder / "link.avi").symlink_to(outside)
    for path in (outside, folder / ".." / "outside.avi", folder / "link.avi"):
        with pytest.raises(BadInput, match="--allow-dir"):
            messages(InvertVideo(), path)


def test_a_playlist_cannot_reach_another_file(folder):
    (folder / "link.avi").symlink_to(write_video(folder.parent / "outside.avi", FRAMES))
    (folder / "list.avi").write_text("ffconcat version 1.0\nfile link.avi\n")
    with pytest.raises(BadInput, match="playlists are not followed"):
        messages(InvertVideo(), folder / "list.avi")


def test_a_url_is_fetched_only_when_the_operator_allows_it(folder, monkeypatch):
    write_video(folder / "clip.avi", FRAMES)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/clip.avi"
        with pytest.raises(BadInput, match="--allow-urls"):
            messages(InvertVideo(), url)
        monkeypatch.setenv(URLS_VARIABLE, "1")
        assert len(messages(InvertVideo(), url)) == 6
        site.shutdown()


def test_frames_above_the_pixel_limit_are_refused(video):
    with pytest.raises(BadInput, match="64 x 48; the limit is 3000"):
        messages(InvertVideo(settings(max_pixels=3000)), video)


def test_a_cancelled_stream_closes_its_file(video):
    def is_open():
        return any(os.path.realpath(entry) == str(video) for entry in os.scandir("/proc/self/fd"))

    stream = InvertVideo().stream(Inputs(video_text=text(video)))
    next(stream)
    assert is_open()
    stream.close()
    assert not is_open()

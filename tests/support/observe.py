"""Looks at processes and a server's metrics from outside."""

import contextlib
import re
from pathlib import Path

import psutil

from tests.support.fetching import get


def metric(server, name, **labels):
    """The sum of the samples that have these labels."""
    samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", get(server.metrics, "/metrics"), re.MULTILINE)
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    return sum(float(value) for found, value in samples if all(label in found for label in wanted))


def status_bytes(pid, field):
    """A size from /proc/PID/status, such as RssAnon."""
    return int(re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def mapped(pid, pattern):
    return set(re.findall(pattern, Path(f"/proc/{pid}/maps").read_text()))


def memfds(pid):
    """The inodes of our regions that a process has mapped."""
    return mapped(pid, r"(\d+) +/memfd:amdinfer")


def mapped_regions(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:amdinfer")


def dead_pools(pid):
    """The bytes in each of Triton's /dev/shm pools that has no name left, but that the process keeps open."""
    sizes = []
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            if re.fullmatch(r"/dev/shm/\w+amdinfer-server-.* \(deleted\)", str(file.readlink())):
                sizes.append(file.stat().st_blocks * 512)
    return sizes


def footprint(pid):
    """Bytes that are private or in dead pools, our mappings, and open files other than dead pools."""
    pools = dead_pools(pid)
    files = psutil.Process(pid).num_fds() - len(pools)
    return status_bytes(pid, "RssAnon") + sum(pools), mapped_regions(pid), files

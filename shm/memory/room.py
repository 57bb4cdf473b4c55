"""How much more memory this process can use before the kernel would kill something for it."""

from __future__ import annotations

from pathlib import Path

from shm import cgroups

_FILES = {True: ("memory.limit_in_bytes", "memory.usage_in_bytes"), False: ("memory.max", "memory.current")}


def available_bytes() -> int:
    system = _table(Path("/proc/meminfo"))
    rooms = [(system["MemAvailable:"] + system["SwapFree:"]) << 10]
    for folder, is_version_1 in cgroups.folders("memory"):
        if (room := _cgroup_room(folder, *_FILES[is_version_1])) is not None:
            rooms.append(room)
    return max(min(rooms), 0)


def _cgroup_room(folder: Path, limit_file: str, usage_file: str) -> int | None:
    try:
        room = int((folder / limit_file).read_text()) - int((folder / usage_file).read_text())
        usage = _table(folder / "memory.stat")
    except (OSError, ValueError):  # No such controller, or a limit of "max".
        return None
    return room + usage.get("active_file", 0) + usage.get("inactive_file", 0)


def _table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, path.read_text().splitlines())}

"""Notices models that appear in a repository, change or go, and waits until they are whole."""

from __future__ import annotations

import fcntl
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path

from amdinfer_server.repository.folders import Fingerprint, config_file, fingerprint_of, list_models
from amdinfer_server.repository.versions import versions_in

QUIET_SECONDS = 1.0


@dataclass
class _Watched:
    had_config: bool
    fingerprint: Fingerprint = frozenset()
    since: float = 0.0
    reported: Fingerprint | None = None
    loaded_versions: tuple[int, ...] | None = None
    """The version folders that it had at its last good load."""


@dataclass
class Changes:
    whole: list[Path] = field(default_factory=list)
    gone: list[Path] = field(default_factory=list)


class Monitor:
    """It polls, which works on network and container mounts where file events do not."""

    def __init__(self, follow_edits: bool) -> None:
        self._follow_edits = follow_edits
        self._watched: dict[Path, _Watched] = {}

    def scan(self, repositories: list[str], now: float) -> Changes:
        """A folder is reported once for each state that it rests in, so a failed load is tried again."""
        changes = Changes()
        present = {folder: config_file(folder) is not None for folder in list_models(repositories)}
        for folder, watched in list(self._watched.items()):
            if folder not in present:
                changes.gone.append(folder)
                del self._watched[folder]
            elif watched.had_config and not present[folder]:
                # Its model file may be servable alone, but taking the config away means "unload".
                changes.gone.append(folder)
                self._watched[folder] = _Watched(False, reported=fingerprint_of(folder))
        for folder, has_config in present.items():
            watched = self._watched.setdefault(folder, _Watched(has_config))
            watched.had_config = has_config
            is_due = self._follow_edits or versions_in(folder) != watched.loaded_versions
            if is_due and _has_come_to_rest(folder, watched, now):
                watched.reported = watched.fingerprint
                changes.whole.append(folder)
        return changes

    def mark_loaded(self, folder: Path, versions: tuple[int, ...]) -> None:
        """From now on only a version that comes or goes is a change, unless edits are followed."""
        if watched := self._watched.get(folder):
            watched.loaded_versions = versions


def _has_come_to_rest(folder: Path, watched: _Watched, now: float) -> bool:
    fingerprint = fingerprint_of(folder)
    if fingerprint != watched.fingerprint:
        watched.fingerprint, watched.since = fingerprint, now
    if fingerprint == watched.reported or now - watched.since < QUIET_SECONDS:
        return False
    return not any(_is_being_written(path) for path, _, _ in fingerprint)


def _is_being_written(path: str) -> bool:
    """Catches a copy that has stalled: the kernel refuses a read lease on a file that is open for writing."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            # A writer that comes during the lease raises a signal, and SIGIO would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    except OSError:  # Another user's file, or a file system with no leases.
        return False
    return False

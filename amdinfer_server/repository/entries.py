"""What Triton is shown of one model, from a load until the next load that changes it."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
import weakref
from dataclasses import replace
from pathlib import Path

from amdinfer_server.repository.copies import copy_items
from amdinfer_server.repository.folders import CONFIG, Fingerprint, entries, fingerprint_of
from amdinfer_server.repository.named_files import NamedFiles
from amdinfer_server.repository.recipes import Recipe
from amdinfer_server.repository.versions import is_version, versions_in
from amdinfer_worker.running.faults import ORIGIN

_TICK_NS = 1_000_000

log = logging.getLogger(__name__)


class Entry:
    """A copy of the files as they were loaded, in a folder that lasts as long as this object.

    A model's own code may write to its folder, so it runs in the operator's for as long as that matches.
    """

    def __init__(
        self, root: Path, recipe: Recipe, copy_limit: int, previous: Entry | None, stays_live: bool
    ) -> None:
        self.close = weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        self.origin = folder = None if recipe.is_ours else recipe.folder
        self.warnings: tuple[str, ...] = ()
        self._loaded = fingerprint_of(folder) if folder else frozenset()
        self._copy, self._links = root / (folder.name if folder else "model"), root / ".links"
        self.folders = self._copy, self._links
        self._has_code = bool(folder and not recipe.worker) and _has_code(recipe)
        self._is_live = self._has_code or bool(folder and stays_live)
        # A return to the operator's own folder would show Triton no newer file.
        self._is_direct = previous is None
        self._stamp: int = max(previous._stamp if previous else 0, _latest_change(self._loaded))
        self._copy_limit = copy_limit
        self._named: NamedFiles | None = None
        self._copy.mkdir()
        if folder:
            self._fill(folder, recipe.versions)
        for version in recipe.versions:
            (self._copy / str(version)).mkdir(exist_ok=True)
        self.renew()

    def keep_named_files(self, recipe: Recipe, allowed: list[Path]) -> None:
        """Call it after a good load."""
        if recipe.worker and not recipe.is_ours and not self._named:
            self._named = NamedFiles(
                self._copy.with_name(".named"), recipe.parameters, allowed, self._copy_limit
            )
            self._warn_of(self._named.uncopied)

    def renew(self, successor: Entry | None = None) -> None:
        """Have Triton's next load start new instances, even if it has seen `successor` since."""
        if successor:
            self._stamp, self._is_direct = max(self._stamp, successor._stamp), False
        for folder in self.folders:
            folder.mkdir(exist_ok=True)
            self._write(folder / ORIGIN, os.fsencode(self.origin or ""))

    def leave_if_edited(self, may_have_grown: bool = False) -> bool:
        """Turn to the copy, for good, if the operator's files are no longer those that were loaded."""
        is_named_edited = bool(self._named and self._named.leave_if_edited())
        if not (self._is_live and self.origin):
            return is_named_edited
        now = fingerprint_of(self.origin)
        is_edited = not now >= self._loaded if may_have_grown else now != self._loaded
        if is_edited:
            self._is_live = False
        return is_edited or is_named_edited

    def drop_dead_links(self) -> None:
        _link([], self._copy)

    def arrange(self, name: str, recipe: Recipe, instances: int) -> Path:
        """The folder in which Triton finds the model, with its config written."""
        if self._named:
            recipe = replace(recipe, parameters={**recipe.parameters, **self._named.parameters})
        folder = self._links if self._is_live else self._copy
        if self.origin and self._is_live:
            config = recipe.config_text(name, instances, versions_in(self.origin))
            self._is_direct = self._is_direct and _is_saved_as(self.origin, config)
            if self._is_direct:
                return self.origin
        if self.origin and (self._is_live or self._has_code):
            # Code may read a file of a version that is not served.
            items = _items(self.origin)
            _link([item for item in items if self._is_live or is_version(item.name)], folder)
        self._write(folder / CONFIG, recipe.config_text(name, instances, versions_in(folder)).encode())
        return folder

    def _write(self, file: Path, content: bytes) -> None:
        """Triton sees a change only in a file that is newer than all others, even future ones."""
        file.write_bytes(content)
        self._stamp = max(time.time_ns(), self._stamp + _TICK_NS)
        os.utime(file, ns=(self._stamp, self._stamp))

    def _fill(self, folder: Path, versions: tuple[int, ...]) -> None:
        items = [item for item in _items(folder) if not is_version(item.name) or int(item.name) in versions]
        self._warn_of(copy_items(items, self._copy, self._copy_limit))
        if self._has_code:  # It may reach for a neighbouring folder.
            _link(entries(folder.parent), self._copy.parent)

    def _warn_of(self, uncopied: list[Path]) -> None:
        for item in uncopied:
            warning = f"{item} is too large to keep a copy of, so a restart reads it as it is then"
            self.warnings += (f"{warning}; raise --copy-limit-mb, or make room in TMPDIR",)
            if self._copy_limit:
                log.warning("%s", self.warnings[-1])


def _latest_change(files: Fingerprint) -> int:
    latest = 0
    for path, _, _ in files:
        with contextlib.suppress(OSError):
            latest = max(latest, os.stat(path).st_mtime_ns)
    return latest


def _has_code(recipe: Recipe) -> bool:
    return any(any(Path(recipe.folder or "", str(version)).glob("**/*.py")) for version in recipe.versions)


def _items(folder: Path) -> list[Path]:
    return [item for item in entries(folder) if item.exists() and item.name.lower() not in (CONFIG, ORIGIN)]


def _link(items: list[Path], folder: Path) -> None:
    for old in entries(folder):
        if not old.exists():  # Triton cannot read a folder with a dead link.
            old.unlink()
    for item in items:
        if not os.path.lexists(folder / item.name):
            (folder / item.name).symlink_to(item)


def _is_saved_as(folder: Path, config: str) -> bool:
    saved = (folder / CONFIG).read_bytes() if (folder / CONFIG).is_file() else b""
    return saved.replace(b"\r\n", b"\n") == config.encode()

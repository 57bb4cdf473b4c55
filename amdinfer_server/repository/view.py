"""The one local repository that Triton sees: a private folder with a link for each endpoint.

So the operator's files are never rewritten, their paths never reach Triton's shell line, and one bad folder
cannot stop the others from loading.
"""

from __future__ import annotations

import itertools
import re
import threading
from collections.abc import Callable
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.repository.entries import Entry
from amdinfer_server.repository.recipes import Recipe


class View:
    """Safe to share between threads."""

    def __init__(self, path: Path, copy_limit: int, stays_live: bool = False) -> None:
        """`stays_live` is for an operator who loads edited files through Triton's own API."""
        self.path = path
        self.copies = path.with_name("copies")
        self._copy_limit = copy_limit
        self._stays_live = stays_live
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._shown: dict[str, tuple[Entry, Recipe, int]] = {}
        path.mkdir()
        self.copies.mkdir()

    def make(self, recipe: Recipe, previous: Entry | None = None) -> Entry:
        """Copy the recipe's files as they are now."""
        return Entry(self._new_root(), recipe, self._copy_limit, previous, self._stays_live)

    def show(self, name: str, entry: Entry, recipe: Recipe, instances: int) -> None:
        if recipe.is_remote:
            return
        with self._lock:
            draft = self.copies / "draft"
            draft.symlink_to(entry.arrange(name, recipe, instances))
            draft.replace(self.path / name)
            self._shown[name] = entry, recipe, instances

    def offer(self, name: str, read: Callable[[], Recipe]) -> None:
        """Show a folder that is not loaded, with no copy."""
        with self._lock:
            if not (self.path / name).exists():
                recipe = read()
                self.show(name, Entry(self._new_root(), recipe, 0, None, True), recipe, 1)

    def secure(self, name: str, may_have_grown: bool = False) -> bool:
        """See that Triton's next load of `name` gets the files that it was loaded from. True if it had to."""
        shown = self._shown.get(name)
        is_edited = bool(shown and shown[0].leave_if_edited(may_have_grown))
        with self._lock:
            if is_edited and name in self._shown:
                self.show(name, *self._shown[name])
            elif shown:
                shown[0].drop_dead_links()
        return is_edited

    def remove(self, name: str) -> None:
        with self._lock:
            self._shown.pop(name, None)
            (self.path / name).unlink(missing_ok=True)

    def in_users_terms(self, error: ServerError) -> ServerError:
        """The same error, with the operator's paths in place of ours."""
        text = str(error)
        for name, (entry, recipe, _) in list(self._shown.items()):
            if recipe.folder:
                ours = "|".join(re.escape(str(path)) for path in (self.path / name, *entry.folders))
                theirs = str(recipe.folder).replace("\\", r"\\")
                text = re.sub(rf"(?:{ours})(?![\w.-]*\w)", theirs, text)
        return type(error)(text.replace(f"{self.path}/", ""))

    def _new_root(self) -> Path:
        root = self.copies / str(next(self._numbers))
        root.mkdir()
        return root

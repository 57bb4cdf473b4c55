"""A source that needs its caller's thread works in a plain `map`, and any other stays live."""

import contextvars
import itertools
import queue
import sqlite3
import threading
from contextlib import closing
from functools import partial

import psutil
import pytest
import torch

from amdinfer_client import InferenceStage

QUERY = "values (1), (2), (3)"
SHARED = {}


def outputs(results):
    return [result["y"][0] for result in results]


def as_item(row):
    return {"x": row}


def rows_of(database):
    for row in database.execute(QUERY):
        yield as_item(row)


def through_a_global():
    def query():
        return SHARED["database"].execute(QUERY)

    yield from map(as_item, query())


class Table:
    __slots__ = ("_database",)

    def __init__(self, database):
        self._database = database

    @property
    def rows(self):
        return self._database.execute(QUERY).fetchall()

    def __iter__(self):
        return map(as_item, self.rows)


class Samples(torch.utils.data.Dataset):
    def __init__(self, database):
        self.database = database

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return as_item(self.database.execute("select ? + 1", [index]).fetchone())


def from_context(context):
    yield from rows_of(context["database"])


def installed_table():
    source = f"""class Table:
        def __init__(self, database): self.database = database
        def __iter__(self): yield from ({{"x": row}} for row in self.database.execute({QUERY!r}))"""
    exec(compile(source, "site-packages/tables.py", "exec"), names := {"__name__": "tables"})
    return names["Table"]


def started(generator):
    return itertools.chain([next(generator)], generator)


SOURCES = {
    "cursor": lambda database: ({"x": row} for row in database.execute(QUERY)),
    "argument": rows_of,
    "started": lambda database: started(rows_of(database)),
    "global": lambda _: through_a_global(),
    "attribute": Table,
    "large dict": lambda database: from_context({**dict.fromkeys(range(20)), "database": database}),
    "installed class": lambda database: installed_table()(database),
    "builtins": lambda database: map(
        as_item, itertools.islice(iter(database.execute(QUERY).fetchone, None), 9)
    ),
    "DataLoader": lambda database: torch.utils.data.DataLoader(Samples(database), None, collate_fn=dict),
}


@pytest.fixture
def database(monkeypatch):
    with closing(sqlite3.connect(":memory:")) as connection:
        monkeypatch.setitem(SHARED, "database", connection)
        yield connection


@pytest.fixture
def stage(http):
    return InferenceStage(http, "probe")


@pytest.mark.parametrize("way", SOURCES)
def test_a_source_may_read_sqlite(stage, database, way):
    assert outputs(stage.map(SOURCES[way](database))) == [2, 3, 4]


def test_a_chain_stays_with_its_first_source(stage, database):
    assert outputs(stage.map({"x": each["y"]} for each in stage.map(rows_of(database)))) == [3, 4, 5]


def test_a_source_sees_the_callers_locals_and_context(stage):
    local, variable = threading.local(), contextvars.ContextVar("variable")
    local.value = 1
    variable.set(2)
    assert outputs(stage.map({"x": [local.value]} for _ in range(2))) == [2, 2]
    assert outputs(stage.map({"x": [variable.get()]} for _ in range(2))) == [3, 3]


def test_a_source_may_take_a_lock_that_its_caller_holds(stage):
    def guarded():
        assert lock.acquire(timeout=5)
        lock.release()
        yield {"x": [1]}

    with (lock := threading.RLock()):
        assert outputs(stage.map(guarded())) == [2]


def test_an_object_that_cannot_be_searched_is_passed_over(stage, database):
    class Unbound:
        @property
        def __dict__(self):
            raise RuntimeError("working outside of a request")

    proxy = Unbound()
    assert outputs(stage.map(each for each in rows_of(database) if proxy)) == [2, 3, 4]


@pytest.mark.parametrize(
    "mode",
    [torch.enable_grad, torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu", torch.float16)],
)
def test_a_live_source_has_the_callers_torch_modes(stage, mode):
    def modes():
        product = torch.nn.Linear(1, 1)(torch.ones(1))
        return product.requires_grad, product.is_inference(), product.dtype

    seen = []
    with mode():
        list(stage.map(seen.append((modes(), threading.get_ident())) or {"x": [1]} for _ in range(1)))
        assert [(each, thread != threading.get_ident()) for each, thread in seen] == [(modes(), True)]


class Camera:
    """Only `save` needs the database."""

    def __init__(self, database):
        self.database, self.frames = database, queue.SimpleQueue()

    def __iter__(self):
        while frame := self.frames.get(timeout=10):
            yield frame

    def save(self, result):
        return self.database.execute("select ?", [float(result["y"][0])]).fetchone()[0]


def test_a_database_that_the_source_does_not_need_here_leaves_it_live(stage, database):
    def opens_its_own(camera):
        with closing(sqlite3.connect(":memory:")) as own:
            yield from (frame for frame in camera if own.execute("select 1"))

    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as free:
        for wrap in (iter, opens_its_own, lambda camera: (each for each in camera if free.execute(QUERY))):
            camera = Camera(database)
            results = stage.map(wrap(camera))
            for value in range(3):
                camera.frames.put({"x": [value]})
                assert camera.save(next(results)) == value + 1
            camera.frames.put(None)
            assert list(results) == []


def test_locals_that_any_thread_can_make_and_an_earlier_live_stage_leave_it_live(stage):
    class WithDefaults(threading.local):
        def __init__(self):
            self.session = 1

    def on_demand(camera):
        if not hasattr(plain, "session"):
            plain.session = 1
        yield from camera

    plain, with_defaults = threading.local(), WithDefaults()
    plain.session = 1
    for wrap in (
        on_demand,
        lambda camera: (each for each in camera if with_defaults.session),
        lambda camera: ({"x": r["y"] - 1} for r in stage.map((each for each in camera if plain), live=True)),
    ):
        camera = Camera(None)
        results = stage.map(wrap(camera))
        camera.frames.put({"x": [1]})
        assert outputs([next(results)]) == [2] and camera.frames.empty()
        camera.frames.put({"x": [2]})
        camera.frames.put(None)
        assert outputs(results) == [3]


def test_many_sources_take_no_file_each(stage):
    def source():
        yield {"x": [1]}
        together.wait()

    list(stage.map([{"x": [1]}]))
    before, during = psutil.Process().num_fds(), []
    together = threading.Barrier(100, lambda: during.append(psutil.Process().num_fds()), 60)
    assert outputs(stage.map(*(source() for _ in range(100)))) == [2] * 100
    assert during[0] < before + 50


def test_live_overrules_the_search_and_the_error_names_it(stage, database):
    with pytest.raises(sqlite3.ProgrammingError) as caught:
        list(stage.map(rows_of(database), live=True))
    assert "live=False" in caught.value.__notes__[0]
    threads = []
    list(stage.map((threads.append(threading.get_ident()) or {"x": [1]} for _ in range(1)), live=False))
    assert threads == [threading.get_ident()]

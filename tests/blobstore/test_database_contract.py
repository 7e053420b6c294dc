import asyncio
import os
import threading

import pytest

from blobstore.errors import FileSystemStateError, IntegrityError
from blobstore.sql import Index, Table

THINGS = Table(
    "things", {"id": "integer", "name": "text", "data": "bytes"}, indexes=(Index(("name",), "name IS NOT NULL"),)
)
PAIRS = Table("pairs", {"a": "integer", "b": "integer"}, key_length=2)


@pytest.fixture
async def database(connect):
    database = connect()
    await database.write(lambda session: [session.create(table) for table in (THINGS, PAIRS)])
    return database


def put(*numbers):
    return lambda session: session.put(THINGS, [(number, None, None) for number in numbers])


def ids(session):
    return [number for (number,) in session.execute("SELECT id FROM things ORDER BY id")]


def counters(session):
    return session.revision, session.rollbacks


async def test_values_come_back_exactly(database):
    rows = [
        (-(2**63), "", b""),
        (0, None, None),
        (1, 'it\'s ? a \\ "quoted" {x,y} NULL %s $1 \U0001f600', bytes(range(256))),
        (2**63 - 1, "é" * 500, os.urandom(2**20)),
    ]
    await database.write(lambda session: session.put(THINGS, rows))
    assert await database.read(lambda session: session.execute("SELECT * FROM things ORDER BY id")) == rows
    await database.write(lambda session: [session.empty(THINGS), *(session.put(THINGS, [row]) for row in rows)])
    stored = await database.read(lambda session: session.execute("SELECT * FROM things ORDER BY id"))
    assert stored == rows
    assert [type(value) for value in stored[2]] == [int, str, bytes]


async def test_put_replaces_and_is_seen_at_once(database):
    def work(session):
        session.put(THINGS, [(1, "old", b"old"), (2, "kept", None)])
        session.put(THINGS, [(1, "new", None)])
        session.put(THINGS, [])
        session.put(PAIRS, [(1, 2), (1, 3)])
        session.put(PAIRS, [(1, 2)])
        return session.execute("SELECT * FROM things ORDER BY id"), session.execute("SELECT * FROM pairs ORDER BY b")

    assert await database.write(work) == ([(1, "new", None), (2, "kept", None)], [(1, 2), (1, 3)])


async def test_in_takes_any_number_of_values(database):
    await database.write(lambda session: session.put(THINGS, [(n, f"n{n}", b"%d" % n) for n in range(40_000)]))

    def work(session):
        def found(column, values):
            sql = f"SELECT id FROM things WHERE id >= ? AND {column} IN (?)"
            return sorted(number for (number,) in session.execute_in(sql, values, (5,)))

        return found("id", set(range(70_000))), found("id", []), found("name", ["n7", "n1"]), found("data", [b"9"])

    assert await database.read(work) == (list(range(5, 40_000)), [], [7], [9])


async def test_text_and_bytes_are_ordered_bytewise(database):
    names = ["a", "B", "_", "a b", "ab", "Z", "é", "e", "\uffff", "\U0001f600", "a-b", "10", "9"]
    await database.write(lambda session: session.put(THINGS, [(n, s, s.encode()) for n, s in enumerate(names)]))
    for column in ("name", "data"):
        sql = f"SELECT name FROM things ORDER BY {column}"
        assert await database.read(lambda session, sql=sql: session.execute(sql)) == [(s,) for s in sorted(names)]


async def test_sums_are_plain_numbers_and_quoted_marks_are_text(database):
    await database.write(put(1, 2))
    sql = "SELECT sum(id), avg(id), count(*), '?' FROM things WHERE id < ?"
    (row,) = await database.read(lambda session: session.execute(sql, (2.5,)))
    assert [(type(value), value) for value in row] == [(int, 3), (float, 1.5), (int, 2), (str, "?")]


async def test_more_distinct_statements_than_are_kept_prepared(database):
    def work(session):
        return [session.execute(f"SELECT {number} + ?", (1,))[0][0] for number in range(700)]

    assert await database.read(work) == list(range(1, 701))


async def test_creating_twice_keeps_the_rows(database):
    await database.write(put(1))
    await database.write(lambda session: session.create(THINGS))
    assert await database.read(lambda s: (ids(s), s.has_table("things"), s.has_table("other"))) == ([1], True, False)


async def test_a_write_that_raises_keeps_nothing_and_says_so(database):
    def work(session):
        put(1)(session)
        assert ids(session) == [1]
        raise KeyError("mine")

    _, rollbacks = await database.read(counters)
    with pytest.raises(KeyError):
        await database.write(work)
    assert (await database.read(counters))[1] != rollbacks
    assert await database.read(ids) == []


async def test_a_caught_failure_leaves_the_transaction_usable(database):
    def fail_twice(session):
        for _ in range(2):
            with pytest.raises(IntegrityError, match="absent"):
                session.execute("SELECT * FROM absent")
        return ids(session)

    def work(session):
        put(1)(session)
        session.execute("INSERT INTO things VALUES (?, NULL, NULL)", (2,))
        fail_twice(session)
        with pytest.raises(FileSystemStateError, match=r"(?i)unique"):
            session.execute("INSERT INTO things VALUES (1, NULL, NULL)")
        put(3)(session)

    await database.write(work)
    assert await database.read(fail_twice) == [1, 2, 3]


async def test_a_put_that_fails_undoes_the_write(database):
    with pytest.raises(IntegrityError, match="absent"):
        await database.write(lambda session: [put(1)(session), session.put(PAIRS._replace(name="absent"), [(1, 2)])])
    assert await database.read(ids) == []


async def test_revision_changes_only_for_other_connections(database, connect):
    await database.read(ids)
    before = await database.read(counters)
    await database.write(put(1))
    assert await database.read(counters) == before
    await connect().write(put(2))
    revision, rollbacks = await database.write(counters)
    assert revision != before[0]
    assert rollbacks == before[1]


async def test_a_read_sees_one_snapshot(database, connect):
    other = connect()

    def work(session):
        with other.transaction(write=True) as writing:
            put(1)(writing)
        return ids(session)

    assert await database.read(work) == []
    assert await database.read(ids) == [1]


async def test_a_frozen_connection_keeps_its_first_snapshot(database):
    await database.write(put(1))
    frozen = database.frozen()
    try:
        assert await frozen.read(ids) == [1]
        await database.write(lambda session: [session.empty(THINGS), put(2)(session)])
        with pytest.raises(IntegrityError):
            await frozen.read(lambda session: session.execute("SELECT * FROM absent"))
        assert await frozen.read(ids) == [1]
        assert frozen.location == database.location
    finally:
        await frozen.aclose()


async def test_writers_take_turns_and_see_each_other(database, connect):
    async def count(connection):
        for _ in range(25):
            await connection.write(lambda session: put(len(ids(session)))(session))

    await asyncio.gather(*(count(connect()) for _ in range(4)))
    assert await database.read(ids) == list(range(100))


async def test_a_cancelled_caller_does_not_split_its_write(database):
    entered, release = threading.Event(), threading.Event()

    def work(session):
        put(1)(session)
        entered.set()
        release.wait()
        put(2)(session)

    task = asyncio.ensure_future(database.write(work))
    await asyncio.to_thread(entered.wait)
    task.cancel()
    release.set()
    assert await database.read(ids) == [1, 2]


async def test_an_overlay_lasts_one_transaction(database):
    await database.write(lambda session: session.put(THINGS, [(1, "stored", None), (2, "stored", None)]))

    def work(session):
        session.overlay(THINGS, [(2, "laid", b"x"), (3, "laid", None)])
        session.overlay(PAIRS, [])
        sql = "WITH wanted AS (SELECT * FROM things WHERE id > ?) SELECT id, name FROM wanted ORDER BY id DESC"
        return session.execute(sql, (0,)), session.execute("SELECT * FROM pairs")

    assert await database.read(work) == ([(3, "laid"), (2, "laid"), (1, "stored")], [])
    assert await database.read(ids) == [1, 2]


async def test_scrubbing_keeps_what_is_live(database):
    await database.write(put(1, 2))
    await database.write(lambda session: session.execute("DELETE FROM things WHERE id = 1"))
    await database.run(database.scrub)
    assert await database.run(database.structural_faults) == []
    await database.write(put(3))
    assert await database.read(ids) == [2, 3]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_parent_and_child_both_write_after_a_fork(database):
    await database.write(put(1))
    if (child := os.fork()) == 0:
        try:
            thread = threading.Thread(target=lambda: asyncio.run(database.write(put(2))))
            thread.start()
            thread.join()
            database.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    await database.write(put(3))
    assert await database.read(ids) == [1, 2, 3]


async def test_a_closed_database_refuses_work(database):
    await database.aclose()
    with pytest.raises(FileSystemStateError, match="closed"):
        await database.read(ids)

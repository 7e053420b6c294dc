"""The text index is compared with the log."""

import random

import pytest
from msgspec import json

from ledger.search import indexing, words
from ledger.search.text_index import BLOCK, pack
from ledger.verify.report import VerifyReport
from ledger.verify.text_index import check_text_index
from ledger.verify.worker import SharedWork
from tests.search.test_search import TEXTS, found, pad


async def problems(led):
    report = VerifyReport(events=await led._log.read(lambda _: led._log.state.size))
    view = led._log.frozen()
    try:
        await check_text_index(view, report, SharedWork(led._log, 0))
    finally:
        await view.blobs.packs.aclose()
        await view.database.aclose()
    return report.problems


async def change(led, statement, *parameters):
    await led._log.database.write(lambda session: session.execute(statement, parameters))


@pytest.fixture
async def indexed(led, trace):
    await trace.add_node({"type": "first"}, "a needle", files={"a.txt": "haystack"})
    await pad(trace)
    await trace.add_node({"type": "second"}, "another needle")
    assert await found(led, "needle") == ["first", "second"]
    assert await problems(led) == []
    return led


FORGERIES = {
    "row removed": ("lacks", "DELETE FROM text_terms WHERE term = ?", b"needle"),
    "every row removed": ("lacks", "DELETE FROM text_terms"),
    "file removed": ("lacks", "DELETE FROM text_terms WHERE term > ? AND term < ?", b"\x01", b"\x02"),
    "event left out": ("lacks", "UPDATE text_terms SET events = ? WHERE term = ?", pack(1 << 2), b"needle"),
    "term changed": ("lacks", "UPDATE text_terms SET term = ? WHERE term = ?", b"noodle", b"needle"),
    "row moved": ("lacks", "UPDATE text_terms SET block = 1 WHERE term = ?", b"needle"),
    "row shelved elsewhere": ("lacks", "UPDATE text_terms SET shelf = 1 WHERE term = ?", b"needle"),
    "row added": ("not in", "INSERT INTO text_terms VALUES (0, ?, 0, ?)", b"forged", pack(1 << 5)),
    "row garbled": ("not in", "UPDATE text_terms SET events = ? WHERE term = ?", b"\xff\x00", b"needle"),
    "watermark moved back": ("not in", "UPDATE text_blocks SET stop = stop - 1"),
    "watermark past the log": ("impossible", "UPDATE text_blocks SET stop = stop + 1"),
    "watermark added": ("impossible", "INSERT INTO text_blocks VALUES (1, ?)", 2 * BLOCK),
    "table dropped": ("cannot be read", "DROP TABLE text_terms"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
async def test_a_changed_index_is_detected_and_rebuild_mends_it(indexed, forgery):
    said, *statement = FORGERIES[forgery]
    await change(indexed, *statement)
    problem = (await problems(indexed))[0]
    assert problem.kind == "projection" and said in problem.message
    await indexed.rebuild()
    assert await found(indexed, "needle") == ["first", "second"]
    assert await problems(indexed) == []


async def test_a_watermark_moved_over_new_events_names_the_first_that_it_hides(indexed, trace):
    await trace.add_node({"type": "third"}, "a late needle")
    (hit,) = await indexed.search("late")
    await change(indexed, "UPDATE text_blocks SET stop = stop + 1")
    assert await found(indexed, "late") == []
    assert [(problem.event, problem.task) for problem in await problems(indexed)] == [(hit.cursor, "task")]


async def test_with_no_index_nothing_is_read(led, trace, monkeypatch):
    await pad(trace)
    monkeypatch.setattr("ledger.verify.text_index.postings_between", None)
    assert await problems(led) == []


@pytest.mark.parametrize("most_chunks", [150, 10**6])
async def test_an_honest_index_passes_however_it_grew(led, trace, monkeypatch, most_chunks):
    monkeypatch.setattr(indexing, "_MOST_CHUNKS", most_chunks)
    pick, said, other = random.Random(2), [], await led.trace("other")
    for turn in range(6):
        said.append(" ".join(f"w{pick.randrange(10**6)}" for _ in range(100)))
        for each in (trace, other):
            await each.add_node({"type": "ask", "prompt": said}, [*TEXTS.values()][turn], files={f"{turn}.txt": "x"})
        await trace.update_node_result("001", f"revised{turn}")
        await pad(trace)
        assert await found(led, f"revised{turn} prompt") == ["ask"]
        assert len(await found(led, said[0][:7], limit=0)) == 2 * turn + 2
        assert await problems(led) == []
    await led.erase("other", defer=True)
    assert await problems(led) == []
    await led.compact()
    assert len(await found(led, said[0][:7], limit=0)) == 6
    assert await problems(led) == []
    await change(led, "DELETE FROM text_terms WHERE term = ?", b"revised5")
    assert await problems(led) != []


def test_pieces_have_the_words_of_the_whole():
    pick = random.Random(3)
    parts = [*TEXTS.values(), " ", ",", "\\", "\\n", "\x1b[1;31m", "x" * 5000]
    for _ in range(20):
        stored = json.encode("".join(pick.choices(parts, k=300)))
        pieces = list(words.pieces_of(stored))
        assert b"".join(pieces) == stored and len(pieces) > 10
        assert set().union(*map(words.chunks_of, pieces)) == words.chunks_of(stored)

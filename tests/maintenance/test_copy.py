import asyncio
import json
import shutil
from pathlib import Path
from random import Random

import pytest

import ledger
from ledger.errors import AdoptionRequiredError, FileSystemStateError, InvalidInputError
from tests.support import everything_stored, run_command

LARGE = Random(1).randbytes(2 * 2**20)


class Interrupted(Exception):
    pass


@pytest.fixture(params=["sqlite", "postgres"], ids=["to-sqlite", "to-postgres"])
def destination(request, tmp_path):
    """A URL and a place for its blobs."""
    if request.param == "sqlite":
        return str(tmp_path / "copy"), None
    return request.getfixturevalue("postgres").new_url(), request.getfixturevalue("s3_url") + "-copy"


@pytest.fixture
async def filled(led, trace):
    await trace.add_node({"type": "mail", "to": "ada@example.com"}, {}, files={"large": LARGE})
    await asyncio.gather(*(trace.add_node({"type": "step"}, {"n": n}) for n in range(300)))
    return led


@pytest.fixture
def open_copy(destination, monkeypatch):
    def open_copy():
        monkeypatch.delenv("NODELEDGER_BLOBS", raising=False)
        return ledger.open(destination[0], create=False)

    return open_copy


async def step(led):
    return await (await led.trace("task")).add_node({"type": "later"}, {})


async def test_a_copy_is_whole_and_cannot_be_written_on_any_host(filled, destination, open_copy, monkeypatch, tmp_path):
    report = await filled.copy_to(destination[0], blobs=destination[1])
    assert (report.checkpoint, report.packs_copied) == (await filled.checkpoint(), 1)
    async with open_copy() as copy:
        assert await copy.checkpoint() == report.checkpoint
        assert (await copy.verify()).problems == []
        assert await copy.search(limit=0) == await filled.search(limit=0)
        trace = await copy.trace("task")
        assert await trace.load_file_bytes("node_001", "large") == LARGE
        assert (await trace.get_node("node_001")).action["to"] == "ada@example.com"
    monkeypatch.setenv("NODELEDGER_KEY", await filled.export_key())
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "another host"))
    async with open_copy() as copy:
        with pytest.raises(AdoptionRequiredError, match="is a copy of"):
            await step(copy)
        await copy.adopt()
        assert await step(copy) == await step(filled) == "node_302"
        with pytest.raises(InvalidInputError, match="can be written"):
            await filled.copy_to(destination[0])


async def test_an_interrupted_copy_is_resumed(filled, destination, open_copy):
    def interrupt(done, total):
        if done > 1:
            raise Interrupted

    with pytest.raises(Interrupted):
        await filled.copy_to(destination[0], blobs=destination[1], progress=interrupt)
    async with open_copy() as copy:
        for read in (copy.tasks, copy.rebuild):
            with pytest.raises(FileSystemStateError, match="unfinished copy"):
                await read()
    await step(filled)
    await filled._log.settle()
    report = await filled.copy_to(destination[0])
    assert (report.checkpoint, report.packs, report.packs_copied) == (await filled.checkpoint(), 1, 0)
    async with open_copy() as copy:
        assert (await copy.verify()).problems == []


async def test_a_hand_over_from_a_live_ledger_loses_nothing(url, filled, destination, open_copy, monkeypatch, tmp_path):
    monkeypatch.setenv("NODELEDGER_KEY", await filled.export_key())
    with monkeypatch.context() as patch:
        patch.setenv("NODELEDGER_HOME", str(tmp_path / "another host"))
        other = await ledger.open(url)
    acknowledged = [await step(other)]

    async def write_until_refused():
        with pytest.raises(AdoptionRequiredError, match="was handed over"):
            while True:
                acknowledged.append(await step(other))

    writing = asyncio.create_task(write_until_refused())
    await filled.copy_to(destination[0], blobs=destination[1])
    report = await filled.copy_to(destination[0], hand_over=True)
    await writing
    await other.aclose()
    assert report.checkpoint == await filled.checkpoint()
    with pytest.raises(AdoptionRequiredError):
        await step(filled)
    async with open_copy() as successor:
        assert [node.node_id for node in await successor.search(name="later", limit=0)] == acknowledged
        await step(successor)
    assert (await filled.copy_to(destination[0], hand_over=True)).events == report.events + 1
    with pytest.raises(AdoptionRequiredError, match="was handed over"):
        await filled.copy_to(tmp_path / "third", hand_over=True)
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "another host"))
    async with open_copy() as successor:
        await step(successor)
        verified = await successor.verify()
        assert (verified.problems, verified.notes) == ([], [])
        await successor.copy_to(url, hand_over=True)
    await step(filled)
    assert (await filled.verify()).events == report.events + 3


async def test_an_interrupted_hand_over_has_no_writer_until_it_is_run_again(filled, destination, open_copy):
    await filled.copy_to(destination[0], blobs=destination[1])

    def add_a_pack_then_interrupt(done, total):
        if done < total:
            raise Interrupted
        with ledger.open(filled.url) as led:
            led.trace("task").add_node({"type": "late"}, {}, files={"other": LARGE[::-1]})

    with pytest.raises(Interrupted):
        await filled.copy_to(destination[0], hand_over=True, progress=add_a_pack_then_interrupt)
    async with open_copy() as copy:
        for led in (filled, copy):
            with pytest.raises(AdoptionRequiredError):
                await step(led)
        assert (await copy.verify()).problems == []
        await filled.copy_to(destination[0], hand_over=True)
        assert await step(copy) == "node_303"
        assert (await copy.verify()).problems == []


async def test_an_update_removes_what_the_source_has_erased(filled, tmp_path):
    private = await filled.trace("private-task")
    await private.add_node({"type": "note"}, {"text": "zebracrossing"}, files={"f": LARGE[::-1]})
    await filled.copy_to(tmp_path / "copy")
    assert run_command(tmp_path / "copy", "search", "zebracrossing").exit_code == 0
    markers = [b"private-task", b"zebracrossing", LARGE[::-1][:64]]
    assert [marker in everything_stored(tmp_path / "copy") for marker in markers] == [True] * 3
    assert run_command(filled.url, "erase", "--task", "private-task", "--yes").exit_code == 0
    report = await filled.copy_to(tmp_path / "copy")
    assert report.checkpoint == await filled.checkpoint()
    assert [marker in everything_stored(tmp_path / "copy") for marker in markers] == [False] * 3


async def test_a_ledger_that_was_handed_over_erases_from_its_own_packs(filled, tmp_path, monkeypatch):
    await filled.copy_to(tmp_path / "copy", blobs=tmp_path / "packs", hand_over=True)
    monkeypatch.delenv("NODELEDGER_BLOBS", raising=False)
    assert len(list((tmp_path / "packs").iterdir())) == 1
    assert run_command(tmp_path / "copy", "erase", "--task", "task", "--yes").exit_code == 0
    assert list((tmp_path / "packs").iterdir()) == []
    assert (await filled.verify()).problems == []


async def test_a_pack_that_is_collected_under_a_copy_makes_it_look_again(url, filled, tmp_path, monkeypatch):
    doomed = await filled.trace("doomed")
    await doomed.add_node({"type": "build"}, {}, files={"other": LARGE[::-1]})
    packs = filled._log.blobs.packs
    read, before = packs.read, {name async for name in packs.names()}

    async def erase_then_read(*arguments):
        if packs.read is erase_then_read:
            packs.read = read
            assert run_command(url, "erase", "--task", "doomed", "--yes").exit_code == 0
        return await read(*arguments)

    packs.read = erase_then_read
    assert (len(before), (await filled.copy_to(tmp_path / "copy")).packs) == (2, 1)
    monkeypatch.delenv("NODELEDGER_BLOBS", raising=False)
    async with ledger.open(tmp_path / "copy") as copy:
        assert [task.task_id for task in await copy.tasks()] == ["task"]
        assert (await copy.verify()).problems == []


async def test_nothing_but_a_copy_is_overwritten(sqlite_url, tmp_path):
    async with ledger.open(sqlite_url) as led, ledger.open(tmp_path / "other") as other:
        await (await led.trace("task")).add_node({"type": "step"}, {}, files={"large": LARGE})
        await led.copy_to(tmp_path / "old")
        await step(led)
        await led.copy_to(tmp_path / "new")
        for place, blobs, words in [
            (sqlite_url, None, "the same ledger"),
            (other.url, None, "holds another ledger"),
            (tmp_path / "fresh", Path(sqlite_url) / "packs", "not empty"),
            (tmp_path / "new", tmp_path / "elsewhere", "keeps its blobs in"),
        ]:
            with pytest.raises(InvalidInputError, match=words):
                await led.copy_to(place, blobs=blobs)
        async with ledger.open(tmp_path / "old") as old:
            with pytest.raises(InvalidInputError, match="can be written"):
                await old.copy_to(sqlite_url)
            with pytest.raises(InvalidInputError, match="does not extend"):
                await old.copy_to(tmp_path / "new")
            with pytest.raises(AdoptionRequiredError):
                await old.copy_to(tmp_path / "third", hand_over=True)
        assert (await led.verify()).ok and (await other.verify()).ok


async def test_a_source_that_has_lost_a_pack_is_not_copied(sqlite_url, tmp_path):
    async with ledger.open(sqlite_url) as led:
        await (await led.trace("task")).add_node({"type": "step"}, {}, files={"large": LARGE})
        shutil.rmtree(Path(sqlite_url) / "packs")
        with pytest.raises(ledger.IntegrityError, match=r"\.pack is not in"):
            await led.copy_to(tmp_path / "copy", hand_over=True)
        await step(led)


async def test_the_command_reports_the_root_hash(url, filled, cli, tmp_path):
    said = cli("copy", url, tmp_path / "copy")
    report = json.loads(cli("copy", url, tmp_path / "copy", "--hand-over", "--json").stdout)
    assert (said.exit_code, report["events"], report["handed_over"]) == (0, 303, True)
    assert report["root"] in said.stdout
    assert "--hand-over" in said.stdout
    assert cli("copy", tmp_path / "absent", tmp_path / "nowhere").exit_code == 2
    assert not (tmp_path / "nowhere").exists()

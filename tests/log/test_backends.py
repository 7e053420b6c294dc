"""The log, on each database with each kind of packs."""

import asyncio
from functools import partial
from random import Random

import pytest

import ledger
from tests.support import run_python


@pytest.fixture
def reopen(place, packs_url):
    return partial(ledger.open, place, blobs=packs_url)


async def test_what_was_acknowledged_is_there_on_reopening(reopen, place):
    large = Random(1).randbytes(3 * 2**20)
    async with reopen() as led:
        trace = await led.trace("task", task_input="mail ada@example.com")
        node = await trace.add_node({"type": "build"}, {"ok": True}, files={"weights.bin": large})
        checkpoint = await led.checkpoint()
    async with ledger.open(place) as led:  # It remembers where its packs are.
        trace = await led.trace("task")
        assert await trace.load_file_bytes(node, "weights.bin") == large
        assert await led.checkpoint() == checkpoint
        assert (await led.verify()).problems == []


async def test_writers_that_start_together_make_one_history(reopen):
    async def write(number):
        async with reopen() as led:
            trace = await led.trace("shared")
            return [await trace.add_node({"type": f"step-{number}"}, {"n": n}) for n in range(90)]

    labels = [label for written in await asyncio.gather(*map(write, range(4))) for label in written]
    assert sorted(labels) == [f"node_{number:03d}" for number in range(1, 361)]
    async with reopen() as led:
        assert [event.index async for event in led.events()] == list(range(362))
        assert len(await led.search(name="step-2", limit=0)) == 90
        assert (await led.verify()).problems == []


async def test_a_follower_sees_each_event_of_another_writer(reopen):
    async with reopen() as writer, reopen() as follower:
        trace = await writer.trace("task")
        events = follower.events(after=2, follow=True)
        for _ in range(3):
            waiting = asyncio.ensure_future(anext(events))
            await asyncio.sleep(0.02)
            label = await trace.add_node({"type": "step"}, {})
            assert (await waiting).node_id == label
        await events.aclose()


async def test_rebuilding_does_not_disturb_a_verification(reopen):
    async with reopen() as led, reopen() as other:
        trace = await led.trace("task")
        await asyncio.gather(*(trace.add_node({"type": "step"}, {"n": n}) for n in range(2500)))
        await led._log.settle()
        report, *_ = await asyncio.gather(led.verify(), other.rebuild(), other.rebuild())
        assert report.problems == []
        assert len(await led.search(name="step", limit=0)) == 2500


def test_a_ledger_that_is_never_closed_survives_a_fork_and_exits_quietly(place, packs_url):
    script = """
        import os, sys, warnings, ledger
        sys.stderr = sys.stdout
        warnings.simplefilter("error", ResourceWarning)
        led = ledger.open(sys.argv[1], blobs=sys.argv[2] or None, key="k" * 32).__enter__()
        def add(name):
            data, trace = os.urandom(2**21), led.trace(name)
            assert trace.load_file_bytes(trace.add_node({"type": name}, {}, files={"f": data}), "f") == data
        add("before")
        if (child := os.fork()) == 0:
            add("child")
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        add("after")
        print(len(led.tasks()), led.verify().ok)
    """
    assert run_python(script, place, packs_url or "") == "3 True\n"

"""Reading only the end of a thread, and writes that share a checkpoint's commit."""

import random
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import _DeltaSnapshot

import ledger
from ledger.errors import FileSystemStateError
from ledger.integrations.langgraph import LedgerSaver, packing, records, thread as threads, timeline
from ledger.log.log import Log
from tests.integrations.graphs import chat, holder, reducers, thread
from tests.support import everything_stored


@pytest.fixture
def short_reach(monkeypatch):
    """So that a few dozen events behave as thousands do."""
    for module, name, value in (
        (threads, "MARK_EVERY", 3),
        (threads, "FIRST_READ", 4),
        (timeline, "FIRST_READ", 4),
        (records, "_RECENT", 6),
        (packing, "_MOST_READS", 8),
        (packing, "_MANY_RECORDS", 3),
    ):
        monkeypatch.setattr(module, name, value)


@pytest.fixture
def events_read(monkeypatch):
    read, events_at = [], Log.events_at

    def counting(log, session, indexes):
        read.extend(indexes)
        return events_at(log, session, indexes)

    monkeypatch.setattr(Log, "events_at", counting)
    return read


def checkpoint(identifier, **values):
    return empty_checkpoint() | {"id": identifier, "channel_values": values}


@pytest.mark.parametrize("spell", [lambda number: str(UUID(int=number)), lambda number: f"{number:03}@example.com"])
def test_a_first_read_misses_nothing_whatever_the_order_of_saving(sqlite_url, short_reach, monkeypatch, spell):
    monkeypatch.setattr(threads, "_EARLY_WRITE_WAIT", 0)
    chance, savers = random.Random(3), [LedgerSaver(sqlite_url), LedgerSaver(sqlite_url)]
    saved, writes, lists = {}, {}, {"": [], "inner": []}
    for step in range(120):
        saver, namespace = savers[chance.random() < 0.2], chance.choice(["", "", "", "inner"])
        identifier = spell(max(1, step + chance.choice([0, 0, 0, 0, -1, -30, 9])))
        if chance.random() < 0.5:
            lists[namespace].append(f"note {step} for user{step}@example.com")
            stored = checkpoint(identifier, notes=lists[namespace])
            saver.put(thread(checkpoint_ns=namespace), stored, {"run_id": f"run {step}"}, {})
            saved[namespace, identifier] = f"run {step}", lists[namespace].copy()
        elif chance.random() < 0.8 or not saved:
            config = thread(checkpoint_ns=namespace, checkpoint_id=identifier)
            saver.put_writes(config, [("notes", [step])], f"task {step:03}")
            writes.setdefault((namespace, identifier), []).append((f"task {step:03}", "notes", [step]))
        else:
            saver.delete_for_runs([saved.pop(max(saved, key=lambda address: address[1]))[0]])
        latest = max((address for address in saved if address[0] == namespace), default=None)
        asked = [(thread(checkpoint_ns=namespace), latest)]
        if saved:
            address = chance.choice(list(saved))
            asked.append((thread(checkpoint_ns=address[0], checkpoint_id=address[1]), address))
        for config, address in asked:
            found = LedgerSaver(sqlite_url).get_tuple(config)
            assert (found and (found.checkpoint["id"], found.checkpoint["channel_values"], found.pending_writes)) == (
                address and (address[1], {"notes": saved[address][1]}, writes.get(address, []))
            )


@pytest.mark.parametrize("reducer", reducers())
def test_a_long_thread_is_resumed_and_copied_by_savers_that_read_only_its_end(sqlite_url, short_reach, reducer):
    def story(open_saver, then):
        for until in (20, 21, 45):
            app = chat(open_saver(), reducers()[reducer], lambda count: f"to user{count % 7}@example.com", until)
            app.invoke({"messages": []}, thread())
        return chat(open_saver(), reducers()[reducer], until=60).invoke({"messages": []}, thread(then(open_saver())))

    def move(saver):
        saver.copy_thread("chat", "copy")
        saver.delete_thread("chat")
        return "copy"

    memory = InMemorySaver()
    expected = story(lambda: memory, lambda saver: "chat")
    assert story(lambda: LedgerSaver(sqlite_url), move) == expected
    assert chat(LedgerSaver(sqlite_url), reducers()[reducer]).get_state(thread("copy")).values == expected
    with ledger.open(sqlite_url) as led:
        assert led.verify().ok


def test_the_latest_state_needs_none_of_the_old_events(sqlite_url, events_read):
    with ledger.open(sqlite_url) as led:
        saver, config, messages = LedgerSaver(led), thread(), []
        old = {"profile": {"mail": "ann@example.com"}, "tools": [{"mail": "bob@example.com"}]}
        for step in range(500):
            messages.append(AIMessage(f"to user{step}@example.com" if step % 50 == 0 else f"reply {step}"))
            stored = checkpoint(str(UUID(int=step + 1)), messages=messages, **old)
            config = saver.put(config, stored, {"user": "cy@example.com"}, {})
            if step % 100 == 0:
                led.trace("chat").add_node({"type": "by another writer"}, step)
        events_read.clear()
        found = LedgerSaver(led).get_tuple(thread())
        assert (found.checkpoint, found.metadata) == (stored, {"user": "cy@example.com"})
        assert 0 < len(events_read) <= 2 * timeline.FIRST_READ


def test_a_checkpoint_is_found_by_its_id_also_when_two_threads_share_it(url, cli):
    saver = LedgerSaver(url)
    holder(saver).invoke({"value": 1}, thread())
    last = saver.get_tuple(thread())
    identifier = last.checkpoint["id"]
    saver.put(thread("other"), last.checkpoint | {"channel_values": {"value": 2}}, {}, {})
    assert "keep" in cli("trace", "chat", "show", identifier).stdout
    assert "other" in cli("search", "--version", identifier).stdout
    for name, value in (("chat", 1), ("other", 2)):
        assert LedgerSaver(url).get(thread(name, checkpoint_id=identifier))["channel_values"]["value"] == value
    assert cli("verify").exit_code == 0


def test_savers_that_start_a_thread_at_once_share_one_task(url):
    savers = [LedgerSaver(url) for _ in range(4)]
    assert [saver.get(thread()) for saver in savers] == [None] * 4
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: savers[n].put(thread(), checkpoint(str(n), value=[{"a": 1}]), {}, {}), range(4)))
    assert [each.checkpoint["channel_values"] for each in savers[0].list(thread())] == [{"value": [{"a": 1}]}] * 4
    with ledger.open(url) as led:
        assert [task.task_id for task in led.tasks()] == ["chat"]


def test_writes_whose_checkpoint_never_comes_are_durable_on_return(sqlite_url):
    LedgerSaver(sqlite_url).put_writes(thread(checkpoint_id="1"), [("value", 1)], "task")
    LedgerSaver(sqlite_url).put(thread(), checkpoint("1"), {}, {})
    assert LedgerSaver(sqlite_url).get_tuple(thread()).pending_writes == [("task", "value", 1)]


@pytest.mark.parametrize("fails", [False, True])
def test_early_writes_stand_or_fall_with_their_checkpoints_commit(sqlite_url, monkeypatch, fails):
    saver, commits, commit, queued = LedgerSaver(sqlite_url), [], threads.commit_blocking, threading.Event()
    config, is_early = saver.put(thread(), checkpoint("1"), {}, {}), threads.GraphThread._is_early

    def counting(*changes, **options):
        commits.append(len(changes))
        if fails:
            raise FileSystemStateError("the disk is full")
        return commit(*changes, **options)

    monkeypatch.setattr(threads, "_EARLY_WRITE_WAIT", 60)
    monkeypatch.setattr(threads, "commit_blocking", counting)
    monkeypatch.setattr(threads.GraphThread, "_is_early", lambda *arguments: queued.set() or is_early(*arguments))
    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(saver.put_writes, thread(checkpoint_id="2"), [("value", [{"a": 1}])], "task")
        assert queued.wait(60)
        outcomes = [early, pool.submit(saver.put, config, checkpoint("2"), {}, {})]
    assert commits == [2]
    assert [isinstance(each.exception(), FileSystemStateError) for each in outcomes] == [fails, fails]
    found = LedgerSaver(sqlite_url).get_tuple(thread())
    assert found.pending_writes == ([] if fails else [("task", "value", [{"a": 1}])])
    monkeypatch.setattr(threads, "commit_blocking", commit)
    saver.put(config, checkpoint("3", value=[{"a": 1}]), {}, {})
    assert LedgerSaver(sqlite_url).get(thread())["channel_values"] == {"value": [{"a": 1}]}


SECRET = "hunter2hunter"


@pytest.mark.parametrize(
    "value",
    [
        ["password", SECRET],
        [b"password", SECRET.encode()],
        _DeltaSnapshot(["password", SECRET]),
        {"name": "password", "value": SECRET, **dict.fromkeys("abcdef")},
        {"key": "password", "value": SECRET, **dict.fromkeys("abcdef")},
    ],
)
def test_a_secret_is_not_parted_from_the_name_that_gives_it_away(sqlite_url, value):
    saver = LedgerSaver(sqlite_url)
    saver.put_writes(saver.put(thread(), checkpoint("1", setting=value), {}, {}), [("setting", value)], "task")
    found = LedgerSaver(sqlite_url).get_tuple(thread())
    assert found.checkpoint["channel_values"]["setting"] == found.pending_writes[0][2] == value
    stored = everything_stored(sqlite_url)
    assert SECRET.encode() not in stored and b64encode(SECRET.encode()) not in stored


@pytest.mark.parametrize("by_the_reader", [False, True])
def test_a_listing_passes_over_a_thread_that_is_deleted_meanwhile(sqlite_url, by_the_reader):
    writer, reader = LedgerSaver(sqlite_url), LedgerSaver(sqlite_url)
    for name, identifier in (("kept", "1"), ("chat", "2"), ("kept", "3")):
        writer.put(thread(name), checkpoint(identifier, value="old"), {}, {})
    listing = reader.list(None)
    assert next(listing).checkpoint["id"] == "3"
    deleter = reader if by_the_reader else writer
    deleter.delete_thread("chat")
    deleter.put(thread(), checkpoint("2", value="new"), {}, {})
    assert [each.checkpoint["id"] for each in listing] == ["1"]


READS = {
    "get": (lambda saver: saver.get(thread()), None),
    "list": (lambda saver: list(saver.list(thread())), []),
    "history": (lambda saver: saver.get_delta_channel_history(config=thread(), channels=["a"]), {"a": {"writes": []}}),
}


@pytest.mark.parametrize("read", READS)
def test_a_thread_that_is_deleted_under_a_read_is_absent_and_not_damaged(sqlite_url, short_reach, monkeypatch, read):
    writer, refresh = LedgerSaver(sqlite_url), threads.GraphThread.refresh
    chat(writer, until=5).invoke({"messages": []}, thread())

    def then_deleted(each):
        monkeypatch.setattr(threads.GraphThread, "refresh", refresh)
        refresh(each)
        writer.delete_thread("chat")

    monkeypatch.setattr(threads.GraphThread, "refresh", then_deleted)
    ask, nothing = READS[read]
    assert ask(LedgerSaver(sqlite_url)) == nothing

import asyncio
import os
import shutil
import time
from random import Random

import pytest

import ledger
from ledger.errors import InvalidInputError
from ledger.files import intake, scan
from ledger.files.secrets import WINDOW
from tests.files.support import KEY, mutate, read_folder, settle, write_files, write_folder
from tests.support import everything_stored


async def skipped(trace, node):
    return {item["path"]: item["reason"] for item in (await trace.get_node(node)).result["skipped"]}


@pytest.fixture
def files_read(monkeypatch):
    names, open_file = [], intake.open_file
    monkeypatch.setattr(intake, "open_file", lambda folder, name: names.append(name) or open_file(folder, name))
    return names


async def test_snapshot_then_restore_is_the_identity(trace, work, tmp_path):
    random, leaves, states = Random(5), {}, {}
    for _ in range(30):
        leaves = mutate(random, leaves)
        state = leaves | {b"empty/%d" % random.randrange(3): ("folder", b"")} if random.random() < 0.5 else leaves
        write_folder(work, state)
        states[await trace.snapshot(work)] = state
    for node in random.choices(list(states), k=30):
        for folder in (work, tmp_path / node):
            assert not (await trace.restore(node, folder)).blocked
            assert read_folder(folder) == states[node]
        assert await trace.list_code_files(node) == [
            os.fsdecode(path) for path, (kind, _) in sorted(states[node].items()) if kind != "folder"
        ]


async def test_only_changed_files_are_read_also_by_another_process(url, work, files_read):
    write_files(work, {f"{folder}/{number}": f"{number}" for folder in "abc" for number in range(20)})
    settle()
    for expected in (60, 0):
        async with ledger.open(url) as led:
            trace = await led.trace("task")
            await trace.snapshot(work)
            assert len(files_read) == expected
            files_read.clear()
            write_files(work, {"b/7": f"edit {expected}"} if not expected else {})
            assert await trace.load_code_file(await trace.snapshot(work), "b/7") == ("7" if expected else "edit 0")
            assert files_read == ([] if expected else [b"7"])


@pytest.mark.parametrize("wait", [False, True])
async def test_an_edit_that_keeps_size_and_mtime_is_seen(trace, work, wait):
    file = work / "deep" / "file"
    for number in range(4):
        write_files(work, {"deep/file": str(number)})
        os.utime(file, ns=(10**18, 10**18))
        if wait:
            settle()
        assert await trace.load_code_file(await trace.snapshot(work), "deep/file") == str(number)


async def test_an_edit_within_one_tick_of_a_coarse_clock_is_seen(trace, work, monkeypatch):
    second = time.time_ns() // 10**9 * 10**9
    for module in ("scan", "disk"):
        monkeypatch.setattr(f"ledger.files.{module}.stamp_of", lambda s: (s.st_mode, s.st_size, 1, second, second))
    for text in ("one", "two"):
        write_files(work, {"file": text})
        settle()
        assert await trace.load_code_file(await trace.snapshot(work), "file") == text


async def test_settled_folders_notice_new_files_and_new_rules(trace, work):
    write_files(work, {"a/b/one.log": "", "a/.gitignore": ".gitignore\n"})
    for change, expected in [
        ({}, ["a/b/one.log"]),
        ({"a/b/two.txt": ""}, ["a/b/one.log", "a/b/two.txt"]),
        ({"a/.gitignore": ".gitignore\n*.log\n"}, ["a/b/two.txt"]),
        ({".traceconfig": "*.py\none.log"}, ["a/b/one.log"]),
    ]:
        write_files(work, change)
        settle()
        assert await trace.list_code_files(await trace.snapshot(work)) == expected


async def test_what_is_skipped_is_listed(work, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FILE_BYTES", 100)
    monkeypatch.setenv("NODELEDGER_HOME", str(work / "keys"))
    write_files(work, {"kept": "", "huge": "x" * 101, "node_modules/a": "", "lib/.git/HEAD": "", "lib/code": ""})
    os.mkfifo(work / "pipe")
    async with ledger.open(work / "records") as led:
        trace = await led.trace("task")
        node = await trace.snapshot(work)
        assert await trace.list_code_files(node) == ["kept", "lib/code"]
        assert await skipped(trace, node) == {
            "huge": "too large",
            "keys": "ledger",
            "lib/.git": "git",
            "node_modules": "generated",
            "pipe": "special",
            "records": "ledger",
        }
        write_files(work, {".traceconfig": "huge\nrecords\nlib/.git\npipe"})
        assert await trace.list_code_files(await trace.snapshot(work)) == [".traceconfig", "huge", "kept", "lib/code"]


async def test_a_ledger_in_the_directory_itself_is_left_out(work):
    write_files(work, {"code.py": ""})
    async with ledger.open(work) as led:
        trace = await led.trace("task")
        assert await trace.list_code_files(await trace.snapshot(work)) == ["code.py"]


async def test_credentials_are_masked_in_the_store_and_exact_on_disk(sqlite_url, work, tmp_path):
    url = sqlite_url
    line = b"x" * 79 + b"\n"
    # One key lies across each place where a large file might be cut.
    large = bytearray(line * (2 * WINDOW // len(line) + 100))
    for at in (WINDOW - 65536, WINDOW, 2 * WINDOW - 65536):
        large[at - 20 : at - 20 + len(KEY) + 2] = b" %s " % KEY.encode()
    leaves = {
        b".env": ("file", f"API_KEY={KEY}\nauthor = ada@example.com\n[masked:key:{'0' * 20}]".encode()),
        f"{KEY}/x".encode(): ("link", KEY.encode()),
        b"large": ("file", bytes(large)),
    }
    write_folder(work, leaves)
    async with ledger.open(url) as led:
        node = await (await led.trace("task")).snapshot(work)
    async with ledger.open(url) as led:
        trace = await led.trace("task")
        await trace.restore(node, tmp_path / "copy")
        assert read_folder(tmp_path / "copy") == leaves
        assert await trace.load_file_bytes(node, "large") == large
        assert await trace.load_code_file(node, f"{KEY}/x") == KEY
        assert KEY in await trace.diff_nodes("root", node)
        shown = await (await led.masked().find_trace("task")).diff_nodes("root", node)
        assert KEY[8:] not in shown
        assert "ada@example.com" in shown
        assert (await led.verify()).ok
    assert KEY[8:].encode() not in everything_stored(url)


async def test_a_damaged_or_stale_cache_is_ignored(url, work, home, tmp_path):
    write_files(work, {str(number): f"text {number}" for number in range(50)})
    settle()
    for _ in range(2):
        async with ledger.open(url) as led:
            trace = await led.trace("task")
            assert await trace.load_code_file(await trace.snapshot(work), "7") == "text 7"
        cached = list((home / "cache").glob("*/*"))
        assert cached
        for file in cached:
            file.write_bytes(file.read_bytes()[:-20] + b"\x01" * 20)
    shutil.rmtree(work)
    async with ledger.open(url) as led:
        with pytest.raises(InvalidInputError, match="not a directory"):
            await (await led.trace("task")).snapshot(work)


async def test_saving_a_file_never_changes_existing_children(trace):
    parent = await trace.add_node({"type": "write"}, files={"a": "1", "b": b"\xff\0"})
    child = await trace.add_node({"type": "think"})
    await trace.save_code_file(parent, "a", "2")
    later = await trace.add_node({"type": "delete"}, files={"b": None}, parent=parent)
    assert [await trace.load_code_file(node, "a") for node in (parent, child, later)] == ["2", "1", "2"]
    assert await trace.load_file_bytes(child, "b") == b"\xff\0"
    assert await trace.list_code_files(later) == ["a"]


def test_the_blocking_api(url, work):
    trace = ledger.TraceSystem(task_id="task", base_dir=url)
    trace.initialize()
    write_files(work, {"a": "1\n"})
    first = trace.snapshot(work)
    trace.save_code_file(second := trace.add_node({"type": "edit"}), "a", "1\n2\n")
    assert trace.restore(second, work).changed == ["a"]
    assert [line.node_id for line in trace.blame_file(second, "a")] == [first, second]


async def test_concurrent_nodes_on_one_handle_form_one_chain(trace):
    steps = [trace.add_node({"type": "step"}, files={str(n): "x"} if n % 3 else None) for n in range(24)]
    await asyncio.gather(*steps)
    (leaf,) = await trace.get_all_leaf_nodes()
    assert len(await trace.list_code_files(leaf)) == 16


async def test_two_writers_saving_on_one_node_lose_nothing(url):
    async with ledger.open(url) as first, ledger.open(url) as second:
        traces = [await led.trace("task") for led in (first, first, second)]
        await asyncio.gather(*(traces[n % 3].save_code_file("root", str(n), "x") for n in range(18)))
        assert len(await traces[0].list_code_files("root")) == 18


@pytest.mark.parametrize("files", [{"../x": ""}, {"a": 7}, {"a": "\ud800"}])
async def test_bad_files_add_no_node(trace, files):
    with pytest.raises(InvalidInputError):
        await trace.add_node({"type": "write"}, files=files)
    assert await trace.get_all_leaf_nodes() == ["root"]

"""Nothing acknowledged is lost."""

import asyncio
import os
import random
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import pytest

import ledger
from tests.support import python, run_python, sql

WRITER = """
    import asyncio, os, sys, ledger

    async def write(led, task, name):
        trace = await led.trace(task)
        for number in range(int(sys.argv[3])):
            label = await trace.add_node({"type": "step"}, f"{name}-{number}")
            os.write(1, f"{task} {label} {name}-{number}\\n".encode())

    async def main():
        async with ledger.open(sys.argv[1]) as led:
            name = sys.argv[2]
            await asyncio.gather(write(led, "shared", name + "s"), write(led, name, name))

    asyncio.run(main())
"""


def check_acknowledged(url, output):
    lines = [line.split() for line in output.splitlines()]
    with ledger.open(url) as led:
        trees = {task: led.find_trace(task).get_tree().tree for task in {line[0] for line in lines}}
        assert [trees[task][label].result for task, label, _ in lines] == [value for _, _, value in lines]
        for tree in trees.values():
            assert len({node.result for node in tree.values()}) == len(tree)
        assert led.verify().problems == []
    return len(lines)


def test_writers_killed_at_random_moments_lose_nothing_acknowledged(sqlite_url, tmp_path):
    generator = random.Random(7)
    with (tmp_path / "acknowledged").open("ab") as output:
        for attempt in range(3):
            before = (tmp_path / "acknowledged").stat().st_size
            writers = [
                subprocess.Popen(python(WRITER, sqlite_url, f"w{attempt}{n}", 10**6), stdout=output) for n in range(4)
            ]
            while (tmp_path / "acknowledged").stat().st_size < before + 8000:
                assert all(writer.poll() is None for writer in writers)
                time.sleep(0.01)
            for writer in writers:
                time.sleep(generator.random() * 0.15)
                writer.kill()
                writer.wait()
    assert check_acknowledged(sqlite_url, (tmp_path / "acknowledged").read_text()) > 900


def test_twelve_processes_create_and_write_one_ledger_beside_a_reader(sqlite_url):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen(python(WRITER, sqlite_url, f"w{number:02}", 40), **pipes) for number in range(12)]
    with ledger.open(sqlite_url) as led:
        while any(writer.poll() is None for writer in writers):
            led.search(limit=5)
            assert led.verify().problems == []
            time.sleep(0.2)
    outputs = [writer.communicate() for writer in writers]
    assert [writer.returncode for writer in writers] == [0] * 12, outputs
    assert check_acknowledged(sqlite_url, "".join(output for output, _ in outputs)) == 12 * 80


def test_a_forked_child_keeps_writing_after_its_parent_has_gone(url):
    output = run_python(
        """
        import os, sys, time, ledger
        trace = ledger.TraceSystem("task", sys.argv[1])
        trace.initialize()
        trace.add_node({"type": "step"}, "before")
        parent = os.getpid()
        name = "parent" if os.fork() else "child"
        for number in range(40):
            while number == 20 and name == "child" and os.getppid() == parent:
                time.sleep(0.01)
            os.write(1, f"task {trace.add_node({'type': 'step'}, f'{name}{number}')} {name}{number}\\n".encode())
        if name == "child":
            os._exit(0)
        """,
        url,
    )
    assert check_acknowledged(url, output) == 80


@pytest.mark.parametrize("ending", ["", "import os; os._exit(0)"])
def test_a_script_that_never_closes_the_ledger_exits_saved(url, ending):
    code = f"""
        import asyncio, sys, ledger
        async def start():
            return await (await ledger.open(sys.argv[1])).trace("task")
        trace = asyncio.run(start())
        print("task", asyncio.run(trace.add_node({{"type": "step"}}, "second-loop")), "second-loop", flush=True)
        {ending}
    """
    assert check_acknowledged(url, run_python(code, url, timeout=30)) == 1


def test_a_full_disk_fails_the_append_and_loses_nothing(sqlite_url):
    output = run_python(
        """
        import os, resource, signal, sys, ledger
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        trace = ledger.TraceSystem("task", sys.argv[1])
        trace.initialize()
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
        failures = 0
        for number in range(120):
            try:
                action = {"type": "step", "noise": os.urandom(2_000_000 if number == 5 else 4000)}
                print("task", trace.add_node(action, f"v{number}"), f"v{number}")
            except ledger.FileSystemStateError:
                failures += 1
                if failures == 5:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert failures == 5 and len(trace.get_path_to_node(trace.get_current_node())) == 116
        """,
        sqlite_url,
    )
    assert check_acknowledged(sqlite_url, output) == 115


async def test_the_blocking_api_works_inside_a_running_loop(url):
    trace = ledger.TraceSystem("task", url)
    trace.initialize("input")
    assert trace.get_node(trace.add_node({"type": "step"}, 1)).result == 1


async def test_a_cancelled_append_can_be_retried_without_a_duplicate(trace):
    identifier = uuid.uuid4()
    attempt = asyncio.ensure_future(trace.add_node({"type": "pay"}, id=identifier))
    await asyncio.sleep(0)
    attempt.cancel()
    assert await trace.add_node({"type": "pay"}, id=identifier) == "node_001"
    assert await trace.add_node({"type": "next"}) == "node_002"
    assert await trace.get_path_to_node("node_002") == ["root", "node_001", "node_002"]


async def test_a_bad_event_fails_alone(led):
    traces = [await led.trace(f"task {number}") for number in range(3)]
    too_many = [uuid.uuid4() for _ in range(5000)]
    outcomes = await asyncio.gather(
        *(trace.add_node({"type": "step"}, uses=too_many if trace is traces[1] else ()) for trace in traces),
        return_exceptions=True,
    )
    assert outcomes[::2] == ["node_001"] * 2 and isinstance(outcomes[1], ledger.LimitError)
    assert await traces[1].add_node({"type": "step"}) == "node_001"
    assert (await led.verify()).ok


async def test_waiting_appends_share_one_commit(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        traces = [await led.trace(f"task {number}") for number in range(50)]
        ((before,),) = sql(sqlite_url, "SELECT count(*) FROM segments")
        await asyncio.gather(*(trace.add_node({"type": "step"}) for trace in traces))
        assert sql(sqlite_url, "SELECT count(*) FROM segments")[0][0] - before < 10


async def test_a_deleted_ledger_refuses_writes_instead_of_losing_them(sqlite_url):
    first = ledger.TraceSystem("task", sqlite_url)
    first.initialize()
    shutil.rmtree(sqlite_url)
    with pytest.raises(ledger.FileSystemStateError, match="deleted or replaced"):
        first.add_node({"type": "lost"})
    second = ledger.TraceSystem("task", sqlite_url)
    second.initialize()
    assert second.add_node({"type": "kept"}) == "node_001"


async def test_a_250_megabyte_result_is_stored(sqlite_url):
    line = "".join(random.Random(1).choices("abcdefgh \n", k=999_983))
    result = "".join(f"{number}{line}" for number in range(250))
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        assert (await trace.get_node(await trace.add_node({"type": "dump"}, result))).result == result


@pytest.mark.parametrize("ending", ["", "os._exit(0)"], ids=["closed", "crashed"])
def test_read_only_storage_shows_every_acknowledged_write(sqlite_url, ending, monkeypatch):
    code = f"""
        import os, sys, ledger
        trace = ledger.TraceSystem("task", sys.argv[1])
        trace.initialize()
        for number in range(300):
            trace.add_node({{"type": "step"}}, number)
        trace.mark_node_failed("001", "late")
        {ending}
    """
    run_python(code, sqlite_url)
    before = Path(sqlite_url, "ledger.db").read_bytes()
    # Modes do not bind root, whom CI runs as.
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    with ledger.open(sqlite_url) as led:
        assert [task.nodes for task in led.tasks()] == [300]
        assert [node.node_id for node in led.search(status="failed", task="task")] == ["node_001"]
        assert len(led.search(limit=0)) == 300
        assert led.trace("task").get_node("300").result == 299
        assert led.verify().ok
        with pytest.raises(ledger.FileSystemStateError, match="read-only"):
            led.trace("task").add_node({"type": "step"})
    assert Path(sqlite_url, "ledger.db").read_bytes() == before


def test_a_small_ledger_keeps_few_free_pages_once_it_is_closed(sqlite_url):
    with ledger.open(sqlite_url) as led:
        trace = led.trace("task")
        for number in range(260):
            trace.add_node({"type": "step"}, os.urandom(300).hex() + str(number))
    ((free, pages),) = sql(sqlite_url, "SELECT * FROM pragma_freelist_count, pragma_page_count")
    assert free * 8 <= pages

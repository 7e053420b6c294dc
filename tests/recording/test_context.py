import asyncio
import json
import logging
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing.pool import ThreadPool

import pytest
from opentelemetry import baggage, context

import ledger
from tests.support import run_python


@ledger.skill
def echo(value):
    return value


def test_two_runs_share_a_thread_pool(book):
    pool, both = ThreadPoolExecutor(2), threading.Barrier(2)

    @ledger.skill
    def fan_out(name):
        both.wait()
        return list(pool.map(echo, [name] * 10))

    def agent(name):
        with ledger.run(name, baggage={"user": name}):
            fan_out(name)

    with pool, ThreadPoolExecutor(2) as agents:
        list(agents.map(agent, "ab"))
        pool.submit(echo, "later").result()
    callers = {node.task_id: node.id for node in book.nodes(name="fan_out")}
    *inside, later = book.nodes(name="echo")
    assert [(n.task_id, n.caller, n.baggage) for n in inside] == [
        (n.result, callers[n.result], {"user": n.result}) for n in inside
    ]
    assert (len(inside), later.caller, later.baggage) == (20, None, {})


async def test_tasks_and_threads_keep_the_caller_and_baggage(book, caplog):
    @ledger.skill
    async def outer():
        (thread := threading.Thread(target=echo, args=["thread"])).start()
        thread.join()
        with ThreadPool(1) as pool:
            pool.map(echo, ["pool"])
        await asyncio.get_running_loop().run_in_executor(None, echo, "executor")
        await asyncio.create_task(asyncio.to_thread(echo, "task"))

    token = context.attach(baggage.set_baggage("chat", "7"))
    with caplog.at_level(logging.DEBUG, "ledger.links"):
        await outer()
    context.detach(token)
    caller = book.node("outer").id
    assert [(node.caller, node.baggage) for node in book.nodes(name="echo")] == [(caller, {"chat": "7"})] * 4
    assert caplog.text.count(f"caller {caller}") == 4
    assert len(book.nodes(baggage={"chat": "7"})) == 5


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools_link_and_replay(book, tmp_path, method):
    (tmp_path / "agent.py").write_text("""
import json, multiprocessing, os, sys, ledger
from concurrent.futures import ProcessPoolExecutor

@ledger.skill
def draw(number):
    return os.urandom(4).hex()

if __name__ == "__main__":
    ledger.configure(sys.argv[1], masking=ledger.MaskingRules(fields=["number"]))
    processes = multiprocessing.get_context(sys.argv[2])
    with ProcessPoolExecutor(1, processes) as executor, processes.Pool(1) as pool:
        def fan_out():
            return [*executor.map(draw, [1, 1]), *pool.map(draw, [1, 1]), pool.apply(draw, [1])]
        ledger.skill("queued")(fan_out)()
        for _ in range(2):
            with ledger.run("task", resume=True, baggage={"chat": "7"}):
                print(json.dumps(fan_out()))
""")
    code = "import os, sys; os.execv(sys.executable, [sys.executable, 'agent.py', *sys.argv[1:]])"
    first, second = map(json.loads, run_python(code, book.url, method, cwd=tmp_path).splitlines())
    assert first == second and len(set(first)) == 5
    assert [(node.result, node.baggage) for node in book.nodes(task="task")] == [(one, {"chat": "7"}) for one in first]
    queued = book.node("queued")
    assert [node.caller for node in book.nodes(task=queued.task_id, name="draw")] == [queued.id] * 5
    with ledger.open(book.url, reveal=False) as led:
        assert "[masked:" in led.get_node("task:001").action["arguments"]["number"]
    assert book.verify().ok


def test_a_forked_process_in_a_run_is_durable_before_it_returns(book):
    with ledger.run("task") as run:
        child = multiprocessing.get_context("fork").Process(target=lambda: (echo("child"), os._exit(0)))
        child.start()
        child.join()
        echo("parent")
    assert [node.result for node in book.nodes(task="task")] == ["child", "parent"]
    assert run.trace.get_path_to_node(run.head) == ["root", "node_002"]


@pytest.mark.parametrize("durable", [False, True])
def test_headers_carry_the_caller_the_task_and_baggage(book, durable):
    code = """
        import json, sys, ledger
        from opentelemetry import baggage
        ledger.configure(sys.argv[1])
        work = ledger.skill("work")(lambda: None)
        with ledger.extract({name.upper(): value for name, value in json.loads(sys.argv[2]).items()}):
            work()
        assert not baggage.get_all()
        ledger.skill("after")(lambda: None)()
    """
    send = ledger.skill("send")(lambda: run_python(code, book.url, json.dumps(ledger.inject())))
    token = context.attach(baggage.set_baggage("chat", "é, =1"))
    with ledger.run("task") if durable else nullcontext():
        send()
    context.detach(token)
    sender, work, after = map(book.node, ("send", "work", "after"))
    assert (work.caller, work.task_id, work.baggage) == (sender.id, sender.task_id, {"chat": "é, =1"})
    assert (after.caller, after.baggage, sender.parent_id) == (None, {}, "root")
    assert book.verify().ok


def test_bad_headers_lose_no_call_and_take_over_no_task(book):
    with ledger.run("task"):
        echo("own")
        fresh = ledger.inject()["baggage"].split("nodeledger.task=")[1][:24] + "0" * 12
    for header in (
        "nonsense",
        "nodeledger.task=00000000-0000-0000-0000-000000000002",
        f"nodeledger.name=task,nodeledger.task={fresh}",
        f"nodeledger.name=task,nodeledger.task={fresh[:-1]}1,nodeledger.head={fresh}",
    ):
        with ledger.extract({b"baggage": header.encode(), "traceparent": None}):
            echo("guest")
    assert len(book.nodes(name="echo")) == 5
    assert [node.result for node in book.nodes(task="task")] == ["own"]
    assert book.verify().ok


def test_each_call_is_a_span_with_the_same_ids(book):
    code = """
        import json, sys, ledger
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        ledger.configure(sys.argv[1])
        provider, exporter = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        @ledger.skill
        def inner():
            yield 1
            raise ValueError("ann@example.com")
        with provider.get_tracer("app").start_as_current_span("request"):
            ledger.skill("first")(lambda: None)()
            try:
                ledger.skill("outer")(lambda: list(inner()))()
            except ValueError:
                pass
        print(json.dumps({span.name: json.loads(span.to_json()) for span in exporter.get_finished_spans()}))
    """
    printed = run_python(code, book.url)
    spans = json.loads(printed)
    for node in book.nodes():
        span = spans[node.name]
        assert (span["context"]["trace_id"], span["context"]["span_id"]) == (f"0x{node.trace_id}", f"0x{node.span_id}")
        assert span["attributes"]["nodeledger.node"] == node.id
        assert [event["name"] for event in span["events"]] == ["before_call", "after_call"]
    assert spans["inner"]["parent_id"] == spans["outer"]["context"]["span_id"]
    assert spans["outer"]["parent_id"] == spans["request"]["context"]["span_id"]
    assert spans["inner"]["status"]["status_code"] == "ERROR" and "example.com" not in printed
    assert len({node.task_id for node in book.nodes()}) == 1

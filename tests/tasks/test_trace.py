import asyncio
import inspect
import random
import uuid
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import MappingProxyType

import numpy
import pytest

import ledger
from ledger import ActionRecord, NodeState, PendingTool, PendingToolsState, ThinkingState
from ledger.tasks.change import Change
from tests.support import sql


def step(name, **arguments):
    return {"type": name, "arguments": arguments}


async def test_a_node_comes_back_as_it_was_at_the_call(led, trace):
    result = {"rows": [1]}
    adding = asyncio.ensure_future(
        trace.add_node(step("verify", op="relu"), result, {"performance": 1.5}, {"iteration": 3})
    )
    await asyncio.sleep(0)
    result["rows"].append(2)
    node = await trace.get_node(await adding)
    assert (node.node_id, node.parent_id, node.name, node.kind, node.status) == (
        "node_001",
        "root",
        "verify",
        "step",
        "completed",
    )
    assert (node.action, node.result) == (step("verify", op="relu"), {"rows": [1]})
    assert (node.metrics, node.state_snapshot) == ({"performance": 1.5}, {"iteration": 3})
    assert node.summary == "op='relu'"
    assert abs(node.started_at - datetime.now(UTC)) < timedelta(minutes=1)
    for reference in (node.id, "001", "1"):
        assert await trace.get_node(reference) == node
    assert await led.get_node(node.id) == await led.get_node("ta:001") == node


@pytest.mark.parametrize("odd", ["a\x00b", "\ud800", "[masked:email:0123456789abcdef0123]", "名字 ' \" ; %"])
async def test_odd_text_works_as_task_name_key_and_error(led, odd):
    trace = await led.trace(odd, agent=odd)
    label = await trace.add_node({"type": odd, odd: odd}, baggage={odd: odd})
    await trace.mark_node_failed(label, odd)
    node = await (await led.trace(odd)).get_node(label)
    assert (node.task_id, node.name, node.agent, node.action[odd], node.error) == (odd,) * 5
    assert [found.id for found in await led.search(baggage={odd: odd}, task=odd)] == [node.id]
    assert (await led.verify()).ok


async def test_bad_input_names_its_cause_and_adds_nothing(led, trace):
    for error, words, attempt in (
        (ledger.InvalidInputError, "mapping", lambda: trace.add_node("search")),
        (ledger.InvalidInputError, "metrics", lambda: trace.add_node(step("a"), metrics=[1])),
        (ledger.InvalidInputError, "kind", lambda: trace.add_node(step("a"), kind="other")),
        (ledger.LimitError, "512", lambda: trace.add_node(step("a" * 600))),
        (ledger.LimitError, "once it is masked", lambda: trace.add_node(step("\0" * 500))),
        (
            ledger.InvalidInputError,
            "keys id, function",
            lambda: trace.save_pending_tools("root", [{"id": 1, "function": 2}]),
        ),
        (ledger.InvalidInputError, "a str", lambda: trace.save_pending_tools(id="root", value=["c1"])),
        (ledger.InvalidInputError, "extra", lambda: trace.append_action("root", step("a") | {"extra": 1})),
        (ledger.NodeNotFoundError, "node_009", lambda: trace.add_node(step("a"), parent="node_009")),
        (ledger.NodeNotFoundError, "nope", lambda: trace.switch_node("nope")),
        (ledger.InvalidInputError, "task id", lambda: led.trace("")),
        (ledger.TraceAlreadyExistsError, "task", lambda: led.trace("task", exist_ok=False)),
        (ledger.TraceNotInitializedError, "absent", lambda: led.find_trace("absent")),
        (ledger.InvalidInputError, "not a time", lambda: led.search(since="01/02/2026")),
    ):
        with pytest.raises(error, match=words):
            await attempt()
    assert len([event async for event in led.events()]) == 2


async def test_adding_under_a_node_with_children_forks(trace):
    first = await trace.add_node(step("a"), metrics={"token_used": 10, "duration_ms": 1, "max_tokens": 9})
    left = await trace.add_node(step("b"), 1, {"token_used": 5, "duration_ms": 2, "performance": 1.0, "max_tokens": 9})
    await trace.switch_node(first)
    right = await trace.add_node(step("b"), 2, {"token_used": 7, "performance": 2.0})
    assert (await trace.get_node(first)).children == await trace.get_all_leaf_nodes() == [left, right]
    assert (await trace.find_lca(left, right), await trace.get_node_depth(right)) == (first, 2)
    assert await trace.get_best_leaf_node(metric="performance") == right
    assert await trace.get_best_leaf_node(metric="performance", minimize=True) == left
    assert await trace.get_best_leaf_node(metric="absent") is None
    comparison = await trace.compare_nodes(left, right)
    assert (comparison["fork_point"], comparison["path_2"], comparison["only_1"]) == (
        first,
        ["root", first, right],
        [left],
    )
    assert comparison["metrics_1"] == {"token_used": 15, "duration_ms": 3, "performance": 1.0, "max_tokens": 9}
    assert comparison["differences"]["result"] == (1, 2) and "action" not in comparison["differences"]
    await trace.mark_node_failed(right, "wrong output")
    assert await trace.get_best_leaf_node() == left


async def test_any_mapping_and_any_real_number_will_do_as_metrics(trace):
    first = await trace.add_node(ChainMap(step("a", n=1)), 1, MappingProxyType({"totalTokens": numpy.int64(3)}))
    best = await trace.add_node(step("b"), 1, {"performance": numpy.float32(9), "totalTokens": numpy.int64(4)})
    await trace.add_node(step("b"), 1, {"performance": 1.0}, None, None, first)
    assert await trace.get_best_leaf_node() == best
    assert (await trace.compare_nodes(best, first))["metrics_1"]["totalTokens"] == 7
    assert (await trace.get_resume_info(id=first))["action_history"][-1].arguments == {"n": 1}


async def test_updates_are_new_events_and_the_earlier_ones_stay(led, trace):
    label = await trace.add_node(step("a"), "draft", {"tokens": 1})
    await trace.mark_node_failed(label, error="boom")
    assert ((node := await trace.get_node(label)).status, node.error) == ("failed", "boom")
    await asyncio.gather(trace.update_node_result(label, "final", {"a": 1}), trace.mark_node_completed(label, {"b": 2}))
    node = await trace.get_node(label)
    assert (node.status, node.error, node.result, node.metrics) == (
        "completed",
        None,
        "final",
        {"tokens": 1, "a": 1, "b": 2},
    )
    events = [event async for event in led.events(after=2)]
    assert [event.type for event in events] == ["node", "update", "update", "update"]
    assert [part async for part in led.cat(events[0].blobs["output"])] == [b'"draft"']


async def test_one_question_forked_gives_two_branches_and_the_original_stays_whole(trace):
    first = await trace.add_node(step("plan"))
    asked = await trace.add_node(step("ask_user", message="Mail bob@example.com?"), {"user_response": "yes"})
    await trace.add_node(step("send"))
    before = await trace.get_node(asked)
    again = await trace.get_node(await trace.fork_ask_user(asked))
    assert (again.parent_id, again.action, again.result, again.status) == (first, before.action, None, "waiting")
    assert await trace.get_current_node() == again.node_id
    await trace.update_node_result(again.node_id, {"user_response": "no"})
    assert (await trace.get_node(again.node_id)).status == "completed"
    assert (await trace.get_full_action_history(again.node_id))[-1].result == {"user_response": "no"}
    assert await trace.get_node(asked) == before
    for other in (first, "root"):
        with pytest.raises(ledger.InvalidNodeStateError, match="ask_user"):
            await trace.fork_ask_user(other)


async def test_parallel_forks_finish_independently(trace):
    forks = await trace.create_parallel_forks(3, step("try"))
    assert await trace.get_current_node() == "root"
    assert [(await trace.get_node(fork)).status for fork in forks] == ["pending"] * 3
    await asyncio.gather(*(trace.complete_fork(fork, n, {"performance": n % 2}) for n, fork in enumerate(forks)))
    assert [(await trace.get_node(fork)).result for fork in forks] == [0, 1, 2]
    assert await trace.get_best_leaf_node() == forks[1]


async def test_concurrent_appends_chain_on_one_handle_and_fork_on_two(url, trace):
    labels = await asyncio.gather(*(trace.add_node(step("a", n=n)) for n in range(20)))
    assert await trace.get_path_to_node(labels[-1]) == ["root", *labels]
    async with ledger.open(url) as other:
        second, viewer = await other.trace("task"), await other.trace("task")
        mine, theirs = await trace.add_node(step("mine")), await second.add_node(step("theirs"))
        assert (await trace.get_node(labels[-1])).children == [mine, theirs]
        assert [await handle.get_current_node() for handle in (trace, second, viewer)] == [mine, theirs, theirs]


def test_threads_that_share_a_blocking_trace_form_one_chain(url):
    trace = ledger.TraceSystem("task", url)
    trace.initialize()

    def add(number):
        label = trace.add_node(step("a"), number, files={f"{number}.txt": "x"} if number % 10 == 0 else None)
        assert trace.get_current_node() >= label
        return label

    with ThreadPoolExecutor(8) as threads:
        labels = list(threads.map(add, range(300)))
    assert [trace.get_node(label).result for label in labels] == list(range(300))
    assert trace.get_node_depth(trace.get_current_node()) == 300
    assert len(trace.list_code_files(trace.get_current_node())) == 30


async def test_loops_on_several_threads_can_share_a_trace(trace):
    node = await trace.add_node(step("a"))

    async def measure(worker):
        for number in range(5):
            await asyncio.wait_for(trace.update_node_result(node, metrics={f"m{worker}_{number}": number}), 10)

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, measure(worker)) for worker in range(3)))
    assert len((await trace.get_node(node)).metrics) == 15


async def test_a_repeated_id_moves_nothing_and_loses_no_later_value(trace):
    identifier = uuid.uuid4()
    await trace.add_node(step("a"), "first", id=identifier)
    await trace.add_node(step("b"))
    assert await trace.add_node(step("a"), "bob@example.com", id=identifier) == "node_001"
    node = await trace.get_node(await trace.add_node(step("c"), "to bob@example.com"))
    assert (node.parent_id, node.result) == ("node_002", "to bob@example.com")


async def test_a_merge_carries_the_state_of_its_target(trace):
    target, source = await trace.add_node(step("a")), await trace.add_node(step("b"), parent="root", files={"f": "x"})
    await trace.save_node_state(target, {"mine": 1})
    await trace.save_pending_tools(target, [{"tool_call_id": "c1"}])
    info = await trace.get_resume_info(await trace.merge_nodes(target, source))
    assert (info["state"], len(info["pending_tools"])) == ({"mine": 1}, 1)
    await trace.copy_node_state(target, source)
    assert await trace.list_code_files(source) == []


async def test_edits_that_a_restore_set_aside_do_not_hide_a_leaf(trace, tmp_path):
    (tmp_path / "a").write_text("best")
    best = await trace.snapshot(tmp_path)
    (tmp_path / "a").write_text("a worse idea")
    assert (await trace.restore(best, tmp_path)).undo != best
    assert await trace.get_all_leaf_nodes() == [best]


async def test_baggage_given_on_a_resume_is_kept_and_a_uuid_beats_a_name(led, trace):
    await (await led.trace("task", baggage={"vip": True})).add_node(step("a"))
    assert [node.node_id for node in await led.search(baggage={"vip": True})] == ["node_001"]
    await led.trace(trace.id)
    assert (await led.find_trace(trace.id)).task_id == "task"


async def test_writers_that_amend_one_node_at_once_lose_nothing(led, trace):
    await trace.save_pending_tools("root", [{"tool_call_id": f"c{number}"} for number in range(6)])
    writers = list(enumerate([await led.trace("task") for _ in range(6)]))
    await asyncio.gather(*(writer.mark_tool_completed("root", f"c{number}") for number, writer in writers))
    await asyncio.gather(*(writer.mark_node_completed("root", {f"m{number}": 1}) for number, writer in writers))
    assert list(await trace.load_pending_tools("root")) == []
    assert len((await trace.get_node("root")).metrics) == 6


async def test_a_change_with_no_events_seals_nothing_and_loses_no_later_value(trace):
    change = Change(trace.task)
    change.encode("bob@example.com")
    await change.commit()
    assert (await trace.get_node(await trace.add_node(step("a"), "bob@example.com"))).result == "bob@example.com"


async def test_racing_creators_get_one_task(led):
    assert len({trace.id for trace in await asyncio.gather(*(led.trace("same") for _ in range(10)))}) == 1


async def test_resume_gives_the_state_of_any_node(url, trace):
    first = await trace.add_node({"type": "generate", "op": "relu"}, "ok", state_snapshot={"iteration": 1})
    await trace.save_thinking(first, ThinkingState(node_id=first, turn=1, latest_thinking="start simple"))
    await trace.append_action(first, ActionRecord("extra", "lint", {"strict": True}, "clean"))
    second = await trace.add_node(step("verify"))
    await trace.save_thinking(first, ThinkingState(latest_thinking="too late for the child"))
    await trace.save_pending_tools(
        second, PendingToolsState(second, 2, [PendingTool("c1", "run"), PendingTool("c2", "run")])
    )
    assert [await trace.mark_tool_completed(second, call) for call in ("c1", "c1", "c9")] == [True, False, False]
    async with ledger.open(url) as led:
        resumed = await led.trace("task", "ignored on a resume")
        info = await resumed.get_resume_info()
        assert (info["task_id"], info["current_node"], info["path"]) == ("task", second, ["root", first, second])
        assert [(a.tool_name, a.arguments) for a in info["action_history"]] == [
            ("user_request", {"content": "write a relu kernel"}),
            ("generate", {"op": "relu"}),
            ("lint", {"strict": True}),
            ("verify", {}),
        ]
        assert (info["thinking"].latest_thinking, info["state_snapshot"], info["state"].turn) == (
            "start simple",
            {"iteration": 1},
            2,
        )
        assert [tool.tool_call_id for tool in info["pending_tools"]] == ["c2"]
        earlier = await resumed.get_resume_info("root")
        assert (len(earlier["action_history"]), earlier["thinking"], earlier["state"].status) == (1, None, "init")


async def test_state_prompts_and_logs_are_kept_by_node(trace):
    first, second = await trace.add_node(step("a")), await trace.add_node(step("b"), parent="root")
    state = NodeState(node_id=first, turn=4, status="running", agent_info={"agent_name": "coder"})
    await trace.save_node_state(first, state)
    await trace.save_thinking(first, {"any": ("value",)})
    await trace.save_system_prompt(first, 1, "be brief")
    await trace.save_log(first, "build.log", "ok\r\n")
    assert await trace.load_node_state(first) == state
    assert (await trace.load_system_prompt(first, 1), await trace.load_system_prompt(first, 2)) == ("be brief", None)
    assert (await trace.load_log(first, "build.log"), await trace.load_log(second, "build.log")) == ("ok\r\n", None)
    await trace.copy_node_state(first, second)
    copied = await trace.load_node_state(second)
    assert (copied.node_id, copied.turn, await trace.load_thinking(second)) == (second, 4, {"any": ("value",)})


async def test_search_filters_and_pages(led):
    trace = await led.trace("shop", agent="buyer")
    for number in range(12):
        await trace.add_node(
            step("get" if number % 2 else "put"),
            {"b": number, "a": 0},
            kind="tool" if number < 3 else "step",
            version="2" if number == 4 else None,
            baggage={"user": f'{{"id": {number % 3}, "mail": "u{number % 3}@example.com"}}'},
        )
    await (await led.trace("other")).add_node(step("get"), error="no")

    async def found(**filters):
        return [int(node.node_id[5:]) for node in await led.search(**filters)]

    assert await found(task="sh", name="get") == [2, 4, 6, 8, 10, 12]
    assert await found(kind="tool") == [1, 2, 3]
    assert (await found(version="2"), await found(status="failed"), len(await found(agent="buyer"))) == ([5], [1], 12)
    assert (
        await found(baggage={"user.id": "1"}, name="get")
        == await found(baggage={"user.mail": "u1@example.com"}, name="get")
        == [2, 8]
    )
    assert await found(fingerprint=(await trace.get_node("007")).output_fingerprint) == [7]
    middle = (await trace.get_node("007")).started_at
    assert await found(task="shop", since=middle, limit=3) == [10, 11, 12]
    assert (await found(until=middle), await found(until="1h")) == ([1, 2, 3, 4, 5, 6], [])
    for filters in ({}, {"task": "shop"}, {"since": "1d"}):
        pages, before = [], None
        while page := await led.search(limit=5, before=before, **filters):
            pages, before = page + pages, page[0].cursor
        assert pages == await led.search(limit=0, **filters)


async def test_events_can_be_followed_from_a_cursor(url, led, trace):
    cursor = [event async for event in led.events()][-1].cursor
    following = led.events(after=cursor, follow=True)
    waiting = asyncio.ensure_future(anext(following))
    async with ledger.open(url) as other:
        await (await other.trace("task")).add_node(step("news"))
    event = await asyncio.wait_for(waiting, 20)
    assert (event.task_id, event.node_id, event.data["name"], event.cursor) == ("task", "node_001", "news", cursor + 1)


def test_the_blocking_trace_resumes_and_force_starts_a_new_tree(url):
    trace = ledger.TraceSystem(task_id="task", base_dir=url)
    with pytest.raises(ledger.TraceNotInitializedError):
        trace.add_node(step("early"))
    trace.initialize(task_input="go", domain="op", metadata={"k": 1})
    trace.add_node(step("a"))
    again = ledger.TraceSystem("task", url)
    again.initialize()
    assert again.get_current_node() == "node_001"
    assert again.load_node_state("root").task_info == {
        "task_id": "task",
        "task_input": "go",
        "domain": "op",
        "metadata": {"k": 1},
    }
    again.initialize(force=True)
    assert again.get_all_leaf_nodes() == ["root"]
    with pytest.raises(ledger.TraceNotInitializedError, match="afresh"):
        trace.add_node(step("out of sight"))
    with ledger.open(url) as led:
        assert [task.id for task in led.tasks()] == [again.id]
        assert led.find_trace(trace.id).get_node("001").name == "a"
        assert led.verify().ok


@pytest.mark.parametrize(
    ("asynchronous", "twin"), [(ledger.Trace, ledger.TraceSystem), (ledger.Ledger, ledger.BlockingLedger)]
)
def test_every_async_method_has_a_blocking_twin(asynchronous, twin):
    def waits(method):
        return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)

    names = {name for name, _ in inspect.getmembers(asynchronous, waits) if not name.startswith("_")}
    assert {name for name in names if not hasattr(twin, name)} <= {"open", "aclose"}


def test_every_export_resolves():
    assert all(getattr(ledger, name) for name in ledger.__all__)


def test_a_conversation_resumed_by_new_processes_is_still_stored_once(sqlite_url):
    generator, messages = random.Random(0), []
    for _ in range(40):
        messages.append(generator.randbytes(1024).hex())
        with ledger.open(sqlite_url) as led:
            led.trace("chat").add_node(step("chat", messages=messages))
    assert sql(sqlite_url, "SELECT sum(length) FROM frames")[0][0] < 40 * 2048 * 1.5

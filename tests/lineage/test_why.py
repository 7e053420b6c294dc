import json
from contextlib import suppress

import pytest

import ledger
from ledger.server.access.lookup import TaskHandles
from ledger.server.access.scoped import _ScopedLedger
from ledger.store.queries import TaskScope
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec

GOOD, BAD = "Answer in metres.\nBe brief.", "Answer in feet.\nBe brief."


def run_chain(task, *, prompt=GOOD, model="m-1", temperature=0, version="1", noise=0):
    """Five levels. The fourth is a model call, and nothing ever raises."""

    @ledger.skill
    def log(number):
        return None

    @ledger.skill
    def measure(unit):
        return {"metres": 330, "feet": 1083}[unit]

    @ledger.skill(kind="model", version=version)
    def ask(question):
        ledger.annotate(model=model, prompt=prompt, parameters={"temperature": temperature})
        usual = (prompt, model, temperature, version) == (GOOD, "m-1", 0, "1")
        return f"The tower is {measure('metres' if usual else 'feet')} high"

    @ledger.skill
    def research(topic):
        log(noise)
        return {"fact": ask(f"How high is {topic}?")}

    @ledger.skill
    def polish(notes):
        return f"{notes['fact']}."

    @ledger.skill
    def draft(topic):
        return polish(research(topic))

    @ledger.skill
    def report(topic):
        return draft(topic).upper()

    with ledger.run(task) as run:
        report("the tower")
    return f"{task}:{run.head}"


def names(steps):
    return [step.name for step in steps]


def node(led, task, name):
    return led.search(task=task, name=name)[-1].id


def test_a_changed_prompt_that_raised_nothing_is_named(configured, cli):
    good, bad = run_chain("good"), run_chain("bad", prompt=BAD, noise=1)
    assert configured.why(bad).origin is None

    found = configured.why(bad, against=good)
    assert (found.origin.name, found.origin.task_id, found.against.task_id) == ("ask", "bad", "good")
    assert (found.differences[0].field, found.differences[0].left, found.differences[0].right) == ("prompt", GOOD, BAD)
    assert names(found.path) == ["ask", "research", "polish", "draft", "report"]
    assert [edge.source for edge in found.edges] == [step.id for step in found.path[:-1]]

    shown = cli("why", "bad", "--against", "good").stdout
    assert "ask differs from the other run in its prompt" in shown and "+Answer in feet." in shown
    assert json.loads(cli("why", bad, "--against", good, "--json").stdout)["origin"]["id"] == found.origin.id

    inner = configured.why(node(configured, "bad", "polish"), against=node(configured, "good", "polish"))
    assert names(inner.path) == ["ask", "research", "polish"]


@pytest.mark.parametrize(
    ("change", "field"),
    [({"model": "m-2"}, "model"), ({"temperature": 1}, "parameters.temperature"), ({"version": "2"}, "version")],
)
def test_other_settings_are_named_also_when_both_runs_share_a_task(configured, change, field):
    run_chain("same", noise=5)
    good, bad = run_chain("same"), run_chain("same", **change)
    found = configured.why(bad, against=good)
    assert (found.origin.name, found.differences[0].field) == ("ask", field)


def test_equal_runs_do_not_differ(configured):
    found = configured.why(run_chain("one"), against=run_chain("two"))
    assert found.origin is None and "do not differ" in found.summary


async def test_steps_by_hand_are_compared_from_their_fork(led, trace):
    await trace.add_node({"type": "plan"}, "shared")
    ends = []
    for size in (64, 128):
        await trace.add_node({"type": "tile", "size": size}, f"tiled by {size}", parent="001")
        ends.append(await trace.add_node({"type": "time"}, size * 2))
    found = await led.why(f"task:{ends[1]}", against=f"task:{ends[0]}")
    assert (found.origin.node_id, found.differences[0].field) == ("node_004", "input.size")
    assert names(found.path) == ["tile", "time"]


async def test_another_answer_to_the_same_input_is_the_last_resort(led):
    for task, rate in (("good", 1.1), ("bad", 9.9)):
        trace = await led.trace(task, "convert")
        await trace.add_node({"type": "rate"}, rate)
        await trace.add_node({"type": "answer"}, rate * 2)
    found = await led.why("bad", against="good")
    assert found.origin.name == "rate" and "same input" in found.summary


def test_an_exception_is_traced_past_a_retry_to_the_call_that_raised_it(configured, cli):
    attempts = iter([OSError("flaky"), None])

    @ledger.skill
    def connect():
        if error := next(attempts):
            raise error

    @ledger.skill
    def parse():
        raise ValueError("bad \x1b[2Jheader")

    @ledger.skill
    def load():
        with suppress(OSError):
            connect()
        connect()
        parse()

    @ledger.skill
    def agent():
        try:
            load()
        except ValueError as error:
            raise RuntimeError("gave up") from error

    with pytest.raises(RuntimeError), ledger.run("job"):
        agent()
    found = configured.why(node(configured, "job", "agent"))
    assert names(found.path) == ["parse", "load", "agent"]
    assert names(found.other_failures) == ["connect"]
    shown = cli("why", "job").stdout
    assert "ValueError: bad" in shown and "\x1b" not in shown


def test_a_swallowed_failure_is_a_suspect_and_its_victim_no_cause(configured, cli):
    @ledger.skill
    def download():
        raise TimeoutError("no answer")

    @ledger.skill
    def fetch():
        with suppress(TimeoutError):
            download()
        return {"rows": [], "source": "fallback"}

    @ledger.skill
    def average(table):
        return 1 / len(table["rows"])

    @ledger.skill
    def agent():
        return average(fetch())

    with pytest.raises(ZeroDivisionError), ledger.run("job"):
        agent()
    found = configured.why(node(configured, "job", "agent"))
    assert names(found.path) == ["average", "agent"] and found.surfaced.name == "average" and not found.certain
    assert [(source.node.name, source.relation) for source in found.fed_by] == [("fetch", "data")]
    assert names(found.suspects) == ["download"]
    shown = cli("why", "job").stdout
    assert "It surfaced at job:node_003" in shown and "began" not in shown and "TimeoutError: no answer" in shown


async def test_a_call_that_never_finished_is_an_origin(led, trace):
    change = Change(trace.task)
    outer = change.start_call(NodeSpec(name="agent"))
    change.start_call(NodeSpec(name="deploy", caller=outer))
    await change.commit()
    found = await led.why((await led.search(name="agent"))[0].id)
    assert (found.origin.name, found.origin.node_id) == ("deploy", None) and "never finished" in found.summary


def test_lineage_follows_callers_and_data_both_ways(configured, cli):
    run_chain("run")
    up = configured.lineage(node(configured, "run", "polish"))
    assert set(names(up.nodes)) == {"draft", "report", "research", "ask"}
    assert not up.truncated and not up.unavailable
    assert set(names(configured.lineage(node(configured, "run", "polish"), depth=1).nodes)) == {"draft", "research"}
    down = configured.lineage(node(configured, "run", "research"), down=True)
    assert set(names(down.nodes)) == {"log", "ask", "measure", "polish", "draft"}
    few = configured.lineage("run", down=True, limit=2)
    assert few.truncated and len(few.nodes) == 2
    assert "input from run:" in cli("lineage", node(configured, "run", "polish")).stdout
    assert cli("lineage", "run", "004").stdout == cli("lineage", "run:004").stdout != ""
    assert cli("lineage", "run:999").exit_code == cli("lineage", "run", "-n", "-1").exit_code == 2


@pytest.fixture
async def across(led):
    """`writer` takes one value from `source` by its content, and declares that it uses another."""
    table = {"b": "a long enough value to be no accident", "a": 1}
    source = await led.trace("source")
    await source.add_node({"type": "table"}, table, parent="root")
    await source.add_node({"type": "notes"}, "ok", parent="root", error="stale")
    await source.add_node({"type": "chance"}, True, parent="root")
    writer = await led.trace("writer")
    action = {"type": "write", "arguments": {"tables": [dict(reversed(table.items()))], "draft": True, "state": "ok"}}
    await writer.add_node(action, "done", uses=[(await source.get_node("002")).id])


async def test_lineage_crosses_tasks_only_where_a_node_declares_it(led, across):
    up = await led.lineage("writer:001", depth=1)
    by_id = {step.id: step.name for step in up.nodes}
    assert {(by_id[e.source], e.relation) for e in up.edges} == {
        ("notes", "uses"),
        ("root", "parent"),
    }
    for label, consumers in (("001", []), ("002", ["write"]), ("003", [])):
        assert names((await led.lineage(f"source:{label}", down=True)).nodes) == consumers
    assert (await led.why("writer")).origin.name == "notes"


async def test_a_scope_hides_other_tasks_entirely(led, across):
    only_writer, only_source = (
        _ScopedLedger(led, TaskScope(tasks=(name,)), TaskHandles(led.storage)) for name in ("writer", "source")
    )
    assert names((await only_writer.lineage("writer:001")).nodes) == ["root"]
    assert (await only_source.lineage("source:001", down=True)).nodes == []
    assert (await only_writer.why("writer")).origin is None
    assert [hit.task_id for hit in await only_writer.search("accident")] == ["writer"]
    for reference in ("source:001", "source:999", (await led.get_node("source:001")).id):
        with pytest.raises(ledger.TraceSystemError, match="there is no"):
            await only_writer.compare("writer", reference)


async def test_compare_goes_down_to_what_differs(led, trace, cli):
    for temperature, mail in ((0, "ann@example.com"), (False, "bob@example.com")):
        context = {"model": "m", "parameters": {"temperature": temperature}}
        await trace.add_node({"type": "ask", "to": [1, mail]}, float("nan"), context=context)
    result = await led.compare("task:001", "task:002")
    assert [d.field for d in result.differences] == ["parameters.temperature", "input.to[1]"]
    assert result.differences[1].right == "bob@example.com"
    assert {field.name for field in result.fields if field.same} >= {"model", "output"}
    shown = cli("compare", "task:001", "task:002").stdout
    assert "input.to[1]" in shown and "example.com" not in shown


async def test_similarity_tells_a_paraphrase_from_another_subject(sqlite_url, tmp_path):
    from tests.conftest import unavailable

    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        for answer in ("The cat is asleep on the sofa.", "A kitten naps on the couch.", "Interest rates rose in May."):
            await trace.add_node({"type": "say"}, {"text": answer})
        try:
            near = await led.compare("task:001", "task:002", similarity=True)
        except (ledger.MissingExtraError, ledger.InvalidInputError) as error:
            unavailable(str(error))
        far = await led.compare("task:001", "task:003", similarity=True)
        assert near.similarity["output"] > 0.5 > 0.2 > far.similarity["output"]
        with pytest.raises(ledger.InvalidInputError, match="embedding model"):
            await led.compare("task:001", "task:002", model=str(tmp_path))


async def test_a_saved_system_prompt_and_a_lone_parameter_are_causes(led):
    for name, prompt, temperature in (("good", GOOD, 0), ("prompted", BAD, 0), ("hot", GOOD, 1)):
        trace = await led.trace(name)
        label = await trace.add_node({"type": "ask"}, name, context={"temperature": temperature, "request": name})
        await trace.save_system_prompt(label, 1, prompt)
    found = await led.why("prompted", against="good")
    assert found.summary.endswith("in its system prompt.") and found.differences[0].right == BAD
    assert (await led.why("hot", against="good")).summary.endswith("in its temperature.")


async def test_a_task_with_a_colon_in_its_id_stands_for_its_current_node(led):
    await (await led.trace("team:run")).add_node({"type": "ask"}, error="no")
    assert (await led.why("team:run")).origin.reference == "team:run:node_001"
    with pytest.raises(ledger.NodeNotFoundError):
        await led.why("team:run:002")

import asyncio
import json

import pytest
from hypothesis import given, strategies as st

import ledger
from ledger import ActionRecord, InvalidInputError
from ledger.tasks.compression import ActionCompressor, SummaryError, estimate_tokens
from tests.support import everything_stored


class Model:
    """Stands in for a model: it keeps its prompts, and replies with `reply(prompt)` or a numbered summary."""

    def __init__(self, reply=None):
        self.reply, self.prompts, self.options, self.loops = reply, [], [], set()

    async def generate(self, messages, **options):
        self.prompts.append("\n".join(message["content"] for message in messages))
        self.options.append(options)
        self.loops.add(asyncio.get_running_loop())
        return self.reply(self.prompts[-1]) if self.reply else {"content": f"gist#{len(self.prompts)}."}


def size(history, count=estimate_tokens):
    return count(json.dumps([action.to_dict() for action in history], ensure_ascii=False))


def records(count, text="some words " * 10):
    return [ActionRecord(f"a{n}", "step", {"mark": f"<{n}>"}, text) for n in range(count)]


async def grow(trace, count, start=0):
    return [await trace.add_node({"type": "step", "mark": f"<{n}>"}, "word " * 20) for n in range(start, start + count)]


@pytest.mark.parametrize("count", [0, 1, 5])
async def test_a_history_that_fits_exactly_makes_no_call(count):
    model, history = Model(), records(count)
    assert await ActionCompressor(model).compress_history(history, size(history)) == history
    assert not model.prompts


async def test_older_actions_become_one_summary_and_recent_ones_stay_whole():
    model, history = Model(), records(40)
    summary, *recent = await ActionCompressor(model, temperature=0).compress_history(history, 1000)
    covers = 40 - len(recent)
    assert (summary.tool_name, summary.result) == ("history_summary", {"summary": "gist#1."})
    assert summary.arguments == {"original_actions": covers}
    assert len(recent) > 1 and recent == history[covers:]
    assert [f"<{n}>" in model.prompts[0] for n in range(40)] == [n < covers for n in range(40)]
    assert model.options == [{"temperature": 0}]


@given(
    st.lists(st.tuples(st.text(max_size=8), st.integers(0, 200)), max_size=12),
    st.integers(250, 2000),
    st.sampled_from([estimate_tokens, len, lambda text: len(text.split())]),
    st.sampled_from(["ok", "很长" * 3000, '"\\\n' * 2000]),
)
def test_the_result_fits_whatever_the_model_and_counter(results, max_tokens, count, reply):
    history = [ActionRecord(f"a{n}", "step", {}, text * times) for n, (text, times) in enumerate(results)]
    compressor = ActionCompressor(Model(lambda _: reply), count_tokens=count)
    result = asyncio.run(compressor.compress_history(history, max_tokens))
    assert size(result, count) <= max_tokens
    whole = [action for action in result if not action.compressed]
    assert whole == history[len(history) - len(whole) :]


async def test_a_large_last_action_stays_whole_if_it_can():
    history = [*records(10), *records(1, "word " * 600)]
    assert (await ActionCompressor(Model()).compress_history(history, 1000))[1:] == history[-1:]
    (summary,) = await ActionCompressor(Model()).compress_history(history, 500)
    assert summary.arguments == {"original_actions": 11}


async def test_a_history_larger_than_the_window_is_summarised_in_parts():
    model, history = Model(), [*records(1, "漢" * 3000), *records(100)]
    summary, *recent = await ActionCompressor(model, context_window=1000).compress_history(history, 600)
    assert len(model.prompts) > 5 and max(map(estimate_tokens, model.prompts)) <= 800
    assert all(f"gist#{n}." in prompt for n, prompt in enumerate(model.prompts[1:], 1))
    seen = "".join(model.prompts)
    assert seen.count("漢") == 3000 and all(seen.count(f"<{n}>") == 1 for n in range(1, 100 - len(recent)))
    assert summary.result == {"summary": f"gist#{len(model.prompts)}."}


async def test_compressing_again_keeps_count_of_the_actions():
    compressor = ActionCompressor(Model())
    first = await compressor.compress_history(records(30), 800)
    summary, *recent = await compressor.compress_history(first + records(30), 800)
    assert summary.arguments["original_actions"] + len(recent) == 60


@pytest.mark.parametrize("max_tokens", [20, 0, -1, "100", None])
async def test_an_impossible_budget_is_refused_before_any_call(max_tokens):
    model = Model()
    with pytest.raises(InvalidInputError, match="max_tokens"):
        await ActionCompressor(model).compress_history(records(5), max_tokens)
    assert not model.prompts


def test_the_estimate_is_not_fooled_by_dense_text():
    assert estimate_tokens("要优化这个内核吗") >= 8
    assert estimate_tokens("x[i]=a*b+c;") >= 9
    assert estimate_tokens("9f86d081884c7d659a2feaa0c55ad015") >= 20
    assert estimate_tokens("the agent wrote a file and ran the tests") in range(9, 13)


async def test_descendants_reuse_a_summary_and_then_extend_it(trace, led):
    model = Model()
    await grow(trace, 30)
    first = await trace.get_compressed_history_for_llm(model)
    reopened = await led.trace("task")
    assert await reopened.get_compressed_history_for_llm(model, "030") == first

    await grow(trace, 1, 30)
    assert (await trace.get_compressed_history_for_llm(model))[:-1] == first
    sibling = await trace.add_node({"type": "other"}, parent="029")
    assert (await trace.get_compressed_history_for_llm(model, sibling))[0] == first[0]
    assert len(model.prompts) == 1

    await grow(trace, 30, 40)
    summary, *recent = later = await trace.get_compressed_history_for_llm(model)
    assert len(model.prompts) == 2 and "gist#1." in model.prompts[1] and "<0>" not in model.prompts[1]
    assert recent == (await trace.get_full_action_history())[summary.arguments["original_actions"] :]
    assert size(later) <= 2000
    assert await trace.get_compressed_history_for_llm(model, "003") == await trace.get_full_action_history("003")
    assert (await led.verify()).ok


async def test_each_budget_is_kept_with_summaries_of_other_budgets_on_record(trace):
    model = Model(lambda _: "long " * 5000)
    await grow(trace, 50)
    full = await trace.get_full_action_history()
    for max_tokens in (3000, 300, 1000, 3000, 100):
        summary, *recent = history = await trace.get_compressed_history_for_llm(model, None, max_tokens)
        assert size(history) <= max_tokens and recent == full[summary.arguments["original_actions"] :]
    assert await trace.get_compressed_history_for_llm(model, None, 10**6) == full


@pytest.mark.parametrize("change", ["result", "appended"])
async def test_a_summary_is_dropped_when_the_history_under_it_changes(trace, change):
    model = Model()
    await grow(trace, 30)
    await trace.get_compressed_history_for_llm(model)
    await trace.update_node_result("030", "a recent change")
    await trace.get_compressed_history_for_llm(model)
    assert len(model.prompts) == 1

    if change == "result":
        await trace.update_node_result("002", "corrected")
    else:
        await trace.append_action("root", {"type": "note", "result": "corrected"})
    history = await trace.get_compressed_history_for_llm(model)
    assert history[0].result == {"summary": "gist#2."}
    assert "corrected" in model.prompts[1] and "gist#1." not in model.prompts[1]
    assert sum(len(node.attachments) for node in (await trace.task.tree()).nodes) == 1


@pytest.mark.parametrize(
    ("reply", "error"),
    [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: " ", SummaryError), (lambda _: {"content": None}, SummaryError)],
)
async def test_a_failed_call_raises_and_is_not_recorded(trace, led, reply, error):
    await grow(trace, 30)
    events = (await led.verify()).events
    with pytest.raises(error):
        await trace.get_compressed_history_for_llm(Model(reply))
    assert (await led.verify()).events == events
    assert (await trace.get_compressed_history_for_llm(Model()))[0].result == {"summary": "gist#1."}


async def test_secrets_reach_neither_the_summariser_nor_storage_but_come_back(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        await trace.add_node({"type": "login", "password": "opensesame42"}, "ok")
        await grow(trace, 30)
        model = Model(lambda prompt: prompt.split('"password": ')[1][:60] + f" [masked:email:{'0' * 20}]")
        first = await trace.get_compressed_history_for_llm(model)
        assert "opensesame42" in first[0].result["summary"] and "opensesame42" not in model.prompts[0]
        assert await trace.get_compressed_history_for_llm(model) == first
        masked = await (await led.masked().trace("task")).get_compressed_history_for_llm(model)
        assert "opensesame42" not in str(masked)
    assert b"opensesame42" not in everything_stored(sqlite_url)


def test_a_blocking_trace_awaits_the_client_on_the_callers_loop(sqlite_url):
    trace, model = ledger.TraceSystem("task", sqlite_url), Model()
    trace.initialize()
    for _ in range(10):
        node = trace.add_node({"type": "step"}, "word " * 100)

    async def main():
        history = await trace.get_compressed_history_for_llm(model, node, max_tokens=500)
        assert history[0].tool_name == "history_summary" and model.loops == {asyncio.get_running_loop()}

    asyncio.run(main())

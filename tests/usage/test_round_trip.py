"""An export that is imported again costs the same, and is no second request."""

import pytest

from tests.usage.support import call, record

ADVICE = {"model": "claude-opus-4-1", "input_tokens": 500, "output_tokens": 50}
PARTS = {"cache_write_tokens": 1900, "cache_write_1h_tokens": 1900, "web_searches": 2, "other_models": [ADVICE]}


@pytest.mark.parametrize("format", ["otlp", "atif"])
async def test_an_export_keeps_what_a_reply_cost(local, tmp_path, format):
    async def costs():
        return [
            (row["model"], row["total_tokens"], row["cost_usd"]) for row in await local.stats("model", kind="model")
        ]

    answered = {"response_model": "claude-sonnet-4-5"}
    await record(local, "task", call(2410, 140, model="alias", reply=1, metrics=PARTS, context=answered))
    before = await costs()
    await local.export_to("task", format, tmp_path / "task.json")
    await local.import_files(tmp_path / "task.json")
    assert await costs() == before
    await local.erase("task")
    assert await costs() == before

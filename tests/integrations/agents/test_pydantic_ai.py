"""A wrapped agent's run as a test, and as the start of a fork."""

import pytest

import ledger
from tests.support import run_command


@pytest.fixture
def work(model, recorded):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def work(convert=str.upper, instructions="Be brief."):
        def shout(text: str) -> str:
            return convert(text)

        chat = OpenAIChatModel("large", provider=OpenAIProvider(base_url=model.url, api_key="unused"))
        return (await ledger.wrap(Agent(chat, instructions=instructions, tools=[shout])).run("shout")).output

    return work


async def test_an_exported_run_checks_the_tools_against_the_recorded_model(work, model, sqlite_url, tmp_path):
    async with ledger.run("job"):
        answer = await work()
    (file := tmp_path / "run.jsonl").write_text(run_command(sqlite_url, "export", "job", "--format", "jsonl").stdout)
    async with ledger.replay(file, live=["tool"]):
        assert await work() == answer
    with pytest.raises(ledger.ReplayError, match="shout"):
        async with ledger.replay(file, live=["tool"]):
            await work(str.lower)
    assert len(model.replies) == 2


async def test_a_fork_with_other_instructions_pays_only_for_what_follows(work, model):
    async with ledger.run("job"):
        await work()
    async with ledger.run("job", resume="node_002", on_mismatch="replay"):
        assert await work(instructions="Be kind.") == model.replies[2]["text"]
    assert len(model.replies) == 3 and "Be kind." in str(model.replies[2]["request"])

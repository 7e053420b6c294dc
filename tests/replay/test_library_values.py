import subprocess

import pydantic
import pytest

import ledger


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl
    login: pydantic.SecretStr | None = None


@ledger.skill
def parse(url: str) -> Page:
    return Page(url=url, login="".join(reversed("2retnuh")))


def test_values_that_tools_often_give_are_replayed(book):
    def agent():
        with pytest.raises(pydantic.ValidationError) as caught:
            parse("no url")
        done = ledger.skill("shell")(lambda: subprocess.run(["echo", "a"], capture_output=True))()
        return str(caught.value), parse("https://example.com/a"), vars(done)

    with ledger.run("task"):
        first = agent()
    with ledger.run("task", strict=True):
        assert agent() == first
    with ledger.open(book.url) as led:
        assert "hunter2" not in led.export("task", "jsonl")

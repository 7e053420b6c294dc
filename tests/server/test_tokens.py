import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings, strategies as st

import ledger
from ledger.api import tokens
from ledger.bridge import run_blocking
from ledger.errors import InvalidInputError
from ledger.store.queries import ListTasks, TaskScope
from tests.support import everything_stored


async def test_the_command_creates_lists_and_revokes(api, cli):
    made = cli("tokens", "create", "ci", "--role", "reader", "--task", "ci-*", "--agent", "bot", "--expires", "30d")
    headers = {"authorization": f"Bearer {made.stdout.strip()}"}
    own = await api.read("/v1/token", headers)
    assert own["scope"] == {"agents": ["bot"], "tasks": ["ci-*"]}
    assert abs(datetime.fromisoformat(own["expires_at"]) - datetime.now(UTC) - timedelta(30)) < timedelta(minutes=5)
    assert "agents bot; tasks ci-*" in cli("tokens", "list").stdout

    assert cli("tokens", "revoke", own["id"]).exit_code == 0
    assert (await api.get("/v1/token", headers=headers)).json() == {"message": "the token is revoked"}
    listed = json.loads(cli("tokens", "list", "--json").stdout)
    assert [(token["name"], token["state"]) for token in listed] == [("first", "active"), ("ci", "revoked")]
    assert cli("tokens", "revoke", "nobody").exit_code == 2
    assert cli("tokens", "reveals", "--json").stdout.strip() == "[]"
    assert (await api.led.verify()).ok


async def test_a_token_expires(http, monkeypatch):
    headers = await http.bearer("reader", expires="1h")
    assert (await http.get("/v1/tasks", headers=headers)).status_code == 200

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(minutes=61)

    monkeypatch.setattr(tokens, "datetime", Later)
    assert (await http.get("/v1/tasks", headers=headers)).json() == {"message": "the token is expired"}


def test_only_a_hash_is_stored(sqlite_url):
    with ledger.open(sqlite_url) as led:
        issued = led.create_token("ci", "reader", tasks=["for ann@example.com"])
        led.trace("leak").add_node({"type": "env"}, f"TOKEN is {issued.secret}")
        assert issued.secret not in repr(issued)
        assert led.revoke_token(issued.secret).state == "revoked"
    stored = everything_stored(sqlite_url)
    assert issued.token.id.encode() in stored
    assert issued.secret[4:].encode() not in stored and b"ann@example.com" not in stored


async def test_a_scope_can_name_a_task_whose_id_is_masked(http):
    await http.led.trace("for ann@example.com")
    await http.led.trace("for bob@example.com")
    headers = await http.bearer("reader", tasks=["for ann@example.com"])
    (task,) = await http.read("/v1/tasks", headers)
    assert task == await http.read("/v1/tasks/for ann@example.com", headers)


async def test_bad_tokens_are_not_made(local):
    for name, role, options, cause in [
        ("x", "owner", {}, "a role is one of"),
        ("", "reader", {}, "printable"),
        ("x", "reader", {"tasks": [""]}, "printable"),
        ("ann@example.com", "reader", {}, "e-mail"),
        ("x", "reader", {"expires": "2001-01-01"}, "expired already"),
        ("x", "reader", {"expires": "soon"}, "not a time"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            await local.create_token(name, role, **options)
    assert await local.tokens() == []
    assert (await local.create_token("x", "reader", agents="bot")).token.scope == TaskScope(("bot",))
    await local.create_token("x", "reader")
    with pytest.raises(InvalidInputError, match="more than one"):
        await local.revoke_token("x")


async def test_the_first_token_is_made_once(local, serving):
    async with serving(local) as first:
        await local.revoke_token(first.secret)
    async with serving(local) as second:
        assert second.server.first_token is None


async def test_a_copy_is_served_for_reading_and_left_as_it_is(sqlite_url, tmp_path, serving):
    async with ledger.open(sqlite_url) as led:
        await led.trace("task")
        checkpoint = await led.checkpoint()
    shutil.copytree(sqlite_url, tmp_path / "copy")
    async with ledger.open(tmp_path / "copy") as copy, serving(copy) as client:
        assert (await client.read("/v1/token"))["role"] == "reader"
        assert (await client.get("/v1/checkpoint")).text == checkpoint


def test_a_scope_means_the_same_in_python_and_in_sql(url):
    names = ["a", "ab", "a*", "a%", "a_", "A", "b", "aé", "a\U0001f600"]
    with ledger.open(url) as led:
        owners = {name: (None, "x", "y")[number % 3] for number, name in enumerate(names)}
        for name, agent in owners.items():
            led.trace(name, agent=agent)
        patterns = st.sampled_from([*names, "*", *(f"{name}*" for name in names)])

        @settings(max_examples=60)
        @given(st.lists(st.sampled_from("xyz"), max_size=2), st.lists(patterns, max_size=3))
        def check(agents, tasks):
            scope = TaskScope(tuple(agents), tuple(tasks))
            rows = run_blocking(led.asynchronous.storage.query(ListTasks(scope=scope)))
            assert [row.name for row in rows] == [name for name in names if scope.covers(name, owners[name])]

        check()

import pytest

from ledger.values.answers import describe_type

pytestmark = pytest.mark.anyio


async def ask(led, task):
    context = {"answer_schema": describe_type(bool)}
    await (await led.trace(task)).add_node({"type": "approve"}, status="waiting", context=context)


async def test_an_admin_answers_once_and_in_the_name_of_the_token(api):
    await ask(api.led, "ours")
    admin, path = await api.bearer("admin", "release-team"), "/v1/nodes/ours:001/answer"
    assert (await api.post(path, json={"value": "perhaps"}, headers=admin)).status_code == 400
    node = (await api.post(path, json={"value": "yes"}, headers=admin)).json()
    assert (node["result"], node["result_changed_by"]) == (True, "release-team")
    assert (await api.post(path, json={"value": False})).status_code == 409
    assert await api.read("/v1/waiting") == []
    forked = (await api.post(path, json={"value": False, "fork": True})).json()
    assert (forked["node_id"], forked["result"]) == ("node_002", False)


async def test_questions_keep_to_roles_and_scopes(api):
    await ask(api.led, "ours")
    await ask(api.led, "theirs")
    scoped = await api.bearer("admin", "scoped", tasks=["ours"])
    assert [each["task_id"] for each in await api.read("/v1/waiting", scoped)] == ["ours"]
    ours, theirs = await api.read("/v1/waiting")
    for node, headers, status in (
        (theirs, scoped, 404),
        (ours, await api.bearer("reader"), 403),
        (ours, await api.bearer("writer"), 403),
    ):
        response = await api.post(f"/v1/nodes/{node['id']}/answer", json={"value": True}, headers=headers)
        assert response.status_code == status
    assert len(await api.led.waiting()) == 2

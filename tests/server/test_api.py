import asyncio
import math
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from blobstore.errors import UnavailableError
from ledger.values.encoding import MAX_NESTING
from tests.server.spans import export, send, span
from tests.support import sql


def append(client, key=None, headers=None, **body):
    headers = (headers or {}) | ({"idempotency-key": key} if key else {})
    return client.post("/v1/nodes", json={"task": "task", "action": {"type": "step"}} | body, headers=headers)


async def test_what_is_appended_can_be_read_every_way(api):
    first = await append(api, task_input="go", result={"n": 107505301260286111}, files={"a.py": "one\n"})
    second = await append(api, action={"type": "edit"}, files={"a.py": "one\ntwo\n"}, baggage={"user": "a=b"})
    assert (first.status_code, second.json()["node_id"]) == (201, "node_002")

    node = await api.read(f"/v1/nodes/{first.json()['id']}")
    assert node == await api.read("/v1/nodes/task:001")
    assert (node["result"], node["children"]) == ({"n": 107505301260286111}, ["node_002"])
    assert (await api.get(f"/v1/blobs/{node['digests']['output']}")).json() == node["result"]
    assert (await api.read("/v1/nodes/task:root"))["action"]["arguments"] == {"content": "go"}
    assert [found["name"] for found in await api.read("/v1/search", baggage="user=a=b")] == ["edit"]
    assert (await api.get("/v1/search?baggage=user=c&baggage=user=a=b")).status_code == 400
    assert [found["name"] for found in await api.read("/v1/search", text="1075053", task="task")] == ["step"]
    compared = await api.read("/v1/compare", left="task:1", right="task:2")
    assert {"name": "name", "left": "step", "right": "edit", "same": False} in compared["fields"]
    assert await api.read("/v1/nodes/task:2/files") == ["a.py"]
    assert (await api.get("/v1/nodes/task:2/file?path=a.py")).content == b"one\ntwo\n"
    assert " one\n+two\n" in (await api.get("/v1/tasks/task/diff?a=1&b=2")).text
    blamed = await api.read("/v1/nodes/task:2/blame", path="a.py")
    assert [(line["text"], line["node_id"]) for line in blamed] == [("one", "node_001"), ("two", "node_002")]
    assert (await api.get("/v1/nodes/task:2/proof")).text == await api.led.prove("task:2")
    assert (await api.post("/v1/verify")).json()["ok"]


async def test_an_idempotency_key_adds_once(api):
    responses = await asyncio.gather(*(append(api, "k", result=1) for _ in range(8)))
    assert sorted(each.status_code for each in responses) == [200] * 7 + [201]
    assert len({(each.json()["id"], each.json()["node_id"]) for each in responses}) == 1
    assert (await append(api, "k", result=2)).status_code == 409
    assert (await append(api, "k", result=1, task="other")).status_code == 201
    assert (await append(api, "k", await api.bearer("writer"), result=1)).json()["node_id"] == "node_002"

    await append(api, "k", result=1)
    assert (await api.read(f"/v1/nodes/{(await append(api)).json()['id']}"))["parent_id"] == "node_002"


async def test_a_key_outlives_the_server(local, serving):
    headers = {"authorization": f"Bearer {(await local.create_token('bot', 'writer')).secret}"}
    for status in (201, 200):
        async with serving(local) as client:
            assert (await append(client, "k", headers)).status_code == status


async def test_appends_chain_with_each_other_and_with_other_writers(api):
    await asyncio.gather(*(append(api, result=number) for number in range(10)))
    trace = await api.led.trace("task")
    await trace.add_node({"type": "direct"})
    await append(api)
    assert await trace.get_node_depth("12") == 12
    await append(api, parent="3")
    assert await trace.get_all_leaf_nodes() == ["node_012", "node_013"]


async def test_lists_are_paged_by_cursor(api):
    for number in range(5):
        await append(api, task=f"t{number}")
    for path in ("/v1/tasks", "/v1/search"):
        newest = await api.read(path, limit=3)
        older = await api.read(path, limit=3, before=newest[0]["cursor"])
        assert [each["task_id"] for each in older + newest] == [f"t{number}" for number in range(5)]


async def test_any_task_id_can_go_in_a_path(http):
    for name in ("team/a", "a//b/", "a/diff", "50% of a:b?", "é #1", "%2F"):
        await append(http, task=name)
        assert (await http.read(f"/v1/tasks/{quote(name, safe='')}"))["task_id"] == name
        assert (await http.read(f"/v1/nodes/{quote(name, safe='')}:1"))["task_id"] == name


async def test_values_that_json_lacks_are_still_valid_json(http):
    trace = await http.led.trace("task")
    await trace.add_node({"type": "a\0b\ud800"}, {"nan": math.nan, "bytes": b"\xff", "big": 2**70})
    response = await http.get("/v1/nodes/task:1")
    assert "NaN" not in response.text.replace('"NaN"', "")
    assert (response.json()["name"], response.json()["result"]["big"]) == ("a\0b\ud800", 2**70)
    assert (await http.get("/v1/search")).status_code == 200


async def test_a_deep_value_is_kept_whole_or_refused(http):
    value = "leaf"
    for level in range(MAX_NESTING):
        value = [value] if level % 2 else {"in": value}
    assert (await append(http, result=[value])).status_code == 413
    assert (await http.read(f"/v1/nodes/{(await append(http, result=value)).json()['id']}"))["result"] == value


async def test_recorded_markup_is_never_a_page(http):
    await append(http, files={"a.html": "<script>alert(1)</script>"})
    headers = (await http.get("/v1/nodes/task:1/file?path=a.html")).headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")
    assert "sandbox" in headers["content-security-policy"]


async def test_bad_input_names_its_cause_and_writes_nothing(http):
    before = await http.led.checkpoint()
    deep = b'{"task": "t", "action": {}, "result": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"
    for request, status, cause in [
        (append(http, kind="thing"), 400, "kind"),
        (append(http, resul=1), 400, "resul"),
        (append(http, task=""), 400, "task id"),
        (append(http, parent="5"), 404, "no task"),
        (append(http, files={"../x": ""}), 400, "../x"),
        (append(http, action={"type": "x" * 600}), 413, "limit"),
        (http.post("/v1/nodes", content=b"{"), 400, "JSON"),
        (http.post("/v1/nodes", content=b'{"task": "\xff"}'), 400, "JSON"),
        (http.post("/v1/nodes", content=deep), 413, "nested"),
        (http.get("/v1/search?since=yesterday"), 400, "not a time"),
        (http.get("/v1/search?limit=5000"), 400, "limit"),
        (http.get("/v1/search?staus=failed"), 400, "staus"),
        (http.get("/v1/nodes/nonsense"), 400, "TASK:ID"),
        (http.get("/v1/blobs/12"), 400, "64 hex"),
    ]:
        response = await request
        assert (response.status_code, cause in response.json()["message"]) == (status, True), response.text
    assert await http.led.checkpoint() == before


async def test_damage_is_reported_to_each_scope_without_naming_other_tasks(http, sqlite_url):
    await append(http, task="ours")
    await append(http, task="theirs")
    headers = await http.bearer("reader", tasks=["ours"])
    await http.read("/v1/search")
    sql(sqlite_url, "UPDATE nodes SET name = 'forged' WHERE task IN (SELECT id FROM tasks WHERE name = 'theirs')")
    whole, scoped = await http.post("/v1/verify"), await http.post("/v1/verify", headers=headers)
    assert not whole.json()["ok"] and "theirs" in whole.text
    assert not scoped.json()["ok"] and "theirs" not in scoped.text and "other problems" in scoped.text


async def test_metrics_count_requests_and_spans(http):
    for _ in range(2):
        await send(http, export(span(1), span(2)))
    await http.get("/v1/tasks/private-name")
    text = (await http.get("/metrics")).text
    families = text_string_to_metric_families(text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["nodeledger_spans_total", "added"] == samples["nodeledger_spans_total", "repeated"] == 2
    assert samples["nodeledger_requests_total", "GET /v1/tasks/{task}", "404"] == 1
    assert samples[("nodeledger_events",)] == len([event async for event in http.led.events()])
    assert "private-name" not in text


async def test_without_storage_it_is_alive_but_not_ready(http, monkeypatch):
    async def unreachable(work):
        raise UnavailableError("no route to db.internal")

    with monkeypatch.context() as patch:  # Undone before the fixture closes the ledger.
        patch.setattr(http.led._log.database, "run", unreachable)
        assert (await http.get("/healthz")).status_code == 200
        for response in (await http.get("/readyz"), await append(http)):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert "db.internal" not in response.text

from tests.usage.support import call, record


async def test_statistics_counts_and_scores_keep_to_the_scope(http):
    await record(http.led, "ours", call(metrics={"cost_usd": 2}), call(ms=900, status="failed"))
    await record(http.led, "theirs", call(metrics={"cost_usd": 5}))
    reader, judge = await http.bearer("reader", tasks=["ours"]), await http.bearer("writer", "judge", tasks=["ours"])
    score = {"name": "good", "value": True, "by": "someone-else"}
    scored = await http.post("/v1/nodes/ours:1/scores", json=score, headers=judge)
    assert (scored.status_code, scored.json()["by"]) == (201, "judge")
    assert (await http.post("/v1/nodes/theirs:1/scores", json=score)).json()["by"] == "someone-else"

    assert await http.read("/v1/stats", by=["task", "model"]) == await http.led.stats(["task", "model"])
    (row,) = await http.read("/v1/stats", reader, by="model")
    assert (row["calls"], row["failures"], row["cost_usd"], row["scores"]) == (2, 1, 2, {"good": 1})
    assert await http.read("/v1/search/count", reader, score="good=1") == {"count": 1}
    assert [node["duration_ms"] for node in await http.read("/v1/search", reader, sort="duration")] == [900, 100]
    assert [task["cost_usd"] for task in await http.read("/v1/tasks", reader)] == [2]
    for query in ("by=colour", "filters=1", "score=a%3C"):
        assert (await http.get(f"/v1/stats?{query}")).status_code == 400

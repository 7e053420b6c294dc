import json

import pytest


async def test_a_record_with_no_time_has_none_and_is_kept_beside_its_neighbour(led, tmp_path):
    def prompt(day):
        message = {"role": "user", "content": "hello"}
        stamp = f"2024-01-0{day}T00:00:00Z"
        return {"type": "user", "sessionId": "s", "uuid": str(day), "timestamp": stamp, "message": message}

    lines = [{"type": "summary", "leafUuid": "1"}, prompt(1), prompt(2), {"type": "summary", "leafUuid": "2"}]
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    await led.import_files(path)
    summaries = await led.search(name="summary")
    assert [node.started_at for node in summaries] == [None, None]
    days = sorted([(await led.get_node(node.id)).timestamp[:10] for node in summaries])
    assert days == ["2024-01-01", "2024-01-02"]


async def test_a_run_with_no_times_has_only_the_durations_that_it_states(led, samples):
    path = samples / "swe-agent/marshmallow-1867-fc.traj"
    [report] = await led.import_files(path)
    stated = [step["execution_time"] * 1000 for step in json.loads(path.read_bytes())["trajectory"]]
    nodes = await led.search(limit=0)
    assert [node.duration_ms for node in nodes if node.duration_ms] == pytest.approx(stated, abs=0.001)
    steps = json.loads(await led.export(report.tasks[0], "atif"))["steps"]
    assert not any("timestamp" in step for step in steps)

import json


async def test_a_record_with_no_time_takes_that_of_its_neighbour(led, tmp_path):
    def prompt(day):
        message = {"role": "user", "content": "hello"}
        stamp = f"2024-01-0{day}T00:00:00Z"
        return {"type": "user", "sessionId": "s", "uuid": str(day), "timestamp": stamp, "message": message}

    lines = [{"type": "summary", "leafUuid": "1"}, prompt(1), prompt(2), {"type": "summary", "leafUuid": "2"}]
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, lines)))
    await led.import_files(path)
    days = sorted(str(node.started_at)[:10] for node in await led.search(name="summary"))
    assert days == ["2024-01-01", "2024-01-02"]

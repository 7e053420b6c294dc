"""Totals of real transcripts, beside a count that shares no code with the importers."""

import json


def lines(paths):
    for line in (line for path in paths for line in path.read_text().splitlines()):
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict):
            yield record


async def totals(led, paths):
    await led.import_files(*paths)
    (row,) = await led.stats()
    assert row["total_tokens"] == sum(task.tokens for task in await led.tasks()) > 0
    return [row[f"{name}_tokens"] for name in ("input", "output", "cache_read")]


async def test_claude_code(local, samples):
    paths, replies = sorted(samples.glob("claude-code-codex/claude-*")), {}
    for line in lines(paths):
        if line.get("type") == "assistant" and (usage := line["message"].get("usage")):
            names = ("input", "cache_read_input", "cache_creation_input", "output")
            fresh, read, written, made = (usage.get(f"{name}_tokens", 0) for name in names)
            key = line["message"].get("id") or line["uuid"]
            replies[key] = max(replies.get(key, ()), (fresh + read + written, made, read))
    assert await totals(local, paths) == [sum(column) for column in zip(*replies.values(), strict=True)]


async def test_codex(local, samples):
    paths, expected = sorted(samples.glob("claude-code-codex/codex-*")), [0, 0, 0]
    for path in paths:
        infos = [line["payload"].get("info") for line in lines([path]) if line.get("type") == "event_msg"]
        running = [info.get("total_token_usage", {}) for info in infos if info]
        for place, name in enumerate(("input", "output", "cached_input")):
            expected[place] += max((each.get(f"{name}_tokens", 0) for each in running), default=0)
    assert await totals(local, paths) == expected


async def test_atif(local, samples):
    def steps(run):
        return [*run["steps"], *(step for each in run.get("subagent_trajectories") or () for step in steps(each))]

    paths = sorted(samples.glob("atif/*.json"))
    metrics = [step.get("metrics") or {} for path in paths for step in steps(json.loads(path.read_text()))]
    expected = [sum(each.get(f"{name}_tokens") or 0 for each in metrics) for name in ("prompt", "completion", "cached")]
    assert await totals(local, paths) == expected

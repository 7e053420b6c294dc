import re
import shutil
from random import Random

import pytest

import ledger
from ledger.errors import InvalidInputError
from ledger.files import deltas
from ledger.files.authors import BlameLine
from tests.files.support import KEY, edit, fresh_lines, write_folder


async def step(trace, files, parent=None):
    return await trace.add_node({"type": "edit"}, files=files, parent=parent)


async def authors(trace, node, name):
    return [line.node_id for line in await trace.blame_file(node, name)]


@pytest.mark.parametrize("seed", range(4))
async def test_blame_and_merge_agree_with_git_on_random_histories(local_trace, git, home, seed):
    trace = local_trace
    random, commits, files = Random(seed), {}, {}

    async def commit(node, *parents):
        (name,) = await trace.list_code_files(node)
        files[node] = name, await trace.load_file_bytes(node, name)
        write_folder(git.folder, {name.encode(): ("file", files[node][1])})
        commits[node] = git.commit(*(commits[parent] for parent in parents), message=node)

    await commit(await step(trace, {"file": b"".join(fresh_lines(120))}))
    merges = 0
    for number in range(40):
        parent, other = random.choices(list(commits)[-6:], k=2)
        name, content = files[parent]
        if random.random() < 0.4 and parent != other:
            node = await trace.get_node(await trace.merge_nodes(parent, other))
            expected = git("merge-tree", "--write-tree", commits[parent], commits[other], check=False)
            assert (node.status == "conflict") == bool(expected.returncode)
            if node.status != "conflict":
                await commit(node.node_id, parent, other)
                assert git("write-tree").stdout == expected.stdout
                merges += 1
        else:
            new_name = f"moved/{number}" if random.random() < 0.12 else name
            changes = {name: None, new_name: b"".join(edit(random, content.splitlines(keepends=True), 2))}
            await commit(await step(trace, changes, parent), parent)
    assert merges > 2
    labels = {commit: node for node, commit in commits.items()}
    for node in random.sample(list(commits), len(commits)):
        name, content = files[node]
        alone = await trace.blame_file(node, name)
        if random.random() < 0.4:
            shutil.rmtree(home / "cache", ignore_errors=True)
        assert await trace.blame_all_files(node) == {name: alone}
        expected = re.findall(r"^\w{40}", git("blame", "-p", commits[node], "--", name).stdout.decode(), re.MULTILINE)
        assert [(line.line, line.text, line.node_id) for line in alone] == [
            (index + 1, text, labels[commit])
            for index, (text, commit) in enumerate(zip(content.decode().splitlines(), expected, strict=True))
        ]


@pytest.mark.parametrize("line", ["total += values[{}]\n", "total += 1\n"])
async def test_the_right_one_of_fifty_similar_lines(trace, line):
    lines = [line.format(number) for number in range(50)]
    first = await step(trace, {"a": "".join(lines)})
    lines[31] = lines[31].replace("+", "-")
    second = await step(trace, {"a": "".join(lines)})
    assert await authors(trace, second, "a") == [first] * 31 + [second] + [first] * 18


async def test_a_file_saved_on_a_parent_afterwards_does_not_shift_the_blame(trace):
    parent = await step(trace, {"a": "1\n2\n"})
    child = await step(trace, {"a": "1\n2\n3\n"})
    assert await authors(trace, parent, "a") == [parent, parent]
    await trace.save_code_file(parent, "a", "3\n")
    assert await authors(trace, child, "a") == [parent, parent, child]
    assert await authors(trace, parent, "a") == [parent]


async def test_an_edit_saved_by_a_restore_is_external(trace, work):
    first = await step(trace, {"a": "1\n"})
    await trace.restore(first, work)
    (work / "a").write_text("1\nby hand\n")
    undo = (await trace.restore(first, work)).undo
    assert [(line.node_id, line.kind) for line in await trace.blame_file(undo, "a")] == [
        (first, "step"),
        (undo, "external"),
    ]


async def test_a_masked_key_of_many_lines_keeps_the_numbering(led, trace):
    text = f"-----BEGIN PRIVATE KEY-----\r\n{'QUJD' * 16}\r\n-----END PRIVATE KEY-----\r\nkey = '{KEY}'\r\n"
    first = await step(trace, {"a": text})
    second = await step(trace, {"a": text + "end"})
    assert [line.text for line in await trace.blame_file(second, "a")] == [*text.splitlines(), "end"]
    shown = await (await led.masked().find_trace("task")).blame_file(second, "a")
    assert [line.node_id for line in shown] == [first] * 4 + [second]
    assert not any(KEY in line.text or "QUJD" in line.text for line in shown)


async def test_history_and_all_files(trace):
    first = await step(trace, {"a": "1\n2\n3\n", "image": b"\0", "empty": ""})
    await step(trace, {"other": "x"})
    edited = await step(trace, {"a": "1\n2\n3\n4\n"})
    renamed = await step(trace, {"a": None, "b": "1\n2\n3\n4\n"})
    assert list(await trace.blame_all_files(renamed)) == ["b", "empty", "other"]
    deleted = await step(trace, {"b": None})
    assert [
        (item.node_id, item.path, item.change) for item in await trace.file_history(await step(trace, {}), "b")
    ] == [
        (first, "a", "added"),
        (edited, "a", "modified"),
        (renamed, "b", "renamed"),
        (deleted, "b", "deleted"),
    ]
    for name, cause in [("image", "binary"), ("a", "no file")]:
        with pytest.raises(InvalidInputError, match=cause):
            await trace.blame_file(renamed, name)


async def test_the_cache_is_extended_and_can_be_dropped(url, home, monkeypatch):
    diffs, diff_bytes = [], deltas.diff_bytes
    monkeypatch.setattr(deltas, "diff_bytes", lambda old, new: diffs.append(1) or diff_bytes(old, new))
    nodes = []
    for steps, drop, expected in [(10, False, 9), (0, False, 0), (1, False, 1), (0, True, 10)]:
        if drop:
            shutil.rmtree(home / "cache")
        diffs.clear()
        async with ledger.open(url) as led:
            trace = await led.trace("task")
            for _ in range(steps):
                nodes.append(await step(trace, {"a": "".join(f"{line}\n" for line in range(len(nodes) + 1))}))
            assert await authors(trace, nodes[-1], "a") == nodes
        assert len(diffs) == expected


async def test_a_line_names_its_action_agent_and_model(trace):
    node = await trace.add_node({"type": "write"}, files={"a": "1"}, agent="coder", context={"model": "small"})
    assert await trace.blame_file(node, "a") == [
        BlameLine(1, "1", node, "write", "coder", "small", "step", False, node)
    ]


async def test_blaming_all_files_equals_blaming_each(local_trace, home):
    trace, random = local_trace, Random(9)
    nodes = [await step(trace, {name: b"".join(fresh_lines(30)) for name in "abcde"})]
    for _ in range(60):
        parent, other = random.choices(nodes[-8:], k=2)
        name = random.choice(await trace.list_code_files(parent))
        lines = edit(random, (await trace.load_file_bytes(parent, name)).splitlines(keepends=True))
        changes = {name: None, name + "x" * (random.random() < 0.1): b"".join(lines)}
        nodes.append(
            await (trace.merge_nodes(parent, other) if random.random() < 0.3 else step(trace, changes, parent))
        )
    for node in nodes[::-6]:
        each = {name: await trace.blame_file(node, name) for name in await trace.list_code_files(node)}
        shutil.rmtree(home / "cache", ignore_errors=True)
        assert await trace.blame_all_files(node) == each

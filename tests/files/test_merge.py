from random import Random

import pytest

from ledger.errors import InvalidInputError
from tests.files.support import fresh_lines, mutate, read_folder, write_folder

TEXT = "".join(f"line {number}\n" for number in range(12))
TOP, BOTTOM = TEXT.replace("line 0", "top"), TEXT.replace("line 11", "bottom")
BOTH = TOP.replace("line 11", "bottom")
MARKED = "<<<<<<< node_002\nours\n=======\ntheirs\n>>>>>>> node_003\n"


async def step(trace, parent, files, **more):
    return await trace.add_node({"type": "edit"}, files=files, parent=parent, **more)


async def files_of(trace, node):
    return {name: await trace.load_code_file(node, name) for name in await trace.list_code_files(node)}


CLEAN = {
    "edits apart": ({"a": TOP}, {"a": BOTTOM}, {"a": BOTH}),
    "adds": ({"x": "1"}, {"d/y": "2"}, {"a": TEXT, "x": "1", "d/y": "2"}),
    "same add": ({"x": "1"}, {"x": "1"}, {"a": TEXT, "x": "1"}),
    "delete": ({"x": "1"}, {"a": None}, {"x": "1"}),
    "both delete": ({"a": None}, {"a": None}, {}),
    "we rename": ({"a": None, "d/b": TOP}, {"a": BOTTOM}, {"d/b": BOTH}),
    "they rename": ({"a": TOP}, {"a": None, "b": BOTTOM}, {"b": BOTH}),
    "same rename": ({"a": None, "b": TOP}, {"a": None, "b": BOTTOM}, {"b": BOTH}),
    "file to folder": ({"a": TOP}, {"a": None, "a/b": TEXT}, {"a/b": TOP}),
}
CONFLICTS = {
    # Ours, theirs, the conflicting paths, and the files left by default and with each strategy.
    "content": (
        {"a": "ours\n" + TEXT},
        {"a": "theirs\n" + BOTTOM},
        ["a"],
        [{"a": MARKED + BOTTOM}, {"a": "ours\n" + BOTTOM}, {"a": "theirs\n" + BOTTOM}],
    ),
    "add/add": (
        {"a": None, "x": "ours\n"},
        {"x": "theirs\n"},
        ["x"],
        [{"x": MARKED}, {"x": "ours\n"}, {"x": "theirs\n"}],
    ),
    "modify/delete": ({"a": TOP}, {"a": None}, ["a"], [{"a": TOP}, {"a": TOP}, {}]),
    "rename/delete": ({"a": None}, {"a": None, "b": TEXT}, ["b"], [{"b": TEXT}, {}, {"b": TEXT}]),
    "rename/rename": (
        {"a": None, "b": TOP},
        {"a": None, "c": BOTTOM},
        ["b", "c"],
        [{"b": BOTH, "c": BOTH}, {"b": BOTH}, {"c": BOTH}],
    ),
    "binary": ({"a": "\0ours"}, {"a": "\0theirs"}, ["a"], [{"a": "\0ours"}, {"a": "\0ours"}, {"a": "\0theirs"}]),
    "file/folder": (
        {"a": None, "x": "1"},
        {"x/y": "2"},
        ["x~node_002"],
        [{"x~node_002": "1", "x/y": "2"}, {"x": "1"}, {"x/y": "2"}],
    ),
}


@pytest.mark.parametrize("case", CLEAN)
async def test_clean_merges(trace, case):
    ours, theirs, expected = CLEAN[case]
    base = await step(trace, "root", {"a": TEXT})
    merged = await trace.merge_nodes(await step(trace, base, ours), await step(trace, base, theirs))
    node = await trace.get_node(merged)
    assert (node.kind, node.status, node.result["conflicts"]) == ("merge", "completed", [])
    assert await files_of(trace, merged) == expected


@pytest.mark.parametrize("case", CONFLICTS)
async def test_conflicts_and_strategies(trace, case):
    ours, theirs, paths, outcomes = CONFLICTS[case]
    base = await step(trace, "root", {"a": TEXT})
    sides = await step(trace, base, ours), await step(trace, base, theirs)
    for strategy, expected in zip([None, "ours", "theirs"], outcomes, strict=True):
        node = await trace.get_node(await trace.merge_nodes(*sides, strategy=strategy))
        assert await files_of(trace, node.node_id) == expected
        assert (node.status, node.result["conflicts"]) == (("completed", []) if strategy else ("conflict", paths))
        assert node.result["conflict_kinds"] == ({} if strategy else dict.fromkeys(paths, case))


async def test_one_sides_mode_joins_the_others_content(trace, work):
    nodes = []
    for leaf in [("file", b"\0old"), ("executable", b"\0old"), ("file", b"\0new")]:
        write_folder(work, {b"tool": leaf})
        nodes.append(await trace.snapshot(work, parent=nodes[0] if nodes else None))
    await trace.restore(await trace.merge_nodes(*nodes[1:]), work)
    assert read_folder(work) == {b"tool": ("executable", b"\0new")}


async def test_the_targets_state_and_history_carry_on(trace):
    target = await step(trace, "root", {"a": "1"}, state_snapshot={"side": "target"})
    source = await trace.add_node({"type": "other"}, parent="root", state_snapshot={"side": "source"})
    merged = await trace.merge_nodes(target, source)
    assert await trace.get_current_node() == merged
    assert await trace.get_path_to_node(merged) == ["root", target, merged]
    assert (await trace.get_node(merged)).state_snapshot == {"side": "target"}
    assert [record.tool_name for record in await trace.get_full_action_history(merged)][1:] == ["edit", "merge"]
    with pytest.raises(InvalidInputError, match="strategy"):
        await trace.merge_nodes(target, source, strategy="mine")


async def test_an_earlier_merge_moves_the_base(trace):
    base = await step(trace, "root", {"a": "base\n"})
    ours, theirs = await step(trace, base, {"a": "ours\n"}), await step(trace, base, {"a": "theirs\n"})
    settled = await step(trace, await trace.merge_nodes(ours, theirs), {"a": "settled\n"})
    merged = await trace.merge_nodes(settled, await step(trace, theirs, {"b": "more"}))
    assert await files_of(trace, merged) == {"a": "settled\n", "b": "more"}


async def test_a_file_saved_on_the_ancestor_afterwards_is_not_the_base(trace):
    base = await step(trace, "root", {"a": TEXT})
    early = await step(trace, base, {"a": TOP})
    await trace.save_code_file(base, "a", BOTTOM)
    assert await files_of(trace, await trace.merge_nodes(early, await step(trace, base, {}))) == {"a": BOTH}


@pytest.mark.parametrize("change", ["text\n%s\n", "\0%s"])
async def test_crossed_merges_that_settled_differently_conflict(trace, change):
    base = await step(trace, "root", {"a": change % "base"})
    ours, theirs = [await step(trace, base, {"a": change % side}) for side in ("ours", "theirs")]
    crossed = [await trace.merge_nodes(*pair, strategy="ours") for pair in ((ours, theirs), (theirs, ours))]
    assert (await trace.get_node(await trace.merge_nodes(*crossed))).status == "conflict"


async def test_tree_merges_agree_with_git(local_trace, work, git, tmp_path):
    trace = local_trace
    random, clean = Random(8), 0
    for _ in range(50):
        base = mutate(random, {b"keep": ("file", b"".join(fresh_lines(9)))}, 8)
        nodes, commits = [], []
        for leaves in (base, mutate(random, base, 3), mutate(random, base, 3)):
            write_folder(git.folder, leaves)
            nodes.append(await trace.snapshot(git.folder, parent=nodes[0] if nodes else "root"))
            commits.append(git.commit(*commits[:1]))
        expected = git("-c", "merge.directoryRenames=false", "merge-tree", "--write-tree", *commits[1:], check=False)
        node = await trace.get_node(await trace.merge_nodes(*nodes[1:]))
        assert (node.status == "conflict") == bool(expected.returncode), (expected.stdout, node.result)
        if node.status != "conflict":
            clean += 1
            git("read-tree", "-u", "--reset", expected.stdout.strip())
            await trace.restore(node.node_id, work)
            assert read_folder(work) == read_folder(git.folder)
    assert 10 < clean < 45


async def test_a_link_that_replaced_a_file_does_not_follow_its_rename(trace, work):
    base = await step(trace, "root", {"a": TEXT})
    write_folder(work, {b"a": ("link", b"elsewhere")})
    merged = await trace.merge_nodes(await trace.snapshot(work), await step(trace, base, {"a": None, "b": TEXT}))
    assert (await trace.get_node(merged)).result["conflicts"] == ["b"]
    assert await files_of(trace, merged) == {"a": "elsewhere", "b": TEXT}

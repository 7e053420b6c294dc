import io
import re

import pytest
from rich.cells import cell_len
from rich.console import Console

import ledger
from ledger.display import format_node_detail_rich, visualize_rich, visualize_text, visualize_text_async
from ledger.display.outline import Gap, Outline
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec

HOSTILE = "[bold]x[/nope] \x1b[2J\x1b]0;title\x07\u202e"


async def add_chain(trace, length):
    change = Change(trace.task)
    for _ in range(length):
        change.add_node(NodeSpec(name="step"))
    await change.commit()


def drawn(text):
    return re.findall(r"(?m)^[ │├└─]*\S (root|node_\d+) ", text)


async def test_the_path_is_drawn_to_the_depth_and_other_branches_are_folded(trace):
    await add_chain(trace, 3)
    await trace.add_node({"type": "tune", "block": 64}, "slow", {"ms": 9}, parent="001", error="too slow")
    await trace.add_node({"type": "tune", "block": 128}, "fast")
    assert visualize_text(trace).splitlines() == [
        "task: 5 nodes under the root, current node_005",
        "",
        "✓ root         root  write a relu kernel",
        "✓ node_001     step",
        "├─ ✓ node_002  step  (folded, +1)",
        "✗ node_004     tune  block=64 → too slow  ms=9  failed",
        "✓ node_005     tune  block=128 → fast  ← current",
        "",
        "1 branch folded, 1 node not shown. Name a node or raise -n to see more.",
    ]
    whole = await visualize_text_async(trace, focus_node="root")
    assert len(drawn(whole)) == 6 and "folded" not in whole
    assert drawn(visualize_text(trace, depth=0)) == ["node_005"]


async def test_a_long_path_does_not_drift_or_overflow_the_stack(trace):
    await add_chain(trace, 1500)
    text = visualize_text(trace, focus_node="700")
    assert drawn(text) == [f"node_{n}" for n in range(696, 705)]
    assert "696 earlier nodes" in text and "796 more nodes" in text
    whole = visualize_text(trace, depth=2000)
    assert len(drawn(whole)) == 1501 and max(map(len, whole.splitlines())) < 60


async def test_a_wide_fork_is_folded_but_never_hides_the_current_node(trace):
    await trace.create_parallel_forks(500, {"type": "try"})
    await trace.switch_node("333")
    for focus, folded in (("root", 492), (None, 499)):
        text = visualize_text(trace, focus_node=focus)
        assert len(text.splitlines()) < 16 and f"\n{folded} branches folded" in text
        assert re.search("node_333 .*← current", text)
    assert len(drawn(visualize_text(trace, "root", 250))) == 501


async def test_every_node_is_drawn_or_counted_exactly_once(trace):
    for number in range(1, 60):
        await trace.add_node({"type": "step"}, parent=str((number * 7919) % 61 % number))
    tree = await trace.task.tree()
    for focus in tree.nodes:
        for depth in (0, 1, 2, 4, 60):
            outline = Outline(tree, focus, tree.current, depth)
            assert sum(ln.nodes if isinstance(ln, Gap) else 1 + (ln.folded or 0) for ln in outline.lines) == 60
            assert focus in [row.node for row in outline.rows]


async def test_cjk_text_lines_up_and_fits_the_width(trace):
    for name in ("设计内核", "verify", "カーネル検証" * 9, "e\u0301tude", "한글"):
        await trace.add_node({"type": name, "at": "很长" * 99}, "结果" * 99)
    for width in (79, 80):
        lines = [line for line in visualize_text(trace, width=width).splitlines() if "at=" in line]
        assert len(lines) == 5 and len({cell_len(line.split("at=")[0]) for line in lines}) == 1
        assert max(map(cell_len, lines)) <= width


async def test_markup_and_escapes_stay_text(led):
    trace = await led.trace(HOSTILE, HOSTILE)
    node = await trace.add_node({"type": HOSTILE, HOSTILE: HOSTILE}, HOSTILE, {HOSTILE: 1}, agent=HOSTILE)
    for text in (visualize_rich(trace), format_node_detail_rich(trace, node), ledger.trace_command(trace, "history")):
        console = Console(file=io.StringIO(), force_terminal=True, width=200)
        console.print(text)
        printed = re.sub(r"\x1b\[[0-9;]*m", "", console.file.getvalue())
        assert "[bold]x[/nope]" in printed and not re.search("[\x1b\x07\u202e]", printed)


async def test_detail_shows_values_and_says_what_it_cut(trace):
    node = await trace.add_node({"type": "write", "code": "a\r\n\tb"}, "line\n" * 99, state_snapshot={"s": "x" * 2500})
    text = format_node_detail_rich(trace, node).plain
    assert "  code  a\n            b\n" in text and "500 more characters" in text
    assert f"nodeledger cat {(await trace.get_node(node)).digests['output']}" in text


def test_a_blocking_trace_is_drawn_too(sqlite_url):
    trace = ledger.TraceSystem("task", sqlite_url)
    with pytest.raises(ledger.TraceNotInitializedError):
        ledger.visualize_text(trace)
    trace.initialize()
    assert drawn(ledger.visualize_text(trace)) == ["root"]
    node = trace.add_node({"type": "odd", "arguments": [b"\xff", {1: float("nan")}]}, {(1, 2): {3}})
    assert ledger.visualize_rich(trace).plain == ledger.visualize_text(trace)
    assert "odd" in ledger.format_node_detail_rich(trace, node)
    with pytest.raises(ledger.InvalidInputError, match="depth"):
        ledger.visualize_text(trace, depth=-1)

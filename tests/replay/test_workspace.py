import os
import subprocess

import pytest

import ledger
from tests.support import python

AGENT = """
import itertools, json, os, sys, ledger
from pathlib import Path

url, work, effects = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
ledger.configure(url)

def attempt(task, folder, dies_at):
    points = itertools.count()

    def point():
        if next(points) == dies_at:
            os.kill(os.getpid(), 9)

    def effect(name):
        point()
        with open(effects / task, "a") as file:
            file.write(name + "\\n")

    def append(name, text):
        with open(folder / name, "a") as file:
            file.write(text)

    @ledger.skill(kind="model")
    def think(seen):
        effect(f"think {len(seen)}")
        return f"line {len(seen)}\\n"

    @ledger.skill
    def edit(text):
        append("code.txt", text)
        append(f"{text.strip()}.log", "edited\\n")
        effect(f"edit {text.strip()}")

    @ledger.skill(kind="agent")
    def turn():
        text = think((folder / "code.txt").read_text())
        append("notes.txt", "planned\\n")
        point()
        edit(text)
        point()
        return text

    with ledger.run(task, workspace=folder, resume=True, on_pending="retry"):
        texts = [turn() for _ in range(2)]
        append("notes.txt", "done\\n")
        append("report.txt", "done\\n")
        point()
    (effects / f"{task}.json").write_text(json.dumps(texts))

for dies_at in range(-1, 9):
    folder = work / str(dies_at)
    folder.mkdir()
    (folder / "code.txt").write_text("start\\n")
    if not (pid := os.fork()):
        attempt(str(dies_at), folder, dies_at)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == (9 if dies_at >= 0 else 0)
    (folder / "mine.txt").write_text("mine")
    attempt(str(dies_at), folder, -1)
"""


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_killed_at_each_step_and_resumed_it_ends_as_an_unbroken_run(book, tmp_path):
    work, effects = tmp_path / "work", tmp_path / "effects"
    work.mkdir(), effects.mkdir()
    subprocess.run(python(AGENT, book.url, work, effects), check=True, timeout=120)
    assert files(work / "-1") == {
        "code.txt": "start\nline 6\nline 13\n",
        "notes.txt": "planned\nplanned\ndone\n",
        "line 6.log": "edited\n",
        "line 13.log": "edited\n",
        "report.txt": "done\n",
        "mine.txt": "mine",
    }
    for point in range(9):
        assert files(work / str(point)) == files(work / "-1"), point
        for suffix in ("", ".json"):
            assert (effects / f"{point}{suffix}").read_text() == (effects / f"-1{suffix}").read_text(), point
    assert book.statuses(status="running") == []
    assert book.verify().ok


def test_a_killed_call_is_reported_as_of_unknown_outcome(book):
    code = """
        import os, sys, ledger
        ledger.configure(sys.argv[1])
        with ledger.run("task"):
            ledger.skill("outer")(lambda: ledger.skill("pay")(lambda: os._exit(0))())()
    """
    subprocess.run(python(code, book.url), check=True)
    outer = ledger.skill("outer")(lambda: ledger.skill("pay")(lambda: "paid")())
    with pytest.raises(ledger.ReplayError, match=r"pay .* unknown"), ledger.run("task", resume=True) as run:
        outer()
    assert [tool.tool_name for tool in run.trace.get_resume_info()["pending_tools"]] == ["outer", "pay"]
    with ledger.run("task", resume=True, on_pending="retry"):
        assert outer() == "paid"
    assert book.statuses() == [("outer", "completed"), ("pay", "completed")]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @ledger.skill(exclude=["folder"], key=lambda folder, name, text: [name, text])
    def write(folder, name, text):
        (tmp_path / folder / name).write_text(text)

    return write


def test_files_advance_with_the_replay_and_fork_at_any_step(any_book, tmp_path, write):
    with ledger.run("task", workspace="a") as run:
        write("a", "one", "1")
        middle = run.head
        write("a", "one", "2")
        write("a", "two", "2")
    with ledger.run("task", workspace="b", strict=True):
        assert files(tmp_path / "b") == {}
        write("b", "one", "1")
        assert files(tmp_path / "b") == {"one": "1"}
        write("b", "one", "2"), write("b", "two", "2")
        assert files(tmp_path / "b") == files(tmp_path / "a")
    assert files(tmp_path / "b") == {}
    with ledger.run("task", workspace="c", at=middle) as fork:
        write("c", "three", "3")
    assert files(tmp_path / "c") == {"one": "1", "three": "3"}
    assert run.trace.find_lca(run.head, fork.head) == middle
    with ledger.run("task", workspace="d", resume=True):
        write("d", "three", "3")
    assert files(tmp_path / "d") == files(tmp_path / "c")


def test_blame_credits_an_edit_between_calls_to_an_external_node(book, tmp_path, write):
    with ledger.run("task", workspace="a") as run:
        write("a", "code", "agent\n")
        (tmp_path / "a/code").write_text("agent\nperson\n")
        write("a", "other", "")
    lines = run.trace.blame_file(run.head, "code")
    assert [run.trace.get_node(line.node_id).kind for line in lines] == ["tool", "external"]


def test_a_resume_costs_no_file_and_a_refusal_leaves_none_in_the_past(book, tmp_path, write):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/code").write_text("0")
    with ledger.run("task", workspace="a"):
        write("a", "code", "1"), write("a", "code", "2")
    (tmp_path / "a/code").write_text("mine")
    (tmp_path / "a/notes").write_text("mine too")
    with pytest.raises(ledger.ReplayError), ledger.run("task", workspace="a", resume=True) as run:
        write("a", "code", "other")
    assert files(tmp_path / "a") == {"code": "mine", "notes": "mine too"}
    assert run.trace.load_code_file(book.nodes(name="unsaved_edits")[0].id, "code") == "mine"


def test_a_resume_brings_files_that_were_added_by_hand(book, tmp_path, write):
    with ledger.run("task", workspace="a") as run:
        write("a", "one", "1")
    run.trace.add_node({"type": "review"}, files={"two": "2"})
    with ledger.run("task", workspace="a", resume=True):
        write("a", "one", "1")
        assert ledger.skill("look")(lambda: sorted(os.listdir("a")))() == ["one", "two"]


def test_two_runs_cannot_share_a_directory(book, tmp_path):
    with ledger.run("one", workspace=tmp_path), pytest.raises(ledger.InvalidInputError, match="another run"):
        ledger.run("two", workspace=tmp_path).__enter__()
    with ledger.run("two", workspace=tmp_path) as run:
        assert run.head == "root"


def test_a_block_added_since_the_record_does_not_stop_files_from_advancing(book, tmp_path, write):
    with ledger.run("task", workspace="a"):
        write("a", "one", "1"), write("a", "two", "2")
    with ledger.run("task", workspace="b", resume=True) as run:
        with ledger.skill("new"):
            write("b", "one", "1")
        assert files(tmp_path / "b") == {"one": "1"}
        write("b", "two", "2")
    assert files(tmp_path / "b") == files(tmp_path / "a")
    assert run.trace.list_code_files(run.head) == ["one", "two"]


def test_a_failed_call_is_tried_again_on_the_files_that_it_first_saw(book, tmp_path):
    @ledger.skill
    def append():
        with open(tmp_path / "log", "a") as file:
            file.write("line\n")
        assert mended

    mended = False
    with pytest.raises(AssertionError), ledger.run("task", workspace=tmp_path):
        append()
    mended = True
    with ledger.run("task", workspace=tmp_path, resume=True):
        append()
    assert files(tmp_path) == {"log": "line\n"}

"""The public names, as an editor, a type checker and a newcomer meet them."""

import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ledger

FACES = (ledger.Ledger, ledger.BlockingLedger, ledger.Trace, ledger.TraceSystem, ledger.Run)


class Review(ledger.ActionRecord):
    verdict: str = ""


def test_a_type_checker_rejects_each_slip_and_nothing_else(tmp_path):
    program = """
import ledger

async def main() -> None:
    with ledger.open() as led:
        led.search("x", status="failed")[0].reference.upper()
        led.trace("a", exist_ok=False).add_node({"type": "step"}, kind="tool").upper()
        led.search("x", stauts="failed")  # wrong
        led.locate("x", agnet="a")  # wrong
        led.trace("a", exist_okk=False)  # wrong
        led.trace("a").add_node({}, kind="tol")  # wrong
    async with ledger.open() as opened:
        await opened.search("x", stauts="failed")  # wrong
        await opened.trace("a", exist_okk=False)  # wrong
    ledger.open().trace("a")  # wrong
    ledger.skil  # wrong
"""
    (tmp_path / "program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "program.py"]
    found = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2]).stdout
    wrong = {number for number, line in enumerate(program.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r":(\d+): error", found))) == wrong, found


def test_every_public_name_and_method_has_source_and_a_docstring_and_takes_no_plumbing():
    exported = [getattr(ledger, name) for name in ledger.__all__]
    assert [each for each in exported if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")] == []
    assert all(map(inspect.getsource, exported))
    members = {
        f"{face.__name__}.{name}": member
        for face in FACES
        for name, member in inspect.getmembers(face)
        if not name.startswith("_")
    }
    assert [name for name, member in members.items() if not member.__doc__] == []
    signatures = " ".join(str(inspect.signature(member)) for member in members.values() if callable(member))
    assert not re.search(r"Condition|Session|TaskRow|Handles|NodeQuery", signatures)


async def test_a_subclass_of_a_model_is_pickled_and_keeps_its_stored_name(trace):
    review = Review(tool_name="review", verdict="fine")
    assert pickle.loads(pickle.dumps(review)) == review
    node = await trace.get_node(await trace.add_node({"type": "step"}, [review, ledger.PlanState()]))
    stored = await trace.task.storage.blobs.get(bytes.fromhex(node.digests["output"]))
    assert node.result[0] == review and re.findall(rb'"class":"(.*?)"', stored) == [
        b"ledger.Review",
        b"ledger.PlanState",
    ]


async def test_a_slip_that_no_type_checker_saw_says_what_to_write(local):
    with pytest.raises(AttributeError, match=r"with ledger.open\(...\) as led:.*led.trace"):
        ledger.open(local.url).trace("a")
    with pytest.raises(TypeError, match=r"no filter 'stauts'.*status"):
        await local.search("x", stauts="failed")


def test_a_trace_system_opens_a_task_that_exists_and_creates_nothing(sqlite_url):
    with pytest.raises(ledger.TraceNotInitializedError, match="initialize"):
        ledger.TraceSystem("task", sqlite_url).get_current_node()
    assert not Path(sqlite_url).exists()
    with ledger.open(sqlite_url) as led:
        led.trace("task").add_node({"type": "first"})
    assert "first" in ledger.visualize_text(ledger.TraceSystem("task", sqlite_url))
    assert ledger.TraceSystem("task", sqlite_url).add_node({"type": "second"}) == "node_002"
    with pytest.raises(ledger.TraceNotInitializedError, match="no task 'tas'"):
        ledger.TraceSystem("tas", sqlite_url).get_current_node()

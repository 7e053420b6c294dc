"""What the kept ledgers hold. To keep a new format version: `python -m tests.released.story tests/released/vN`."""

import datetime
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from decimal import Decimal
from hashlib import sha256
from pathlib import Path

import ledger
from ledger.recording import configured_ledger
from tests.released.chat import CONFIG, chat

ODD = {
    (1, 2): {2**70, -0.0},
    "when": datetime.date(2027, 1, 2),
    "price": Decimal("1.10"),
    "raw": b"\xff",
    "$type": "\ud800",
}
MESSAGES = [sha256(b"%d" % turn).hexdigest() * 12 for turn in range(12)]
SOURCE = 'password = "correct horse"\nx = 1\n'
THINKING = ledger.ThinkingState("node_001", 1, {"goal": "relu"}, "start simple", [], "2027-01-02T00:00:00")


@ledger.skill(name="double")
def double(number: int) -> tuple:
    return number, number * 2


@ledger.skill(name="jot")
def jot() -> None:
    with Path("work/notes.txt").open("a") as file:
        file.write("once\n")


def write(folder):
    with ledger.open(folder / "ledger", key="a key for a kept ledger, and not a secret") as led:
        first_key = led.verifier_key()
        trace = led.trace("for bob@example.com", "write relu", agent="coder", baggage={"user": "7"})
        trace.add_node({"type": "odd"}, ODD, {"tokens": 3}, {"step": 1}, {"src/a.py": SOURCE})
        trace.save_thinking("001", THINKING)
        for turn in range(len(MESSAGES)):
            trace.add_node({"type": "chat", "arguments": MESSAGES[: turn + 1]})
        trace.add_node({"type": "edit"}, files={"src/a.py": SOURCE + "y = 2\n"}, parent="001")
        trace.merge_nodes("013", "014")
        trace.mark_node_failed("002", "too slow")
        chat(led).invoke({"messages": []}, CONFIG)
        led.hold("chat", reason="a dispute")
        led.trace("gone").add_node({"type": "chat", "arguments": MESSAGES})
        led.erase("gone")
        led.compact(move_after="0s")
        led.rotate_key()
        secret = led.export_key()
    ledger.configure(folder / "ledger")
    with ledger.run("run"):
        double(21)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), ledger.run("files", workspace="work"):
        jot()
    configured_ledger().storage.committer.close()
    with ledger.open(folder / "ledger") as led:
        led.search("reply")  # This makes the index of text.
        led.bundle("for bob@example.com", folder / "task.bundle")
        facts = {"secret": secret, "first_key": first_key, "checkpoint": led.checkpoint()}
    (folder / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        write(Path(made))
        shutil.copytree(made, sys.argv[1], ignore=lambda *_: [".gitignore", "ledger.db.lock"])

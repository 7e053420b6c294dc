import json
from base64 import b64decode

import pytest
from blake3 import blake3

import ledger
from ledger.log.signed_notes import VerifierKey, open_checkpoint, open_proof
from tests.support import run_command


@pytest.fixture(autouse=True)
def recorded(url):
    with ledger.open(url) as led:
        trace = led.trace("fix-1", "mail bob@example.com")
        trace.add_node(
            {"type": "look\x1b[2J"}, {"n": 107505301260286111, "raw": b"\xff", "x": float("nan")}, kind="tool"
        )
        trace.add_node({"type": "send"}, "\x1b]0;title\x07", state_snapshot={"step": 2})
        led.trace("fix-2")


def as_json(result):
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_tasks_and_search_list_as_json_and_as_safe_text(cli):
    assert [(task["task_id"], task["nodes"]) for task in as_json(cli("tasks", "--json"))] == [
        ("fix-1", 2),
        ("fix-2", 0),
    ]
    (node,) = as_json(cli("search", "--kind", "tool", "--limit", "0", "--json"))
    assert (node["task_id"], node["node_id"], node["name"], node["status"]) == (
        "fix-1",
        "node_001",
        "look\x1b[2J",
        "completed",
    )
    for words in (["search"], ["resume", "fix-1"], ["resume", "fix-1", "--json"]):
        shown = cli(*words).stdout
        assert "look" in shown and "\x1b" not in shown and "bob@" not in shown


def test_resume_at_a_node_gives_its_history_and_moves_nothing(cli):
    info = as_json(cli("resume", "fix-1", "--at", "001", "--json"))
    assert (info["current_node"], info["path"]) == ("node_001", ["root", "node_001"])
    assert info["action_history"][1]["result"]["n"] == 107505301260286111
    assert as_json(cli("resume", "fix-1", "--json"))["state_snapshot"] == {"step": 2}


def test_cat_prints_the_bytes_that_have_the_digest(cli, url):
    with ledger.open(url) as led:
        digest = led.get_node("fix-1:root").digests["input"]
    assert blake3(cli("cat", digest).stdout_bytes).hexdigest() == digest


def test_checkpoint_prove_and_keys_fit_together(cli, tmp_path):
    key, note = cli("keys", "show").stdout, cli("checkpoint").stdout
    assert open_checkpoint(note, [VerifierKey.parse(key)]).size == 5
    proof = cli("prove", "fix-1:002").stdout
    assert open_proof(proof, [VerifierKey.parse(key)]) == b64decode(proof.splitlines()[1].removeprefix("extra "))
    (tmp_path / "kept").write_bytes(b"\xef\xbb\xbf" + note.replace("\n", "\r\n").encode() + b"\r\n")
    report = as_json(cli("verify", "--key", key.strip(), "--checkpoint", tmp_path / "kept", "--json"))
    assert (report["ok"], report["events"], report["problems"]) == (True, 5, [])
    assert len(cli("keys", "export").stdout.split()) == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["resume", "fix"], "more than one task"),
        (["resume", "nope"], "no task"),
        (["resume", "fix-1", "--at", "9"], "no node"),
        (["cat", "abc"], "64 hex"),
        (["cat", "0" * 64], "no blob"),
        (["prove", "fix-1"], "TASK:ID"),
        (["search", "--baggage", "k"], "KEY=VALUE"),
        (["search", "--baggage", "k=1", "--baggage", "k=2"], "twice"),
        (["erase", "--baggage", "k=1", "--baggage", "k=2"], "twice"),
        (["hold", "--baggage", "k=1", "--baggage", "k=2"], "twice"),
        (["--mask", "id=A-[0-9]+", "--mask", "id=B-[0-9]+", "tasks"], "twice"),
        (["search", "--limit", "-1"], "limit"),
        (["verify", "--key", "junk"], "verifier key"),
        (["nonsense"], "No such command"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(cli, words, cause):
    result = cli(*words)
    assert result.exit_code == 2 and cause in result.stderr


def test_reading_never_creates_a_ledger(tmp_path):
    result = run_command(tmp_path / "absent", "verify")
    assert result.exit_code == 2 and "no ledger" in result.stderr and not (tmp_path / "absent").exists()

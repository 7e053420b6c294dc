import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import ledger
from ledger.log.ids import POLICIES
from ledger.log.notes import SamplingSet
from tests.conftest import unavailable
from tests.support import run_command
from tests.verify.test_verify import edit_blob, edit_entries, fill

GOPATH = Path("/usr/share/gocode")


def go_says(cases):
    if not shutil.which("go") or not (GOPATH / "src/golang.org/x/mod/sumdb").is_dir():
        unavailable("this needs Debian's golang-go and golang-golang-x-mod-dev")
    settings = {"GO111MODULE": "off", "GOPATH": str(GOPATH), "CGO_ENABLED": "0", "GOFLAGS": ""}
    settings["GOCACHE"] = f"{tempfile.gettempdir()}/nodeledger-go-cache-{os.getuid()}"
    command = ["go", "run", Path(__file__).with_name("check.go")]
    done = subprocess.run(command, input=json.dumps(cases), env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def with_line_changed(proof, number):
    lines = proof.split("\n")
    lines[number] = ("B" if lines[number][0] == "A" else "A") + lines[number][1:]
    return "\n".join(lines)


def test_go_accepts_our_checkpoints_and_proofs_and_rejects_changed_ones(sqlite_url):
    with ledger.open(sqlite_url) as led:
        key, notes = led.verifier_key(), [led.checkpoint()]
        trace, cases = led.trace("task"), []
        for number in range(1, 70):
            trace.add_node({"type": "step"}, number)
            notes.append(led.checkpoint())
            if number in (1, 2, 14, 15, 30, 69):
                led.search()  # Settles, so that stored hashes are used too.
                cases += [{"key": key, "proof": led.prove(f"task:{each}")} for each in range(number + 1)]
                cases += [{"key": key, "proof": led.prove_consistency(old), "old": old} for old in notes]
        inclusion, consistency = led.prove("task:5"), led.prove_consistency(notes[5])
        rotated = led.rotate_key()
        cases.append({"key": rotated, "proof": led.prove("task:5")})
    changed = [
        {"key": key, "proof": with_line_changed(inclusion, 3)},
        {"key": key, "proof": with_line_changed(inclusion, -4)},
        {"key": key, "proof": with_line_changed(consistency, 1), "old": notes[5]},
        {"key": key, "proof": consistency, "old": notes[6]},
        {"key": rotated, "proof": inclusion},
    ]
    verdicts = go_says(cases + changed)
    assert verdicts[: len(cases)] == ["ok"] * len(cases)
    assert len(verdicts) == len(cases) + len(changed) and "ok" not in verdicts[len(cases) :]


async def test_a_verifier_that_pins_the_first_key_follows_rotations(led, trace):
    keys, kept = [await led.verifier_key()], await led.checkpoint()
    for _ in range(2):
        await trace.add_node({"type": "mail"}, "ann@example.com")
        keys.append(await led.rotate_key())
    await trace.add_node({"type": "after"})
    for key in keys:
        for only_new in (False, True):
            report = await led.verify(key=key, checkpoint=kept, only_new=only_new)
            assert report.ok and report.key == keys[-1] and sum("rotated" in note for note in report.notes) == 2
    assert (await trace.get_node("001")).result == "ann@example.com"


async def test_a_rotation_without_the_old_keys_consent_fails(sqlite_url, monkeypatch):
    async with ledger.open(sqlite_url) as led:
        first = await led.verifier_key()
        with monkeypatch.context() as patch:
            patch.setattr("ledger.log.guard.endorsement_text", lambda *_: "something else\n")
            await led.rotate_key()
        assert (await led.verify(key=first)).found("key")


async def test_only_new_reads_what_follows_the_checkpoint(led, trace, cli, tmp_path):
    await trace.add_node({"type": "old"}, "old result")
    (file := tmp_path / "kept").write_text(await led.checkpoint() + "\n", "utf-8-sig", newline="\r\n")
    await trace.add_node({"type": "new"}, "new result")
    report = json.loads(cli("verify", "--checkpoint", file, "--only-new", "--json").stdout)
    assert (report["ok"], report["blobs"]) == (True, 2) and "still stored intact" in " ".join(report["not_proved"])
    assert cli("verify", "--only-new").exit_code == 2
    for content in ("", "not a checkpoint"):
        file.write_text(content)
        assert cli("verify", "--checkpoint", file).exit_code == 2


@pytest.mark.parametrize("damage", ["blob", "event", "cut", "fork"])
def test_only_new_still_fails(sqlite_url, tmp_path, monkeypatch, damage):
    with ledger.open(sqlite_url) as led:
        kept, secret = led.checkpoint(), led.export_key()
    shutil.copytree(sqlite_url, older := tmp_path / "older")
    _, latest = fill(sqlite_url)
    if damage == "blob":
        edit_blob(sqlite_url, b'"the beta result"', None)
    elif damage == "event":
        edit_entries(sqlite_url, lambda entries: entries.insert(4, entries.pop(5)), mend_checks=True)
    else:
        monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "elsewhere"))
        monkeypatch.setenv("NODELEDGER_KEY", secret)
        sqlite_url, kept = older, latest
        if damage == "fork":
            fill(older)
        with ledger.open(older) as led, pytest.raises(ledger.IntegrityError, match="does not extend"):
            led.prove_consistency(kept)
    (file := tmp_path / "kept").write_text(kept)
    done = run_command(sqlite_url, "verify", "--checkpoint", file, "--only-new", "--json")
    kinds = {problem["kind"] for problem in json.loads(done.stdout)["problems"]}
    assert done.exit_code == 1 and (damage if damage in ("blob", "event") else "checkpoint") in kinds


async def test_sampling_and_erasures_are_noted(led, trace):
    kept = await led.checkpoint()
    await led.trace("newer")
    await led.storage.note(POLICIES, SamplingSet("probability", 0.1))
    await led.erase("task")
    await led.erase("newer")
    for only_new in (False, True):
        report = await led.verify(checkpoint=kept, only_new=only_new)
        notes = " ".join(report.notes)
        assert report.ok and "removed 2 tasks" in notes and "rate 0.1" in notes and "unrecorded" in notes

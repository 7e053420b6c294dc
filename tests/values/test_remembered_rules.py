import json
import re

import pytest

import ledger
from ledger import InvalidInputError, MaskingRules
from ledger.store import rules as rule_book
from tests.support import everything_stored, run_command

RULES = MaskingRules({"client": re.compile("acme-(?:north|south)", re.IGNORECASE)}, ["homeAddress"])
VALUE = {"note": "for ACME-North", "home_address": "1 Elm Street"}


def badges(text):
    return [match.span() for match in re.finditer(r"B-\d+", text)]


def shown(led, reference):
    return re.sub(r":[0-9a-f]{20}\]", "]", json.dumps(led.masked().get_node(reference).result))


def test_a_second_writer_applies_the_rules_and_the_pattern_is_sealed(sqlite_url):
    for _ in range(2):
        with ledger.open(sqlite_url, masking=RULES):
            pass
    with ledger.open(sqlite_url) as led:
        led.trace("t").add_node({"type": "a"}, VALUE, files={"a.txt": "acme-south"})
        assert shown(led, "t:001") == '{"note": "for [masked:client]", "home_address": "[masked:field]"}'
        assert led.get_node("t:001").result == VALUE and led.verify().ok
        assert led.masking_rules() == [
            ledger.MaskingRule("client", "pattern", "acme-(?:north|south)"),
            ledger.MaskingRule("home_address", "field"),
        ]
        assert sum("masking" in repr(event) for event in led.events()) == 1
    assert not re.search(rb"(?i)acme-|1 Elm", everything_stored(sqlite_url))


def test_writers_that_are_open_already_follow_and_add_to_each_other(url, monkeypatch):
    monkeypatch.setattr(rule_book, "_FOLLOW_EVERY", 0)
    with ledger.open(url) as opening, ledger.open(url) as holding:
        held = holding.trace("held")
        with ledger.open(url, masking=RULES), ledger.open(url, masking=MaskingRules({"badge": r"B-\d+"})):
            pass
        held.add_node({"type": "learns"})
        for led, trace in ((opening, opening.trace("new")), (holding, held)):
            node = trace.add_node({"type": "a"}, "acme-north B-7")
            assert shown(led, f"{trace.task_id}:{node}") == '"[masked:client] [masked:badge]"'


def test_a_writer_without_a_rules_function_can_read_and_erase_but_not_write(sqlite_url, tmp_path):
    with ledger.open(sqlite_url, masking=MaskingRules({"badge": badges})) as led:
        led.trace("t").add_node({"type": "a"}, "B-7")
    with ledger.open(sqlite_url) as led:
        assert led.get_node("t:001").result == "B-7"
        for write in (lambda: led.trace("t").add_node({"type": "a"}, "B-8"), lambda: led.trace("t").snapshot(tmp_path)):
            with pytest.raises(InvalidInputError, match="nodeledger masking remove badge"):
                write()
        led.erase("t")
        led.remove_masking_rule("badge")
        led.trace("u").add_node({"type": "a"}, "B-8")
        assert shown(led, "u:001") == '"B-8"'


def test_a_pattern_that_was_sealed_with_a_lost_key_must_be_given_again(sqlite_url, tmp_path, monkeypatch):
    with ledger.open(sqlite_url, masking=RULES):
        pass
    monkeypatch.setenv("NODELEDGER_HOME", str(tmp_path / "elsewhere"))
    with ledger.open(sqlite_url) as led:
        led.adopt()
        with pytest.raises(InvalidInputError, match="'client'"):
            led.trace("t")
    assert run_command(sqlite_url, "masking", "add", "--pattern", "client=ACME-North").exit_code == 0
    with ledger.open(sqlite_url) as led:
        led.trace("t").add_node({"type": "a"}, VALUE)
        assert shown(led, "t:001").count("[masked:") == 2


def test_the_command_lists_adds_and_removes_and_a_search_adds_nothing(cli):
    assert cli("masking", "add", "--pattern", r"case=C-\d+", "--field", "homeAddress").exit_code == 0
    assert cli("--mask", "sought=x", "search").exit_code == 0
    assert cli("--mask", "written=y{9}", "exec", "job", "--", "true").exit_code == 0
    assert cli("masking", "remove", "home-address").exit_code == 0
    assert json.loads(cli("masking", "--json").stdout) == [{"name": n, "kind": "pattern"} for n in ("case", "written")]
    missing = cli("masking", "remove", "nothing")
    assert missing.exit_code == 2 and "no masking rule 'nothing'" in missing.stderr


def test_a_fingerprint_follows_the_ledgers_rules(sqlite_url, monkeypatch):
    with ledger.open(sqlite_url, masking=RULES) as led:
        led.trace("t").add_node({"type": "a"}, VALUE)
        monkeypatch.setenv("NODELEDGER_URL", str(sqlite_url))
        assert len(led.search(fingerprint=ledger.fingerprint(VALUE))) == 1


def change_rules(url, direction):
    if direction == "added":
        assert run_command(url, "masking", "add", "--pattern", "client=acme-north").exit_code == 0
    else:
        assert run_command(url, "masking", "remove", "client").exit_code == 0


@pytest.fixture(params=["added", "removed"])
def direction(request, sqlite_url):
    if request.param == "removed":
        change_rules(sqlite_url, "added")
    return request.param


@pytest.mark.parametrize("name", ["b.txt", "acme-north.txt"])
def test_a_run_resumes_after_a_change_of_rules(sqlite_url, direction, name, tmp_path, monkeypatch):
    ran, work = [], tmp_path / "work"
    monkeypatch.setenv("NODELEDGER_URL", str(sqlite_url))

    @ledger.skill
    def write(name, text):
        ran.append(name)
        (work / name).write_text(text)
        return text

    def program(steps, **options):
        with ledger.run("acme-north", workspace=work, **options):
            return [write(*step) for step in steps]

    steps = [("a.txt", "for acme-north\n"), (name, "b"), ("a.txt", "for acme-north\nmore\n"), ("c", "c")]
    program(steps[:3])
    change_rules(sqlite_url, direction)
    assert program(steps, resume=True) == [text for _, text in steps]
    assert ran == [name for name, _ in steps]
    assert {path.name: path.read_text() for path in work.iterdir()} == dict(steps)
    if name == "b.txt":  # A file whose name is masked differently does count as renamed.
        with ledger.open(sqlite_url) as led:
            assert {node.name for node in led.search()} == {"write"}


def test_an_earlier_value_is_found_and_erased_after_a_change_of_rules(sqlite_url, direction):
    def record(task):
        with ledger.open(sqlite_url) as led:
            trace = led.trace(task, baggage={"client": "acme-north"})
            trace.add_node({"type": "acme-north"}, "bill acme-north now", files={"acme-north.txt": "to acme-north"})

    record("before")
    change_rules(sqlite_url, direction)
    record("after")
    with ledger.open(sqlite_url) as led:
        for found in (
            led.search(text="bill acme-north"),
            led.search(name="acme-north"),
            [place.node for place in led.locate("bill acme-north now")],
            [place.node for place in led.locate(b"to acme-north")],
        ):
            assert [node.task_id for node in found] == ["before", "after"]
        assert led.trace("before").load_code_file("001", "acme-north.txt") == "to acme-north"
        led.erase(baggage={"client": "acme-north"})
        assert led.tasks() == []


def test_a_secret_that_its_context_masked_is_found_by_itself(sqlite_url):
    with ledger.open(sqlite_url) as led:
        led.trace("t").add_node({"type": "a"}, ["mysql", "--password", "hunter22"])
        assert len(led.search(text="hunter22")) == 1

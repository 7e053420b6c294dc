import json
import math

import pytest

from ledger.errors import InvalidInputError, LimitError
from ledger.formats import records
from tests.formats.transcripts import chat, claude, claude_session, lines, read

CLEAN = lines(*claude_session())
VARIANTS = {
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "blank lines": b"\n \n" + CLEAN.replace(b"\n", b"\n\n"),
    "no final newline": CLEAN.rstrip(),
    "utf-16": CLEAN.decode().encode("utf-16"),
    "indented": "\n".join(json.dumps(each, indent=2) for each in claude_session()).encode(),
    "one array": json.dumps(claude_session(), indent=4, sort_keys=True).encode(),
}


def shape(found):
    return [(n.key, n.parent, n.name, n.arguments, n.result, n.status, n.metrics) for n in found.nodes]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_reads_the_same_however_it_was_saved(variant):
    found = read(VARIANTS[variant])
    assert shape(found) == shape(read(CLEAN))
    assert not found.damaged


@pytest.mark.parametrize("variant", ["crlf", "indented"])
def test_a_last_record_cut_short_is_reported_and_the_rest_is_read(variant):
    found = read(VARIANTS[variant][:-30])
    assert shape(found) == shape(read(CLEAN))[:-1]
    [(_, cause)] = found.damaged
    assert "cut short" in cause


@pytest.mark.parametrize("junk", [b"{oops", b"\xff\xfe\xfd not text", b"[" * 100_000])
@pytest.mark.parametrize("position", [0, 3])
def test_a_damaged_line_is_reported_by_number(junk, position):
    parts = CLEAN.splitlines()
    parts.insert(position, b" " + junk)
    found = read(b"\n" + b"\n".join(parts))
    assert [line for line, _ in found.damaged] == [position + 2]
    assert shape(found) == shape(read(CLEAN))


def test_values_that_strict_parsers_refuse_are_kept():
    text = "half \ud83d and a separator \u2028"
    [node] = read(lines(claude("u", None, "user", text, score=math.inf, big=2**70 + 1))).nodes
    assert node.arguments == {"content": text}
    assert node.context == {"score": math.inf, "big": 2**70 + 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"name,age\nx,1\n", "line 1: not valid JSON"),
        (b"\x89PNG\r\n\x1a\n\x00", "not UTF-8"),
        (json.dumps(chat(), indent=2).encode()[:-40], "cut short"),
        (json.dumps(chat()).encode()[:-40], "cut short"),
        (b'{"name": "left-pad"}', "keys are: 'name'"),
        (b"[]", "no run in a known format"),
        ({"schema_version": "ATIF-v2.0", "steps": []}, "only ATIF-v1.x"),
        ({"schema_version": "ATIF-v1.6", "steps": 3}, "`steps` is not a list"),
        ([*chat(), {"text": "hi"}], "message 6: a message has neither"),
        ([{"task_id": 1, "traj": chat()}, {"task_id": 2, "traj": [7]}], r"item 2: `traj\[0\]` is not an object"),
        ({"resourceSpans": []}, "nothing to import"),
    ],
)
def test_a_bad_file_names_the_cause(content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(content)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_value_past_the_limit_is_refused(monkeypatch, indent):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 200)
    with pytest.raises(LimitError):
        read(json.dumps(chat(), indent=indent).encode())

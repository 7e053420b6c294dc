import json
import random
from pathlib import Path

import pytest

import ledger
from ledger.search import candidates, indexing, words
from ledger.search.text_index import BLOCK
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec
from tests.support import everything_stored, sql

TEXTS = {
    "english": "Connection reset by peer\n\twhile reading relu_kernel.py: raise TimeoutError",
    "chinese": "今天北京的天气很好，适合优化算子。",
    "japanese": "東京タワーの高さはＡＢＣ３３３メートル",
    "korean": "서울에서 만나요",
    "accents": "ÉCOLE İstanbul ΟΔΟΣ",
    "path": 'C:\\new\\table said "100%" \x1b[31mcrimson\x1b[0m a\x00nul',
    "nested": json.dumps({"say": "上海 🙂\nfarewell"}),
    "private": "write to ann@example.com soon",
}
QUERIES = {
    "english": ["RESET connection", '"peer while"', "kernel.py", "relu_k", "timeouterr", "error", "while", '"rai "'],
    "chinese": ["北京", "天气很好", "算", "子", "北京 算子"],
    "japanese": ["タワー", "abc333", "高さ"],
    "korean": ["서울"],
    "accents": ["école", "istanbul", "οδος"],
    "path": ["C:\\new\\table", "100%", "crimson", "nul"],
    "nested": ["上海", "farewell", "🙂"],
    "private": ["ann@example.com"],
    None: ['"connection peer"', "eset", "京北", "reset 北京", "bob@example.com", "a OR b*", "'; --"],
}


async def pad(trace, count=40):
    change = Change(trace.task)
    for number in range(count):
        change.add_node(NodeSpec(name="pad", result=number))
    await change.commit()


async def found(led, text, **options):
    return [hit.name for hit in await led.search(text, **options)]


async def test_text_is_found_alike_before_and_after_it_is_indexed(led, trace):
    for name, text in TEXTS.items():
        await trace.add_node({"type": name}, {"text": text})
    for _ in range(2):
        for name, queries in QUERIES.items():
            for query in queries:
                assert await found(led, query, kind="step") == [name] * bool(name), query
        await pad(trace)
    assert await found(led, "eset", scan=True) == ["english"]
    assert await found(led, "write relu") == ["root"]


async def test_pages_and_filters_cross_blocks(led, trace, cli):
    other = await led.trace("other")
    for each in (trace, other, trace):
        for _ in range(3):
            await each.add_node({"type": "hit"}, "a needle", baggage={"user": each.task_id})
        await pad(each, BLOCK // 2 + 100)
    everything = await led.search("needle", limit=0)
    pages, before = [], None
    while page := await led.search("needle", limit=2, before=before):
        pages, before = page + pages, page[0].cursor
    assert pages == everything and len(pages) == 9
    assert await led.search("needle", task="other") == await led.search("needle", baggage={"user": "other"})
    assert await led.search("needle", task="other") == everything[3:6]
    assert len(await led.search("1", name="pad", task="other", limit=0)) == 1111
    listed = json.loads(cli("search", "needle", "--limit", "1", "--json").stdout)
    assert [(hit["id"], hit["excerpt"]) for hit in listed] == [(everything[-1].id, 'output: "a needle"')]
    assert cli("search", " ").exit_code == cli("search", "x" * 20_000).exit_code == 2


async def test_a_node_is_found_once_by_what_it_holds_now(led, trace):
    change = Change(trace.task)
    call = change.start_call(NodeSpec(name="call", action="question"))
    await change.commit()
    await pad(trace)
    assert [hit.node_id for hit in await led.search("question")] == [None]
    change = Change(trace.task)
    change.add_node(NodeSpec(name="call", action="question", result="early", id=call, announced=True))
    await change.commit()
    await trace.update_node_result("041", "late")
    await pad(trace)
    assert await found(led, "question") == await found(led, "question late") == ["call"]
    assert await found(led, "early") == []


async def test_a_growing_conversation_is_cut_into_words_once(sqlite_url, monkeypatch):
    read = []
    monkeypatch.setattr(indexing, "chunks_of", lambda data: read.append(len(data)) or words.chunks_of(data))
    pick = random.Random(1)
    messages = [" ".join(f"w{pick.randrange(10**6)}x" for _ in range(100)) for _ in range(120)]
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("chat")
        for turn in range(120):
            await trace.add_node({"type": "model", "prompt": "\n".join(messages[max(turn - 80, 0) : turn + 1])})
        for turn in (0, 5, 60, 119):
            for word in (messages[turn].split()[0], messages[turn].split()[-1]):
                labels = [hit.node_id for hit in await led.search(word, limit=0)]
                assert labels == [f"node_{each + 1:03d}" for each in range(turn, min(turn + 81, 120))]
    assert sum(read) < 120 * 4 * words.PIECE  # The pieces at its two ends, and not the 80 messages between.


@pytest.fixture
async def indexed(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        for name in ("kept", "doomed"):
            trace = await led.trace(name)
            await trace.add_node({"type": name}, f"zq{name}marker ann@example.com")
            await pad(trace)
        assert await found(led, "zqdoomed") == ["doomed"]
        yield led


async def test_a_changed_index_forges_no_hit(sqlite_url, indexed):
    sql(sqlite_url, "INSERT INTO text_terms SELECT 0, CAST('forged' AS BLOB), 0, events FROM text_terms LIMIT 1")
    sql(sqlite_url, "UPDATE text_terms SET events = x'ff00' WHERE term = CAST('forged' AS BLOB)")
    assert await found(indexed, "forged") == []
    sql(sqlite_url, "DELETE FROM text_terms")
    assert await found(indexed, "zqkept", scan=True) == ["kept"]
    await indexed.rebuild()
    assert await found(indexed, "zqkept") == ["kept"]


async def test_the_index_holds_no_original_and_nothing_erased(sqlite_url, indexed):
    assert sql(sqlite_url, "SELECT count(*) FROM text_terms WHERE term = CAST('example' AS BLOB)") == [(0,)]
    assert b"zqdoomedmarker" in b"".join(term for (term,) in sql(sqlite_url, "SELECT term FROM text_terms"))
    await indexed.erase("doomed")
    assert await found(indexed, "zq") == ["kept"]
    assert b"zqdoomedmarker" not in everything_stored(sqlite_url)


async def test_a_search_that_an_erasure_overtakes_stores_nothing(sqlite_url, indexed, monkeypatch):
    await indexed.rebuild()

    async def erase_meanwhile(*_):
        await indexed.erase("doomed")

    monkeypatch.setattr(indexing, "_add_files", erase_meanwhile)
    assert await found(indexed, "zq") == ["kept"]
    assert b"zqdoomedmarker" not in everything_stored(sqlite_url)


async def test_read_only_storage_is_searched_past_the_watermark(sqlite_url, indexed, monkeypatch):
    trace = await indexed.trace("kept")
    await trace.add_node({"type": "late"}, "zqlate")
    await pad(trace)
    await indexed.aclose()
    monkeypatch.setattr("os.access", lambda *_: False)  # Permissions do not bind root.
    monkeypatch.setattr(candidates, "index_block", None)
    async with ledger.open(sqlite_url) as led:
        assert await found(led, "zq") == ["kept", "doomed", "late"]


async def test_a_value_too_large_to_index_is_still_found(sqlite_url, monkeypatch):
    monkeypatch.setattr("blobstore.store.MAX_SPLICED", 2**20)
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        await trace.add_node({"type": "large"}, " ".join(map(str, range(800_000))) + " the end")
        await pad(trace)
        assert await found(led, '"799999 the end" "1 2 3"') == ["large"]


def places(locations):
    return [(each.node.name, each.role, each.where, each.match) for each in locations]


async def test_locate_ignores_key_order_and_spacing(led, trace, cli, tmp_path):
    value = {"city": "Zürich", "owner": "ann@example.com", "note": "first\nsecond", "sizes": [1, 2.5]}
    await trace.add_node({"type": "make"}, value)
    await trace.add_node({"type": "use", "arguments": {"rows": (dict(reversed(value.items())),)}})
    await trace.add_node({"type": "send", "body": json.dumps(value, indent=1)})
    await trace.add_node({"type": "shout"}, value | {"city": " ZÜRICH", "note": "First  second"})
    await trace.add_node({"type": "near"}, value | {"sizes": [True, 2.5]})
    await pad(trace)
    exact = [
        ("make", "produced", "output", "exact"),
        ("use", "consumed", "input.arguments.rows[0]", "exact"),
        ("send", "consumed", "input.body", "exact"),
    ]
    file = tmp_path / "value.json"
    file.write_text(json.dumps(value, sort_keys=True, indent=4) + "\n", "utf-8-sig", newline="\r\n")
    assert places(await led.locate(value)) == places(await led.locate(file)) == exact
    assert places(await led.locate(file, loose=True)) == [*exact, ("shout", "produced", "output", "loose")]
    assert [each["node"]["name"] for each in json.loads(cli("locate", file, "--json").stdout)] == [
        "make",
        "use",
        "send",
    ]
    assert "input.body.city" in cli("locate", "--value", "Zürich").stdout
    assert cli("locate").exit_code == cli("locate", tmp_path / "absent").exit_code == 2


async def test_locate_finds_who_wrote_and_who_read_a_file(led, trace, tmp_path):
    code, image = "def relu(x):\n    return max(x, 0)\n", bytes(range(256))
    await trace.add_node({"type": "write"}, files={"src/relu.py": code})
    await trace.add_node({"type": "other"}, image, files={"notes.json": '{"b": [1,2],\n "a": "Tea"}'})
    await trace.add_node({"type": "review", "prompt": f"Review this:\n{code}\nThanks"})
    await pad(trace)
    Path(file := tmp_path / "relu.py").write_text(code)
    assert places(await led.locate(file)) == [
        ("write", "wrote", "src/relu.py", "exact"),
        ("review", "consumed", "input.prompt", "within"),
    ]
    assert places(await led.locate(image)) == [("other", "produced", "output", "exact")]
    assert places(await led.locate({"a": "Tea", "b": [1, 2]})) == [("other", "wrote", "notes.json", "exact")]
    assert await led.locate(b'{"a":"TEA","b":[1,2]}') == []
    assert places(await led.locate(b'{"a":"TEA","b":[1,2]}', loose=True)) == [("other", "wrote", "notes.json", "loose")]
    assert await led.locate(code.replace("max", "min")) == []

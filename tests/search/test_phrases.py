"""Whatever was stored can be found: in an error, and with any quotation marks or control characters."""

import random

import ledger
from tests.support import sql

PIECES = [
    "say",
    "hi",
    "Né",
    '"',
    "'",
    "“",
    " ",
    " ",
    "\n",
    "\t",
    "\x00",
    "\x07",
    "\x1b[31m",
    "\x7f",
    "\\",
    "\\n",
    "\u2028",
]


async def names(led, text, **options):
    return [node.name for node in await led.search(text, limit=0, **options)]


async def test_a_stored_text_finds_itself_with_or_without_quotes(local):
    rng, trace = random.Random(3), await local.trace("task")
    texts = [f"w{number}x" + "".join(rng.choices(PIECES, k=9)) for number in range(120)]
    for number, text in enumerate(texts):
        await trace.add_node({"type": f"n{number}"}, f"before {text} after")
    for number, text in enumerate(texts):
        assert await names(local, text) == await names(local, f'"{text}"') == [f"n{number}"], text


async def test_an_error_is_found_for_as_long_as_the_node_has_it(local):
    trace = await local.trace("task")
    await trace.add_node({"type": "at_once"}, "zqoutput", error="zqerror: disk full")
    later = await trace.add_node({"type": "later"}, "zqoutput")
    await trace.mark_node_failed(later, "zqerror: no route")
    for number in range(40):
        await trace.add_node({"type": "pad"}, number)
    for text in ("zqerror", "zqoutput", "zqerror zqoutput"):
        assert await names(local, text) == await names(local, text, scan=True) == ["at_once", "later"]
    assert (await local.search('"no route"'))[0].excerpt.startswith("error: ")
    assert len(await local.locate("zqoutput")) == 2
    await trace.mark_node_completed("1")
    await trace.mark_node_completed(later)
    assert (await names(local, "zqerror"), await names(local, "zqoutput")) == ([], ["at_once", "later"])
    assert (await local.verify()).problems == []


async def test_an_error_that_another_replaced_is_not_found(led):
    trace = await led.trace("task")
    node = await trace.add_node({"type": "flaky"}, "zqoutput", error="zqfirst")
    await trace.mark_node_failed(node, "zqsecond")
    await trace.mark_node_failed(node, "zqthird")
    found = [await names(led, text) for text in ("zqfirst", "zqsecond", "zqthird", "zqoutput", "zqoutput zqthird")]
    assert found == [[], [], ["flaky"], ["flaky"], ["flaky"]]


async def test_an_index_that_lacks_errors_is_neither_used_nor_a_fault(sqlite_url):
    async with ledger.open(sqlite_url) as led:
        trace = await led.trace("task")
        for number in range(40):
            await trace.add_node({"type": "step"}, number, error=f"zqerror{number}x")
        await led.search("step")
        sql(sqlite_url, "DELETE FROM settings WHERE name = 'text_rules'")
        sql(sqlite_url, "DELETE FROM text_terms WHERE term >= CAST('zq' AS BLOB)")
        assert (await led.verify()).problems == []
        assert await names(led, "zqerror7x") == ["step"]
        assert (await led.verify()).problems == []

import re

import pytest

from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec

pytestmark = pytest.mark.anyio


async def test_a_fork_takes_an_answer_and_the_page_says_whose(local, admin):
    await (await local.trace("t")).add_node({"type": "approve"}, status="waiting")
    csrf = re.search(r'name="csrf" value="([^"]+)"', await admin.page("/nodes/t:001"))[1]
    await admin.post("/nodes/t:001/fork", data={"csrf": csrf, "answer": "no"})
    assert (await local.get_node("t:002")).result == "no"
    assert "set afterwards by <b>first</b>" in await admin.page("/nodes/t:002")
    assert "set afterwards" not in await admin.page("/nodes/t:001")


async def test_a_task_with_an_unfinished_call_is_not_clean(local, admin):
    change = Change((await local.trace("t")).task)
    change.start_call(NodeSpec(name="deploy"))
    await change.commit()
    page = await admin.page("/")
    assert "1 unfinished" in page and "</span> clean" not in page
    assert "deploy" in await admin.page("/search", status="pending")

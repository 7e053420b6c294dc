from ledger.log.ids import new_node_id
from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec

NOON = 1_785_758_400 * 10**6  # 2026-08-03T12:00Z


def call(given=90, made=10, *, start=0, ms=100, model="small", reply=None, inside=None, metrics=(), context=(), **more):
    """Describe a model call that began `start` milliseconds after noon."""
    usage = {"input_tokens": given, "output_tokens": made} if given else {}
    return NodeSpec(
        **{"name": "chat", "kind": "model", **more},
        id=new_node_id(),
        started=NOON + start * 1000,
        ended=NOON + (start + ms) * 1000,
        caller=inside and inside.id,
        metrics=usage | dict(metrics),
        context={"model": model, "response_id": reply and f"msg_{reply:0>24}", **dict(context)},
    )


async def record(led, task, *specs, **start):
    change = Change((await led.trace(task, **start)).task)
    for spec in specs:
        change.add_node(spec)
    await change.commit()


async def paid(led, **filters):
    """Return the model calls, and all the tokens."""
    (models,), (everything,) = await led.stats(kind="model", **filters), await led.stats(**filters)
    return models["calls"], everything["total_tokens"]


async def tokens(led):
    return {task.task_id: task.tokens for task in await led.tasks()}

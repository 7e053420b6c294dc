"""A tool loop as a wrapped client records it: each turn sends all before it, and each run has its own ids."""

from ledger.tasks.change import Change
from ledger.tasks.spec import NodeSpec


async def record_tool_loop(led, name, turns, *, changed=None, system="Be brief."):
    """At turn `changed` the tool gives another answer. The model then asks for other pages, and fails in the end."""
    change = Change((await led.trace(name)).task)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Read the manual."}]

    def add(name, number, **fields):
        change.add_node(NodeSpec(name=name, key=number.to_bytes(32, "big"), started=number, ended=number + 1, **fields))

    for turn in range(turns):
        is_astray = (changed is not None and turn > changed) or (system != "Be brief." and turn > 2)
        page = f"{turn}{'b' * is_astray}"
        call = {
            "id": f"{name}-{turn}",
            "type": "function",
            "function": {"name": "read", "arguments": f'{{"page": "{page}"}}'},
        }
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        response = {
            "id": f"response-{name}-{turn}",
            "choices": [{"message": reply}],
            "usage": {"total_tokens": len(name)},
        }
        add("chat", 10 * turn + 1, kind="model", arguments={"messages": messages[:]}, result=response)
        text = f"Page {page} says {'nothing' if turn == changed else 'something'} of use. " * 4
        add("read", 10 * turn + 5, kind="tool", arguments={"page": page}, result=text)
        messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": text}]
    outcome = {"result": "Done."} if changed is None else {"status": "failed", "error": "too long"}
    add("chat", 10 * turns + 1, kind="model", arguments={"messages": messages}, **outcome)
    await change.commit()

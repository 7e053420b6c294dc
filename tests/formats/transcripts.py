"""Small files in other tools' formats, and a way to read them without a ledger."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

from ledger.formats.reading import Reading
from ledger.formats.records import read_records


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def read(content):
    """Read bytes, or one JSON value, into drafts."""
    content = content if isinstance(content, bytes) else json.dumps(content, indent=1).encode()
    reading = Reading(read_records(io.BytesIO(content)), Path("sample"))
    nodes = list({id(node): node for batch in reading for node in batch}.values())
    tools = [node for node in nodes if node.kind == "tool"]
    return SimpleNamespace(format=reading.format, damaged=reading.damaged, nodes=nodes, tools=tools)


def openai_call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def chat(question="Weather in Oslo?", answer="rain"):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [openai_call("c1", "weather", city="Oslo")]},
        {"role": "tool", "tool_call_id": "c1", "content": answer},
        {"role": "assistant", "content": "Take a coat."},
    ]


def claude(uuid, parent, role, content, *, reply=None, output_tokens=0, second=0, **fields):
    message = {"role": role, "content": content}
    if role == "assistant":
        usage = {"input_tokens": 3, "cache_read_input_tokens": 100, "output_tokens": output_tokens}
        message |= {"id": reply or uuid, "model": "claude-x", "usage": usage}
    envelope = {"type": role, "uuid": uuid, "parentUuid": parent, "sessionId": "s1"}
    return envelope | {"timestamp": f"2026-01-01T00:00:{second:02}Z", "message": message} | fields


def tool_use(call_id, name, **arguments):
    return [{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]


def tool_result(call_id, content, **fields):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}]


def claude_session():
    """One reply over four lines, with two parallel calls whose results come back in the other order."""
    return [
        claude("u1", None, "user", "Fix it", second=1),
        claude("a0", "u1", "assistant", [{"type": "thinking", "thinking": "Hm."}], reply="m1", second=2),
        claude("a1", "a0", "assistant", [{"type": "text", "text": "Looking."}], reply="m1", second=2),
        claude("a2", "a1", "assistant", tool_use("t1", "Read", path="a"), reply="m1", output_tokens=2, second=3),
        claude("a3", "a2", "assistant", tool_use("t2", "Bash", command="ls"), reply="m1", output_tokens=40, second=4),
        claude("r2", "a3", "user", tool_result("t2", "denied", is_error=True), second=5),
        claude("r1", "a2", "user", tool_result("t1", "text of a"), second=6),
        claude("a4", "r1", "assistant", [{"type": "text", "text": "Done."}], output_tokens=5, second=7),
    ]


def span(span_id, parent=None, *, name="work", start=1, end=2, trace="ab" * 16, attributes=None, **fields):
    typed = {str: "stringValue", int: "intValue"}
    return {
        "traceId": trace,
        "spanId": f"{span_id:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str((1_700_000_000 + start) * 10**9),
        "endTimeUnixNano": str((1_700_000_000 + end) * 10**9),
        "attributes": [{"key": k, "value": {typed[type(v)]: str(v)}} for k, v in (attributes or {}).items()],
        **fields,
    }


def otlp(*spans):
    return {"resourceSpans": [{"scopeSpans": [{"spans": list(spans)}]}]}

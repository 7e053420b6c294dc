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


def codex(kind, ordinal=None, /, **payload):
    line = {"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload}
    return line if ordinal is None else line | {"ordinal": ordinal}


def codex_turn(prompt, *, ordinal=None, tokens=100, total=100):
    """A turn as newer releases write it: the prompt is marked by `item_completed`, and usage is given twice."""
    used = {"input_tokens": tokens - 10, "output_tokens": 10, "total_tokens": tokens}
    counts = {"last_token_usage": used, "total_token_usage": {"total_tokens": total}}
    return [
        codex("event_msg", ordinal, type="task_started", turn_id=prompt),
        codex("response_item", type="message", role="user", content=[{"type": "input_text", "text": prompt}]),
        codex("event_msg", type="item_completed", item={"type": "UserMessage", "id": prompt}),
        codex("response_item", type="message", role="assistant", content=f"re {prompt}"),
        codex("token_usage_record", response_id=f"resp_{prompt}", usage=used),
        codex("event_msg", type="token_count", info=counts),
    ]


def codex_call(call_id, name, output, *events):
    return [
        codex("response_item", type="function_call", name=name, arguments="{}", call_id=call_id),
        *(codex("event_msg", **event) for event in events),
        codex("response_item", type="function_call_output", call_id=call_id, output=output),
    ]


def gemini(message_id, role, content, **fields):
    return {"id": message_id, "timestamp": "2026-01-01T00:00:01Z", "type": role, "content": content, **fields}


def gemini_call(call_id, name, output, status="success", **fields):
    result = [{"functionResponse": {"id": call_id, "name": name, "response": {"output": output}}}]
    return {"id": call_id, "name": name, "args": {"n": 1}, "result": result, "status": status, **fields}


def gemini_session():
    """The reply is written three times: as it arrives, with its tokens, and with its calls."""
    reply = gemini("g", "gemini", "Reading.", model="gemini-x", thoughts=[{"subject": "Plan", "description": "Read."}])
    counted = reply | {"tokens": {"input": 100, "output": 10, "cached": 40, "thoughts": 5, "tool": 0, "total": 115}}
    calls = [
        gemini_call("c1", "read_file", "oak", agentId="helper"),
        gemini_call("c2", "run_shell_command", "Output: no\nExit Code: 2\nProcess Group PGID: 7"),
        gemini_call("c3", "replace", "stopped", "cancelled"),
    ]
    return [
        {"sessionId": "g1", "projectHash": "h", "kind": "main"},
        {"$set": {"messages": [gemini("0", "user", [{"text": "<session_context>Linux</session_context>"}])]}},
        gemini("u", "user", [{"text": "List the trees."}]),
        {"$set": {"lastUpdated": "2026-01-01T00:00:01Z"}},
        reply,
        counted,
        counted | {"toolCalls": calls},
        gemini("r", "user", calls[0]["result"]),
    ]


def cursor(role, *blocks):
    content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"role": role, "message": {"content": content}}


def cursor_session():
    stamp = "<timestamp>Monday, Aug 24, 2026, 3:01 PM (UTC-5)</timestamp>"
    return [
        cursor("user", f"{stamp}\n<user_query>\nList the trees.\n</user_query>"),
        cursor("assistant", "Asking.", {"type": "tool_use", "name": "Task", "input": {"prompt": "look"}}),
        {"type": "turn_ended", "status": "success"},
        {"type": "turn_ended", "status": "error", "error": "usage limit"},
    ]


def resolver_output(number=7):
    history = [
        {"content": "You are an agent.", "action": "system"},
        {"content": "Fix the crash.", "wait_for_response": False, "action": "message"},
        {"command": "pytest", "thought": "Test first.", "action": "run"},
        {"content": "1 failed", "command": "pytest", "observation": "run", "metadata": {"exit_code": 1}},
        {"path": "a.py", "thought": "", "action": "read"},
        {"content": "x = 1", "path": "a.py", "observation": "read"},
        {"content": "Go on?", "wait_for_response": True, "action": "message"},
    ]
    metrics = {"accumulated_cost": 0.25, "accumulated_token_usage": {"prompt_tokens": 90, "completion_tokens": 10}}
    issue = {"owner": "o", "repo": "r", "number": number}
    return {"issue": issue, "git_patch": "", "history": history, "metrics": metrics, "success": False}

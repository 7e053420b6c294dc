"""A local model that never says the same thing twice.

The first user message is a plan: each word names the tool of one turn, and `a+b` names two at once. Arguments, ids,
token counts and the last answer are random, so a call that is made again cannot pass for a replay.
"""

import json
import os
import random
import re
import secrets
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def follow_plan(body):
    """Return the tool calls or the text of the reply."""
    items = body.get("messages") or body["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    plan = next(item["content"] for item in items if item.get("role") == "user")
    plan = plan if isinstance(plan, str) else plan[0]["text"]
    done = sum(item.get("role") == "tool" or item.get("type") == "function_call_output" for item in items)
    for step in (word.split("+") for word in plan.split() if not word.startswith("#")):
        if done <= 0:
            return [(f"call_{secrets.token_hex(4)}", name, arguments_for(name)) for name in step], None
        done -= len(step)
    return [], f"Done {secrets.token_hex(6)}"


def arguments_for(name):
    word = f"w{secrets.token_hex(6)}"
    return json.dumps({"helper": {"input": f"note #{word}"}, "transfer_to_closer": {}}.get(name, {"text": word}))


def chat(head, calls, text, tokens, stream):
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    listed = [
        {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (id, name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})
    head |= {"id": f"chatcmpl-{secrets.token_hex(6)}", "created": 1, "object": "chat.completion"}
    end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    if not stream:
        return head | {"choices": [end | {"message": message}], "usage": usage}
    head["object"] = "chat.completion.chunk"
    deltas = [message] if calls else [message | {"content": text[:5]}, {"content": text[5:]}]
    return [
        *(head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        head | {"choices": [end | {"delta": {}}], "usage": usage},
    ]


def responses(head, calls, text, tokens, stream):
    usage = {"input_tokens": tokens[0], "output_tokens": tokens[1], "total_tokens": sum(tokens)}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments}
        for id, name, arguments in calls
    ] or [{"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}]
    whole = head | {"id": f"resp_{secrets.token_hex(6)}", "object": "response", "status": "completed"}
    whole |= {"output": output, "usage": usage}
    deltas = [
        {"type": "response.output_text.delta", "delta": piece} for piece in ([text[:5], text[5:]] if text else [])
    ]
    return [*deltas, {"type": "response.completed", "response": whole}] if stream else whole


def gemini(head, calls, text, tokens, stream):
    parts = [{"functionCall": {"name": name, "args": json.loads(arguments)}} for _, name, arguments in calls]
    candidate = {"content": {"role": "model", "parts": parts or [{"text": text}]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": tokens[0], "candidatesTokenCount": tokens[1]}
    return {"candidates": [candidate], "usageMetadata": usage}


def anthropic_stream(head, calls, text, tokens, stream):
    head |= {"id": f"msg_{secrets.token_hex(6)}", "type": "message", "role": "assistant", "content": []}
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
    if calls:
        ((id, name, arguments),) = calls
        block = {"type": "tool_use", "id": id, "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": arguments}
    ending = {"stop_reason": "tool_use" if calls else "end_turn"}
    return [
        {"type": "message_start", "message": head | {"usage": {"input_tokens": tokens[0], "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": tokens[1]}},
        {"type": "message_stop"},
    ]


APIS = {"/completions": chat, "/responses": responses, ":generateContent": gemini, "/messages": anthropic_stream}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if server.kills and len(server.replies) not in server.killed_at:
            server.killed_at.add(len(server.replies))
            os.kill(int(re.search(r"pid-(\d+)", str(self.headers))[1]), signal.SIGKILL)
            return
        calls, text = server.decide(body)
        tokens = random.randint(10, 999), random.randint(10, 999)
        server.replies.append({"calls": calls, "text": text, "tokens": tokens, "request": body})
        answer = next(answer for path, answer in APIS.items() if path in self.path)
        reply = answer({"model": body.get("model")}, calls, text, tokens, body.get("stream"))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if body.get("stream") else "application/json")
        self.end_headers()
        events = (f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n" for event in reply)
        self.wfile.write(("".join(events) if body.get("stream") else json.dumps(reply)).encode())

    def log_message(self, *_):
        pass


class RandomModel(ThreadingHTTPServer):
    """With `kills` set, it kills the client once in each request. The client's API key is `pid-<its process id>`."""

    def __init__(self, decide=follow_plan):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.decide, self.replies, self.kills, self.killed_at = decide, [], False, set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

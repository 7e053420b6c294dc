"""A local server that answers as the OpenAI and Anthropic APIs do."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chat(pieces, stream):
    head = {"id": "c1", "created": 1, "model": "gpt-test"}
    usage = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    if not stream:
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "".join(pieces)}}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant"}, *({"content": piece} for piece in pieces)]
    return [
        *({**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas),
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage},
        "[DONE]",
    ]


def responses(pieces, stream):
    content = [{"type": "output_text", "text": "".join(pieces), "annotations": []}]
    output = [{"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": content}]
    usage = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
    whole = {"id": "r1", "object": "response", "model": "gpt-test", "output": output, "usage": usage}
    deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in pieces]
    return [*deltas, {"type": "response.completed", "response": whole}] if stream else whole


def messages(pieces, stream):
    head = {"id": "m1", "type": "message", "role": "assistant", "model": "claude-test"}
    if not stream:
        content = [{"type": "text", "text": "".join(pieces)}]
        return {**head, "content": content, "usage": {"input_tokens": 3, "output_tokens": 4}}
    return [
        {"type": "message_start", "message": {**head, "content": [], "usage": {"input_tokens": 3, "output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": p}} for p in pieces),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests += 1
        answer = {"completions": chat, "responses": responses, "messages": messages}[self.path.rsplit("/", 1)[1]]
        reply = answer(self.server.pieces, body.get("stream"))
        if self.server.status != 200:
            reply = {"error": {"message": "slow down", "type": "rate_limit_error"}}
        self.send_response(self.server.status)
        self.send_header("content-type", "text/event-stream" if isinstance(reply, list) else "application/json")
        self.end_headers()
        if isinstance(reply, dict):
            self.wfile.write(json.dumps(reply).encode())
            return
        for event in reply:
            name = f"event: {event['type']}\r\n" if isinstance(event, dict) and "type" in event else ""
            self.wfile.write(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\r\n\r\n".encode())
            if self.server.hold and "Hel" in str(event):
                self.server.hold.wait(10)
                return

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.status, self.pieces, self.hold = 0, 200, ["Hel", "lo"], None

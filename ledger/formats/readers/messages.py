"""The messages of the OpenAI Chat Completions, OpenAI Responses and Anthropic Messages APIs.

Agents mix the three freely, so one reader takes them all.
"""

import re
from typing import Any

from ledger.formats.drafts import Json, NodeDraft
from ledger.formats.fields import as_text, mapping, number, parse_embedded, rest, text
from ledger.formats.readers.base import MalformedRecordError, objects
from ledger.formats.readers.branch import Branch
from ledger.usage.reading import reply_context, usage_metrics

_CALL_ARGUMENTS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "mcp_call": "arguments",
    "local_shell_call": "action",
    "shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}
_CODEX_OUTCOME = re.compile(r"^(?:Exit code:|Process exited with code) (-?\d+)\r?$|^Output:", re.MULTILINE)
_MESSAGE_FIELDS = {"role", "type", "content", "tool_calls", "function_call", "reasoning_content", "usage", "timestamp"}
_RESULT_FIELDS = {"role", "type", "content", "output", "name", "tool_call_id", "call_id", "id", "timestamp"}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str):
        return "content" in value or "tool_calls" in value or "function_call" in value
    return text(value.get("type")) in _CALL_ARGUMENTS or value.get("type") == "function_call_output"


def split_blocks(content: Any, wanted: str) -> tuple[list[Json], Any, str | None]:
    """Anthropic content as its blocks of the wanted type, the other content, and the model's thinking."""
    if not isinstance(content, list):
        return [], content, None
    found, others, thoughts = [], [], []
    for block in content:
        block_type = block.get("type") if isinstance(block, dict) else None
        if block_type == wanted:
            found.append(block)
        elif block_type == "thinking":
            thoughts.append(as_text(block.get("thinking")))
        else:
            others.append(block)
    return found, others, "\n\n".join(thoughts) or None


class Conversation:
    """Reads messages and Responses items into a branch."""

    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self.reply: NodeDraft | None = None
        """The latest reply, to which token use belongs."""
        self._replying = False

    def add(self, item: Json) -> None:
        role = item["role"].strip().lower() if text(item.get("role")) else None
        if role == "assistant":
            self._assistant(item)
        elif role in ("tool", "function"):
            self._replying = False
            self.branch.answer(item.get("tool_call_id"), item.get("content"), details=rest(item, _RESULT_FIELDS))
        elif isinstance(role, str):
            self._incoming(role, item)
        elif isinstance(item.get("type"), str):
            self._item(item["type"], item)
        else:
            raise MalformedRecordError("a message has neither `role` nor `type`")

    def end_reply(self) -> None:
        self._replying = False

    def _incoming(self, role: str, message: Json) -> None:
        self._replying = False
        results, content, _ = split_blocks(message.get("content"), "tool_result")
        for block in results:
            self.branch.answer(block.get("tool_use_id"), block.get("content"), failed=bool(block.get("is_error")))
        if content or not results:
            self.branch.message(role, content, rest(message, _MESSAGE_FIELDS))

    def _assistant(self, message: Json) -> None:
        blocks, content, thinking = split_blocks(message.get("content"), "tool_use")
        calls = [(block.get("name"), block.get("input"), block.get("id")) for block in blocks]
        calls += map(_chat_call, objects(message.get("tool_calls"), "tool_calls"))
        if message.get("function_call"):
            calls.append(_chat_call({"function": message["function_call"]}))
        # Only Responses items carry on a reply; each chat message is a whole one.
        self._replying = self._replying and message.get("type") == "message" and not calls
        if calls:
            self.branch.abandon_calls()
        reply = self._speak(content, thinking or message.get("reasoning_content"))
        reply.context = reply.context | rest(message, _MESSAGE_FIELDS)
        if message.get("usage"):
            reply.metrics = usage_metrics(message["usage"])
            # Only a whole Anthropic reply has its usage, and the id of the response, on the message.
            reply.context |= reply_context(response_id=message.get("type") == "message" and message.get("id"))
        for call in calls:
            self.branch.call(*call)

    def _speak(self, content: Any, reasoning: Any = None) -> NodeDraft:
        if self._replying and self.reply:
            self.branch.extend(self.reply, content, reasoning)
        else:
            self.reply, self._replying = self.branch.reply(content, reasoning), True
        return self.reply

    def _item(self, item_type: str, item: Json) -> None:
        if item_type == "reasoning":
            self._speak(None, as_text(item.get("content") or item.get("summary")))
        elif item_type in _CALL_ARGUMENTS:
            self._speak(None)
            name, call_id = item.get("name") or item_type.removesuffix("_call"), item.get("call_id") or item.get("id")
            self.branch.call(name, item.get(_CALL_ARGUMENTS[item_type]), call_id)
            if item_type == "mcp_call":
                self.branch.answer(call_id, item.get("error") or item.get("output"), failed=bool(item.get("error")))
        elif item_type.removesuffix("_output") in _CALL_ARGUMENTS:
            self._replying = False
            output = item.get("output")
            failed = item.get("status") == "failed" or _failed(output)
            self.branch.answer(item.get("call_id"), output, failed=failed, details=rest(item, _RESULT_FIELDS))
        else:
            node = self.branch.add_step(item_type, item)
            if item_type == "error" or item.get("status") == "failed":
                self.branch.fail(node, item.get("error") or item.get("message") or "failed")


def _chat_call(call: Json) -> tuple[Any, Any, Any]:
    """Name, arguments and id. Some frameworks write the function's fields on the call itself."""
    function = call.get("function") or call.get("custom") or call
    if isinstance(function, str):
        return function, call.get("arguments"), call.get("id")
    if not mapping(function).get("name"):
        raise MalformedRecordError("a tool call has no name")
    arguments = next((function[field] for field in ("arguments", "input", "args") if field in function), None)
    return function["name"], arguments, call.get("id")


def _failed(output: Any) -> bool:
    """Codex gives a command's exit code in an object around its output, or in lines of text above `Output:`."""
    if isinstance(output, list) and output:
        output = mapping(output[0]).get("text")
    if isinstance(output, str):
        if not output.startswith('{"output"'):
            outcome = _CODEX_OUTCOME.search(output)
            return bool(outcome and number(outcome[1])) or output.startswith("apply_patch verification failed")
        output = parse_embedded(output)
    return bool(number(mapping(mapping(output).get("metadata")).get("exit_code")))

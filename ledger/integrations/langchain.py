"""A LangChain callback handler. Chains, tools, retrievers and models become calls of one task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ledger.formats.fields import present
from ledger.integrations import needing
from ledger.integrations.langchain_usage import reply_of
from ledger.log.events import Kind, Status
from ledger.recording import Call, begin_call, finish_call
from ledger.recording.call import active

with needing("langchain", "LedgerCallbackHandler"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import BaseMessage, SystemMessage, ToolMessage
    from langchain_core.outputs import LLMResult

_HIDDEN_TAG = "langsmith:hidden"
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_NOT_PARAMETERS = ("tools", "functions", "model", "model_name", "_type")
_MESSAGE_FIELDS = ("name", "tool_calls", "invalid_tool_calls", "tool_call_id", "additional_kwargs")

Serialized = Mapping[str, Any] | None


@dataclass(eq=False)
class _Run:
    """A LangChain run that has started and not ended."""

    call: Call | None
    """None for a step that LangChain tags as hidden. Its children are recorded under its parent."""
    parent: "_Run | None"
    children: set[UUID] = field(default_factory=set)


class LedgerCallbackHandler(BaseCallbackHandler):
    """Records to the configured ledger: into the current run or skill if there is one, and else to a new task.

    One handler serves any number of chains at once, blocking or async.
    """

    def __init__(self, *, agent: str | None = None) -> None:
        self._agent = agent
        self._runs: dict[UUID | None, _Run] = {}

    @property
    def run_inline(self) -> bool:  # type: ignore[override]
        """Keep callbacks off the event loop inside a run, where recording a call waits for the disk."""
        scope = active.get()
        return scope is None or not scope.sink.synchronous

    def _begin(
        self, kind: Kind, serialized: Serialized, arguments: Any, details: Mapping[str, Any], **context: Any
    ) -> None:
        parent = outer = self._runs.get(details.get("parent_run_id"))
        while outer and outer.call is None:
            outer = outer.parent
        run = _Run(None, parent)
        metadata, tags = details.get("metadata") or {}, details.get("tags") or []
        if kind != "step" or outer is None or _HIDDEN_TAG not in tags:
            described = serialized or {}
            name = details.get("name") or described.get("name") or (described.get("id") or [kind])[-1]
            agent = metadata.get("lc_agent_name") or self._agent
            if outer is None:  # Inner runs inherit metadata and tags, so only the outermost records them.
                context |= {"metadata": metadata, "tags": tags}
            run.call = begin_call(
                str(name),
                arguments if isinstance(arguments, dict) else {"input": arguments},
                kind="agent" if kind == "step" and outer is None else kind,
                caller=outer.call if outer else "current",
                agent=str(agent) if agent else None,
                context=present(**context),
            )
        self._runs[details["run_id"]] = run
        if parent:
            parent.children.add(details["run_id"])

    def _finish(
        self, run_id: UUID, output: Any = None, error: BaseException | None = None, status: Status | None = None
    ) -> None:
        if (run := self._runs.pop(run_id, None)) is None:
            return
        if run.parent:
            run.parent.children.discard(run_id)
        if error is not None and type(error).__name__ == "ParentCommand":  # LangGraph's way to hand control over.
            output, error = error.args[0], None
        elif status == "cancelled" or not isinstance(error, Exception | None):
            for child in list(run.children):  # LangChain does not report the end of a tool that is cancelled.
                self._finish(child, status="cancelled")
        if run.call:
            finish_call(run.call, output, error=error, status=status)

    def _call(self, run_id: UUID) -> Call | None:
        run = self._runs.get(run_id)
        return run.call if run else None

    def on_chain_start(self, serialized: Serialized, inputs: Any, **details: Any) -> None:
        self._begin("step", serialized, inputs, details)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **details: Any) -> None:
        # A chain whose input is a stream learns it only at the end.
        if (inputs := details.get("inputs")) is not None and (call := self._call(run_id)):
            call.arguments, call.input = call.capture(inputs if isinstance(inputs, dict) else {"input": inputs}), None
        self._finish(run_id, outputs)

    def on_tool_start(self, serialized: Serialized, input_str: str, **details: Any) -> None:
        arguments = input_str if details.get("inputs") is None else details["inputs"]
        context = {"description": (serialized or {}).get("description"), "call_id": details.get("tool_call_id")}
        self._begin("tool", serialized, arguments, details, **context)

    def on_tool_end(self, output: Any, *, run_id: UUID, **details: Any) -> None:
        if not isinstance(output, ToolMessage):
            return self._finish(run_id, output)
        result = output.content if output.artifact is None else {"content": output.content, "artifact": output.artifact}
        return self._finish(run_id, result, status="failed" if output.status == "error" else None)

    def on_retriever_start(self, serialized: Serialized, query: str, **details: Any) -> None:
        self._begin("tool", serialized, {"query": query}, details)

    def on_retriever_end(self, documents: Sequence[Any], *, run_id: UUID, **details: Any) -> None:
        self._finish(run_id, documents)

    def on_chat_model_start(self, serialized: Serialized, messages: list[list[BaseMessage]], **details: Any) -> None:
        sent = [message for conversation in messages for message in conversation]
        prompt = "\n\n".join(message.text for message in sent if isinstance(message, SystemMessage))
        arguments = {"messages": [_plain(message) for message in sent]}
        self._begin("model", serialized, arguments, details, prompt=prompt, **_model_context(details))

    def on_llm_start(self, serialized: Serialized, prompts: list[str], **details: Any) -> None:
        self._begin("model", serialized, {"prompts": prompts}, details, **_model_context(details))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **details: Any) -> None:
        if call := self._call(run_id):
            # Every candidate repeats the whole request's counts, so only the first is read.
            message = next((getattr(each, "message", None) for each in _generations(response)), None)
            metrics, context = reply_of(message, response.llm_output)
            call.annotate(metrics=metrics or None, **context)
        self._finish(run_id, _replies(response))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        so_far = details.get("response")
        self._finish(run_id, _replies(so_far) if isinstance(so_far, LLMResult) else None, error)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self._finish(run_id, error=error)

    on_tool_error = on_retriever_error = on_chain_error


def _plain(message: BaseMessage) -> dict[str, Any]:
    role = getattr(message, "role", None) or _ROLES.get(message.type, message.type)
    fields = {name: value for name in _MESSAGE_FIELDS if (value := getattr(message, name, None))}
    return {"role": role, "content": message.content, **fields}


def _model_context(details: Mapping[str, Any]) -> dict[str, Any]:
    given, metadata = details.get("invocation_params") or {}, details.get("metadata") or {}
    tools = [tool for tool in given.get("tools") or given.get("functions") or () if isinstance(tool, Mapping)]
    parameters = {name: value for name, value in given.items() if name not in _NOT_PARAMETERS and value is not None}
    return {
        "model": metadata.get("ls_model_name") or given.get("model") or given.get("model_name") or given.get("_type"),
        "provider": metadata.get("ls_provider"),
        "parameters": parameters,
        "tools": [(tool.get("function") or tool).get("name") or tool.get("type") for tool in tools],
    }


def _generations(response: LLMResult) -> list[Any]:
    return [generation for candidates in response.generations for generation in candidates]


def _replies(response: LLMResult) -> Any:
    replies = [_plain(each.message) if hasattr(each, "message") else each.text for each in _generations(response)]
    return replies[0] if len(replies) == 1 else replies or None


def __getattr__(name: str) -> Any:
    """`LedgerMiddleware` is imported on first use, since it needs `langchain` and the handler only `langchain-core`."""
    if name != "LedgerMiddleware":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ledger.integrations.agents.langchain import LedgerMiddleware

    return LedgerMiddleware

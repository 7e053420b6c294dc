"""A LangChain callback handler. Chains, tools, retrievers and models become calls of one task."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from ledger.formats.fields import present
from ledger.integrations import needing
from ledger.integrations.langchain_threads import Invocation, invocation
from ledger.integrations.langchain_usage import reply_of
from ledger.log.events import Kind, Status
from ledger.log.ids import now
from ledger.recording import Call, begin_call, finish_call
from ledger.recording.call import Scope, active, frameworks
from ledger.tasks.graph_steps import plain_message

with needing("langchain", "LedgerCallbackHandler"):
    from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
    from langchain_core.messages import BaseMessage, SystemMessage, ToolMessage
    from langchain_core.outputs import LLMResult
    from langchain_core.runnables.config import var_child_runnable_config

_HIDDEN_TAG = "langsmith:hidden"
_NOT_PARAMETERS = ("tools", "functions", "model", "model_name", "_type")

Serialized = Mapping[str, Any] | None


@dataclass(eq=False)
class _Run:
    """A LangChain run that has started and not ended."""

    parent: "_Run | None"
    ambient: Scope | None
    """The scope that was active when it started."""
    caller: Scope | None = None
    call: Call | None = None
    """None for a step that LangChain tags as hidden. Its children are recorded under its caller."""
    children: set[UUID] = field(default_factory=set)

    def scope(self, step: int | None = None) -> Scope | None:
        """Return what its children begin inside."""
        return self.call or self.caller


class _GraphRun(_Run):
    """An outermost run with a thread id. Its call begins with its first step, when its task is known."""

    def __init__(self, thread_id: str, begin: Callable[..., Call]) -> None:
        super().__init__(None, active.get())
        self.invocation, self._begin, self._started = Invocation(thread_id), begin, now()
        self._lock = threading.Lock()
        invocation.set(self.invocation)

    def scope(self, step: int | None = None) -> Scope:
        with self._lock:
            sink = self.invocation.sink_for(step) if self.call is None or step is not None else None
            if self.call is None:
                self.call = self._begin(caller=sink and Scope(sink))
                self.call.started = self._started
        if sink is None:
            return self.call
        scope = Scope(sink, self.call.node)
        scope.agent = self.call.agent
        return scope


class LedgerCallbackHandler(BaseCallbackHandler):
    """Records to the configured ledger: into the current run or skill if there is one, and else to a new task.

    Outside those, the calls of a graph that has a `LedgerSaver` go to its thread's task.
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
        parent, ambient = self._runs.get(details.get("parent_run_id")), active.get()
        metadata, tags = details.get("metadata") or {}, details.get("tags") or []
        described = serialized or {}
        agent = metadata.get("lc_agent_name") or self._agent
        if parent is None:  # Inner runs inherit metadata and tags, so only the outermost records them.
            context |= {"metadata": metadata, "tags": tags}
        begin = partial(
            begin_call,
            str(details.get("name") or described.get("name") or (described.get("id") or [kind])[-1]),
            arguments if isinstance(arguments, dict) else {"input": arguments},
            kind="agent" if kind == "step" and parent is None else kind,
            agent=str(agent) if agent else None,
            context=present(**context),
        )
        if parent is not None:
            step = metadata.get("langgraph_step")
            outer = parent.scope(step if type(step) is int else None)
            # A skill that the parent called may be the one that runs this.
            run = _Run(parent, ambient, ambient if _is_inside(ambient, outer) else outer)
            if kind != "step" or _HIDDEN_TAG not in tags:
                run.call = begin(caller=run.caller)
        elif kind == "step" and "thread_id" in metadata and ambient is None and _running_call(None) is None:
            run = _GraphRun(str(metadata["thread_id"]), begin)
        else:
            run = _Run(None, ambient, call=begin())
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
        if isinstance(run, _GraphRun):
            run.scope()
            run.invocation.end()
        if run.call:
            finish_call(run.call, output, error=error, status=status)

    def _call(self, run_id: UUID) -> Call | None:
        run = self._runs.get(run_id)
        return run.call if run and run.scope() else None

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


def _is_inside(scope: Scope | None, outer: Scope | None) -> bool:
    while scope is not None and scope is not outer:
        scope = scope.caller
    return scope is not None


def _plain(message: BaseMessage) -> dict[str, Any]:
    return plain_message(vars(message))


def _running_call(scope: Scope | None) -> Scope | None:
    """Return the call of the LangChain run whose code is running, unless a skill has been entered since it began."""
    manager = (var_child_runnable_config.get() or {}).get("callbacks")
    if isinstance(manager, BaseCallbackManager):
        for handler in manager.handlers:
            run = handler._runs.get(manager.parent_run_id) if isinstance(handler, LedgerCallbackHandler) else None
            if run and run.ambient is scope:
                return run.scope()
    return None


frameworks.append(_running_call)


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

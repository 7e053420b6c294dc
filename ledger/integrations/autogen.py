"""Recording an AutoGen AgentChat team: its runs, its agents' turns, their model calls and their tools.

AgentChat has no callbacks, so `record` wraps methods of the objects that it is given, and of no others.
"""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ledger.errors import InvalidInputError
from ledger.formats.fields import present
from ledger.integrations import needing
from ledger.integrations.autogen_internals import default_parameters, handoff_tools, held_objects, participant_names
from ledger.log.events import Kind, Status
from ledger.recording import Call, abegin_call, afinish_call, current
from ledger.recording.generators import first_step
from ledger.recording.lifecycle import Inside
from ledger.usage.reading import usage_metrics

with needing("autogen", "Recording AutoGen"):
    from autogen_agentchat.base import ChatAgent, Response, TaskResult, Team
    from autogen_core.code_executor import CodeExecutor, CodeResult
    from autogen_core.models import ChatCompletionClient, CreateResult, SystemMessage
    from autogen_core.tools import BaseTool, ToolResult, Workbench
    from pydantic import BaseModel

Recorded = TypeVar("Recorded", bound=Team | ChatAgent)
_PARTS = (Team, ChatAgent, ChatCompletionClient, Workbench, CodeExecutor, BaseTool)
_MARK = "_ledger_recorder"


@dataclass
class _Start:
    """What is recorded of a call when it begins."""

    name: str
    kind: Kind
    arguments: dict[str, Any]
    context: dict[str, Any] = field(default_factory=dict)
    agent: str | None = None


_Describe = Callable[[Any, Mapping[str, Any]], _Start]


def record(team: Recorded) -> Recorded:
    """Record all that a team, or a single agent, does from now on. Returns the same object.

    Calls go to the configured ledger: into the current run or skill if there is one, and else to a new task.
    """
    if not isinstance(team, Team | ChatAgent):
        raise InvalidInputError(f"record takes an AgentChat team or agent, not a {type(team).__name__}")
    _attach(team, None)
    return team


def _attach(part: Any, owner: "_PartRecorder | None") -> None:
    if _MARK in vars(part):
        return
    recorder = vars(part)[_MARK] = _PartRecorder(part, owner)
    for kind, describe, methods in _WRAPPED:
        for method in methods if isinstance(part, kind) else ():
            if hasattr(part, method):
                setattr(part, method, recorder.wrap(getattr(part, method), describe))
    for handoff in handoff_tools(part):  # The one kind of tool that no workbench runs.
        if _MARK not in vars(handoff):
            vars(handoff)[_MARK] = own = _PartRecorder(handoff, None)
            handoff.run_json = own.wrap(handoff.run_json, _handoff)
    if not isinstance(part, ChatCompletionClient):  # A client inside another, such as a cache, makes the same call.
        for each in held_objects(part):
            if isinstance(each, _PARTS) and hasattr(each, "__dict__"):
                _attach(each, recorder if isinstance(part, Team) else None)


class _PartRecorder:
    """Records the calls of one team, agent, model client, workbench or code executor."""

    def __init__(self, part: Any, team: "_PartRecorder | None") -> None:
        self._part, self._team = part, team
        self._open: list[Call] = []

    def wrap(self, method: Callable[..., Any], describe: _Describe) -> Callable[..., Any]:
        bind = inspect.signature(method).bind

        async def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            start = describe(self._part, bind(*args, **kwargs).arguments)
            # A runtime that was started before the team's run does not carry its context.
            team_run = self._team._open[-1] if self._team and self._team._open and current() is None else None
            call = await abegin_call(
                start.name,
                _plain(start.arguments),
                kind=start.kind,
                caller=team_run or "current",
                agent=start.agent,
                context=present(**start.context),
            )
            self._open.append(call)
            return call

        async def recorded(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside():
                return await method(*args, **kwargs)
            call = await begin(args, kwargs)
            try:
                with Inside(call):
                    result = await method(*args, **kwargs)
            except BaseException as error:
                await self._finish(call, None, error)
                raise
            await self._finish(call, result, None)
            return result

        async def streamed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> AsyncGenerator[Any, None]:
            call, pieces = await begin(args, kwargs), []
            inside, stream = Inside(call), method(*args, **kwargs)
            step = first_step(stream)
            try:
                while True:
                    with inside:
                        item = await step
                    if isinstance(item, _result_of(self._part)):
                        await self._finish(call, item, None)  # Finish now: callers stop reading at the result.
                    elif isinstance(item, str):
                        pieces.append(item)
                    yield item
                    step = stream.asend(None)
            except StopAsyncIteration:
                await self._finish(call, "".join(pieces) or None, None)
            except BaseException as error:
                try:
                    with inside:
                        await stream.aclose()
                finally:
                    await self._finish(call, "".join(pieces) or None, error)
                raise

        def stream(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs) if self._is_inside() else streamed(args, kwargs)

        return functools.wraps(method)(recorded if inspect.iscoroutinefunction(method) else stream)

    def _is_inside(self) -> bool:
        """Say whether this part is calling itself, as `on_messages` calls `on_messages_stream` within one turn."""
        return current() in self._open

    async def _finish(self, call: Call, result: Any, error: BaseException | None) -> None:
        if call in self._open:
            self._open.remove(call)
            output, status = _outcome(call, result)
            await afinish_call(call, output, error=error, status=status)


def _result_of(part: Any) -> type:
    """Return the type that ends this part's stream. A tool that runs a team yields the team's results first."""
    results = ((Team, TaskResult), (ChatAgent, Response), (Workbench, ToolResult))
    return next((result for kind, result in results if isinstance(part, kind)), CreateResult)


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, dict) else value


def _outcome(call: Call, result: Any) -> tuple[Any, Status | None]:
    if isinstance(result, CreateResult):
        call.annotate(metrics=usage_metrics(vars(result.usage), cached=result.cached) or None)
        return result.model_dump(exclude_none=True, exclude={"usage"}), None
    if isinstance(result, ToolResult):
        return result.to_text(), "failed" if result.is_error else None
    if isinstance(result, CodeResult):
        return {"exit_code": result.exit_code, "output": result.output}, "failed" if result.exit_code else None
    if isinstance(result, TaskResult):
        return {"messages": _plain(list(result.messages)), "stop_reason": result.stop_reason}, None
    return _plain(result.chat_message if isinstance(result, Response) else result), None


def _team_run(team: Any, given: Mapping[str, Any]) -> _Start:
    return _Start(team.name, "agent", {"task": given.get("task")}, {"participants": participant_names(team)})


def _turn(agent: Any, given: Mapping[str, Any]) -> _Start:
    messages = list(next(iter(given.values())))
    return _Start(agent.name, "agent", {"messages": messages}, {"description": agent.description}, agent.name)


def _model_call(client: Any, given: Mapping[str, Any]) -> _Start:
    messages = list(next(iter(given.values())))
    options = {**given, **given.get("kwargs", {})}
    parameters = {**default_parameters(client), **options.get("extra_create_args", {})}
    model = str(parameters.pop("model", None) or type(client).__name__)
    context = {
        "model": model,
        "parameters": parameters,
        "prompt": "\n\n".join(message.content for message in messages if isinstance(message, SystemMessage)),
        "tools": [tool["name"] if isinstance(tool, Mapping) else tool.name for tool in options.get("tools", ())],
    }
    return _Start(model, "model", {"messages": messages}, context)


def _tool_call(_: Any, given: Mapping[str, Any]) -> _Start:
    arguments = given.get("arguments") or {}
    named = dict(arguments) if isinstance(arguments, Mapping) else {"input": arguments}  # Unchecked model output.
    return _Start(str(given.get("name")), "tool", named, {"call_id": given.get("call_id")})


def _handoff(tool: Any, given: Mapping[str, Any]) -> _Start:
    return _tool_call(tool, {**given, "name": tool.name, "arguments": given.get("args")})


def _code(_: Any, given: Mapping[str, Any]) -> _Start:
    blocks = [{"language": block.language, "code": block.code} for block in next(iter(given.values()))]
    return _Start("execute_code", "tool", {"blocks": blocks})


_WRAPPED: tuple[tuple[type, _Describe, tuple[str, ...]], ...] = (
    (Team, _team_run, ("run_stream",)),
    (ChatAgent, _turn, ("on_messages", "on_messages_stream")),
    (ChatCompletionClient, _model_call, ("create", "create_stream")),
    (Workbench, _tool_call, ("call_tool", "call_tool_stream")),
    (CodeExecutor, _code, ("execute_code_blocks",)),
)

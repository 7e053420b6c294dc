"""What an agent keeps on a node, and what it needs to carry on from one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import UNSET

from ledger.bridge import blocking
from ledger.errors import InvalidInputError
from ledger.log.events import Attached, CallStarted, NodeUpdated
from ledger.log.ids import format_id
from ledger.projections.search import moment
from ledger.projections.tree import APPENDED_ACTION, Node, NodeRef
from ledger.trace.base import BlockingTraceBase, TraceBase
from ledger.trace.change import Change
from ledger.trace.models import ActionRecord, NodeState, PendingTool, PendingToolsState, ResumeInfo, ThinkingState
from ledger.trace.views import action_history, arguments_of, name_of

STATE, THINKING, PENDING_TOOLS, PROMPT, LOG = "state", "thinking", "pending_tools", "prompt/", "log/"
"""The names of a node's attachments. The last two are followed by a turn or a name."""


def _as_pending_tools(value: Any) -> PendingToolsState:
    if isinstance(value, PendingToolsState):
        return value
    if isinstance(value, Mapping):
        return PendingToolsState.from_dict(value)
    if isinstance(value, list):
        return PendingToolsState(pending_tools=value)
    raise InvalidInputError(f"pending tools are a PendingToolsState or a list, not {type(value).__name__}")


class StateMethods(TraceBase):
    async def append_action(self, node_id: NodeRef, action: ActionRecord | Mapping[str, Any]) -> None:
        """Add an action to a node's history, after its own. Its descendants' histories gain it too."""
        if isinstance(action, Mapping) and "tool_name" in action:
            action = ActionRecord.from_dict(action)
        elif isinstance(action, Mapping):
            rest = {key: value for key, value in action.items() if key not in ("result", "action_id")}
            action = ActionRecord(
                action.get("action_id", ""), name_of(action), arguments_of(rest), action.get("result")
            )
        elif not isinstance(action, ActionRecord):
            raise InvalidInputError(f"an action is an ActionRecord or a mapping, not {type(action).__name__}")
        await self._attach(node_id, APPENDED_ACTION, action)

    async def get_full_action_history(self, node_id: NodeRef | None = None) -> list[ActionRecord]:
        """Return every action from the root to the node."""
        return await self._history(await self.task.node(node_id), exact=False)

    async def save_node_state(self, node_id: NodeRef, state: NodeState | Any) -> None:
        await self._attach(node_id, STATE, state)

    async def load_node_state(self, node_id: NodeRef) -> Any:
        """Return what was saved on the node, or else a `NodeState` that describes it."""
        return await self._state(await self.task.node(node_id), exact=False)

    async def save_thinking(self, node_id: NodeRef, thinking: ThinkingState | Any) -> None:
        await self._attach(node_id, THINKING, thinking)

    async def load_thinking(self, node_id: NodeRef) -> Any:
        """Return the node's thinking, or what its parent had when the node was added, or None."""
        return await self._thinking(await self.task.node(node_id), exact=False)

    async def save_pending_tools(self, node_id: NodeRef, tools: PendingToolsState | list[Any]) -> None:
        await self._attach(node_id, PENDING_TOOLS, _as_pending_tools(tools))

    async def load_pending_tools(self, node_id: NodeRef) -> PendingToolsState:
        return await self._pending_tools(await self.task.node(node_id), exact=False)

    async def mark_tool_completed(self, node_id: NodeRef, tool_call_id: str) -> bool:
        """Say whether the node had an unfinished tool call with this id."""
        async with self.task.ordering:
            node = await self.task.node(node_id)
            tools = await StateMethods(self.task.revealing())._pending_tools(node, exact=True)
            found = tools.mark_completed(tool_call_id)
            if found:
                await self._attach(node.id, PENDING_TOOLS, tools)
            return found

    async def save_system_prompt(self, node_id: NodeRef, turn: int, prompt: str) -> None:
        await self._attach(node_id, f"{PROMPT}{int(turn)}", prompt)

    async def load_system_prompt(self, node_id: NodeRef, turn: int) -> Any:
        return await self.task.value((await self.task.node(node_id)).attachments.get(f"{PROMPT}{int(turn)}"))

    async def save_log(self, node_id: NodeRef, name: str, content: Any) -> None:
        await self._attach(node_id, LOG, content, suffix=name)

    async def load_log(self, node_id: NodeRef, name: str) -> Any:
        attachments = (await self.task.node(node_id)).attachments
        names = await self.task.values((), labels=attachments)
        stored = next((key for key in reversed(attachments) if LOG + name in (key, names.text(key))), None)
        return await self.task.value(attachments[stored] if stored else None)

    async def copy_node_state(self, from_id: NodeRef, to_id: NodeRef) -> None:
        """Give one node the state, thinking and files of another."""
        source, target = await self.task.node(from_id), await self.task.node(to_id)
        exact, change = StateMethods(self.task.revealing()), Change(self.task)
        state = await exact._state(source, exact=True)
        change.attach(target.id, STATE, replace(state, node_id=target.label) if isinstance(state, NodeState) else state)
        if thinking := source.attachments.get(THINKING) or source.inherited.get(THINKING):
            change.add(Attached(target.id, THINKING), {"value": thinking})
        if copied := {role: digest for role, digest in source.blobs.items() if role in ("state", "snapshot")}:
            change.add(NodeUpdated(target.id), copied)
        await change.commit()

    async def get_resume_info(self, node_id: NodeRef | None = None) -> ResumeInfo:
        """Return what is needed to carry on from a node, by default the current one. It moves nothing.

        Without the ledger's secret this raises rather than hand an agent masked values.
        """
        node = await self.task.node(node_id)
        path = node.path()
        tools = await self._pending_tools(node, exact=True)
        tools.pending_tools += await self._unfinished_calls(path)
        snapshot = next((step.blobs["state"] for step in reversed(path) if "state" in step.blobs), None)
        return ResumeInfo(
            task_id=self.task_id,
            current_node=node.label,
            path=[step.label for step in path],
            state=await self._state(node, exact=True),
            state_snapshot=(await self.task.values([snapshot], exact=True)).get(snapshot),
            action_history=await self._history(node, exact=True),
            pending_tools=tools,
            thinking=await self._thinking(node, exact=True),
            overlapped=bool(node.call.in_flight),
        )

    async def _attach(self, node_id: NodeRef, name: str, value: Any, suffix: Any = UNSET) -> None:
        change = Change(self.task)
        encoded = change.encode(value)
        stored_name = name if suffix is UNSET else name + change.label(suffix)
        change.attach((await self.task.node(node_id)).id, stored_name, encoded)
        await change.commit()

    async def _history(self, node: Node, *, exact: bool) -> list[ActionRecord]:
        return [action for actions in await action_history(self.task, node.path(), exact=exact) for action in actions]

    async def _thinking(self, node: Node, *, exact: bool) -> Any:
        digest = node.attachments.get(THINKING) or node.inherited.get(THINKING)
        thinking = (await self.task.values([digest], exact=exact)).get(digest)
        if isinstance(thinking, ThinkingState) and THINKING not in node.attachments:
            thinking.node_id = node.label
        return thinking

    async def _pending_tools(self, node: Node, *, exact: bool) -> PendingToolsState:
        digest = node.attachments.get(PENDING_TOOLS)
        empty = PendingToolsState(node.label, node.depth, [], moment(node.started).isoformat())
        tools: PendingToolsState = (await self.task.values([digest], exact=exact)).get(digest, empty)
        return tools

    async def _unfinished_calls(self, path: list[Node]) -> list[PendingTool]:
        on_path = {node.id for node in path}
        calls = [
            (event, event.body)
            for _, event in (await self.task.tree()).pending.values()
            if isinstance(event.body, CallStarted) and event.body.parent in on_path
        ]
        values = await self.task.values(
            (event.blobs.get("input") for event, _ in calls), labels=(call.name for _, call in calls), exact=True
        )
        return [
            PendingTool(
                format_id(call.id),
                values.text(call.name),
                arguments_of(values.get(event.blobs.get("input"))),
                created_at=moment(call.started or event.time).isoformat(),
            )
            for event, call in calls
        ]

    async def _state(self, node: Node, *, exact: bool) -> Any:
        if saved := node.attachments.get(STATE):
            return (await self.task.values([saved], exact=exact)).get(saved)
        root, blobs, agent = (await self.task.tree()).root.blobs, node.blobs, node.call.agent
        digests = (
            root.get("input"),
            root.get("context"),
            node.inherited.get(STATE),
            blobs.get("metrics"),
            blobs.get("state"),
        )
        values = await self.task.values(digests, labels=[agent], exact=exact)
        task_input, context, inherited, metrics, snapshot = map(values.get, digests)
        state = NodeState(
            node.label,
            node.depth,
            "init" if node.parent is None and len(node.changes) == 1 else node.status,
            {"agent_name": values.text(agent)} if agent else {},
            {"task_id": self.task_id, "task_input": "" if task_input is None else task_input, **(context or {})},
            metrics=metrics or {},
            timestamp=moment(node.started).isoformat(),
            state_snapshot=snapshot,
        )
        if isinstance(inherited, NodeState):
            state.agent_info = inherited.agent_info or state.agent_info
            state.task_info = inherited.task_info or state.task_info
            state.execution_info = inherited.execution_info
        return state


class BlockingStateMethods(BlockingTraceBase):
    append_action = blocking(StateMethods.append_action)
    get_full_action_history = blocking(StateMethods.get_full_action_history)
    save_node_state = blocking(StateMethods.save_node_state)
    load_node_state = blocking(StateMethods.load_node_state)
    save_thinking = blocking(StateMethods.save_thinking)
    load_thinking = blocking(StateMethods.load_thinking)
    save_pending_tools = blocking(StateMethods.save_pending_tools)
    load_pending_tools = blocking(StateMethods.load_pending_tools)
    mark_tool_completed = blocking(StateMethods.mark_tool_completed)
    save_system_prompt = blocking(StateMethods.save_system_prompt)
    load_system_prompt = blocking(StateMethods.load_system_prompt)
    save_log = blocking(StateMethods.save_log)
    load_log = blocking(StateMethods.load_log)
    copy_node_state = blocking(StateMethods.copy_node_state)
    get_resume_info = blocking(StateMethods.get_resume_info)

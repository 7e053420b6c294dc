"""The tree against a simple model, across reopening, settling and rebuilding."""

import tempfile
from contextlib import ExitStack

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import ledger
from ledger.log import state

PICK = st.integers(0, 1000)
RESULTS = st.integers() | st.sampled_from(["a@example.com", (1, 2), "[masked:", {"b": 1, "a": None}])


class Tree(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.open = tempfile.TemporaryDirectory(), ExitStack()
        self.nodes = {"root": {"parent": None, "name": "root", "result": None, "status": "completed", "thinking": None}}
        self.current = "root"
        self.reopen()

    def teardown(self):
        assert self.led.verify().problems == []
        self.open.close()
        self.folder.cleanup()

    def pick(self, number):
        return list(self.nodes)[number % len(self.nodes)]

    def added(self, label, parent, name, result=None, status="completed"):
        assert label == f"node_{len(self.nodes):03d}"
        thinking = self.nodes[parent]["thinking"]
        self.nodes[label] = {"parent": parent, "name": name, "result": result, "status": status, "thinking": thinking}

    @rule()
    def reopen(self):
        self.open.close()
        self.led = self.open.enter_context(ledger.open(self.folder.name))
        self.trace = self.led.trace("task")

    @rule()
    def rebuild(self):
        self.led.rebuild()

    @rule(parent=st.none() | PICK, name=st.sampled_from(["work", "ask_user"]), result=RESULTS)
    def add(self, parent, name, result):
        parent = None if parent is None else self.pick(parent)
        label = self.trace.add_node({"type": name}, result, parent=parent)
        self.added(label, parent or self.current, name, result)
        self.current = label

    @rule(count=st.integers(1, 9))
    def fan_out(self, count):
        for label in self.trace.create_parallel_forks(count, {"type": "try"}):
            self.added(label, self.current, "try", status="pending")

    @rule(node=PICK)
    def switch(self, node):
        self.current = self.pick(node)
        self.trace.switch_node(self.current)

    @rule(node=PICK)
    def ask_again(self, node):
        if questions := [label for label, known in self.nodes.items() if known["name"] == "ask_user"]:
            question = questions[node % len(questions)]
            self.current = self.trace.fork_ask_user(question)
            self.added(self.current, self.nodes[question]["parent"], "ask_user", status="waiting")

    @rule(node=PICK, result=RESULTS)
    def complete(self, node, result):
        self.trace.complete_fork(self.pick(node), result)
        self.nodes[self.pick(node)].update(result=result, status="completed")

    @rule(node=PICK)
    def fail(self, node):
        self.trace.mark_node_failed(self.pick(node), "no")
        self.nodes[self.pick(node)]["status"] = "failed"

    @rule(node=PICK, thinking=RESULTS)
    def think(self, node, thinking):
        self.trace.save_thinking(self.pick(node), thinking)
        self.nodes[self.pick(node)]["thinking"] = thinking

    @rule()
    def another_task_writes(self):
        with ledger.open(self.folder.name) as other:
            other.trace("other").add_node({"type": "noise"})

    @rule()
    def search(self):
        found = {node.node_id: (node.parent_id, node.status) for node in self.led.search(task="task", limit=0)}
        assert found == {label: (n["parent"], n["status"]) for label, n in self.nodes.items() if label != "root"}

    @invariant()
    def agrees(self):
        tree = self.trace.get_tree()
        fields = ("parent", "name", "result", "status")
        assert {label: (n.parent_id, n.name, n.result, n.status) for label, n in tree.tree.items()} == {
            label: tuple(node[field] for field in fields) for label, node in self.nodes.items()
        }
        path = [self.current]
        while parent := self.nodes[path[0]]["parent"]:
            path.insert(0, parent)
        info = self.trace.get_resume_info()
        assert (info["path"], info["thinking"]) == (path, self.nodes[self.current]["thinking"])
        assert [action.result for action in info["action_history"]] == [
            self.nodes[label]["result"] for label in path[1:]
        ]


def test_the_tree_agrees_with_a_simple_model(monkeypatch):
    monkeypatch.setattr(state, "_TAIL_COMMITS", 7)
    run_state_machine_as_test(Tree, settings=settings(max_examples=25, stateful_step_count=30))

"""The set of whole tasks that a token reaches."""

from dataclasses import dataclass

from ledger.search.nodes import Condition, name_starts_with


@dataclass(frozen=True)
class TaskScope:
    """A task is in it if both lists let it in. An empty list lets in every task. Texts are masked, as stored."""

    agents: tuple[str, ...] = ()
    """The agents whose tasks are in. A task's agent is the one that it was created with."""
    tasks: tuple[str, ...] = ()
    """Task ids. One that ends in `*` stands for all that start with the rest."""

    @property
    def is_everything(self) -> bool:
        return not self.agents and not self.tasks

    def covers(self, name: str, agent: str | None) -> bool:
        named = any(name.startswith(each[:-1]) if each.endswith("*") else name == each for each in self.tasks)
        return (named or not self.tasks) and (agent in self.agents or not self.agents)

    def conditions(self) -> list[Condition]:
        """Return `covers` as SQL."""
        agents = [Condition("t.agent = ?", [agent]) for agent in self.agents]
        tasks = [
            name_starts_with(each[:-1]) if each.endswith("*") else Condition("t.name = ?", [each])
            for each in self.tasks
        ]
        return [_any_of(choices) for choices in (agents, tasks) if choices]

    def __str__(self) -> str:
        lists = (("agents", self.agents), ("tasks", self.tasks))
        return "; ".join(f"{what} {', '.join(names)}" for what, names in lists if names) or "everything"


def _any_of(choices: list[Condition]) -> Condition:
    parameters = [parameter for choice in choices for parameter in choice.parameters]
    return Condition(" OR ".join(f"({choice.sql})" for choice in choices), parameters)

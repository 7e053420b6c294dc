"""Habits of agents that were not written with replay in mind."""

import asyncio
import dataclasses
import threading
from contextlib import suppress

import pydantic
import pytest

import ledger
from ledger import ReplayError


class Answer(pydantic.BaseModel):
    text: str = ""


class Refusal(Answer):
    reason: str = ""


@dataclasses.dataclass
class State:
    turns: int = 0


def look_up():
    pass


def send():
    pass


def recorded_then_replayed(agent):
    with ledger.run("task"):
        first = agent()
    with ledger.run("task", strict=True):
        return first, agent()


@pytest.mark.parametrize("nested", [False, True])
def test_a_retry_loop_does_not_repeat_a_call_of_unknown_outcome(book, errors, nested):
    charges = []

    @ledger.skill
    def charge():
        charges.append(1)
        if len(charges) == 1:
            raise KeyboardInterrupt
        return "paid"

    def agent():
        for _ in range(3):
            with suppress(Exception):
                return charge()
        return "gave up"

    agent = ledger.skill(agent) if nested else agent
    with pytest.raises(KeyboardInterrupt), ledger.run("task"):
        agent()
    with ledger.run("task", resume=True), suppress(ReplayError):
        agent()
    assert len(charges) == 1 and "outcome is unknown" in errors()[0]
    with ledger.run("task", resume=True, on_pending="retry"):
        assert agent() == "paid"


def test_a_retry_loop_does_not_repeat_a_call_that_cannot_be_replayed(book):
    opened = []
    connect = ledger.skill("connect")(lambda: opened.append(1) or object())
    with ledger.run("task"):
        connect()
    with ledger.run("task", resume=True):
        for _ in range(2):
            with pytest.raises(ReplayError, match="no exact form"):
                connect()
    assert opened == [1]


def test_arguments_changed_in_place_are_changed_again(book):
    @ledger.skill
    def turn(messages, seen, counts, state, answer):
        messages.append({"content": "mail ann@example.com"})
        seen.add(len(messages))
        counts["turns"] = state.turns = state.turns + 1
        counts.pop("old", None)
        answer.text += "a"

    def agent():
        system = {"content": "Be brief."}
        arguments = [system], set(), {"old": 1}, State(), Answer()
        turn(*arguments), turn(*arguments)
        assert arguments[0][0] is system
        return arguments, arguments[-1].model_fields_set

    first, again = recorded_then_replayed(agent)
    assert first == again and len(again[0][0]) == 3


@pytest.mark.parametrize("inside", [False, True])
def test_a_list_shared_by_parallel_calls_gets_each_item_once(book, inside):
    @ledger.skill
    async def work(number, results):
        await asyncio.sleep(0.1 + number / 20)
        results += [number] * inside

    async def branch(number, results):
        await work(number, results)
        results += [number] * (not inside)

    async def agent():
        results = []
        await asyncio.gather(*(branch(number, results) for number in range(3)))
        return sorted(results)

    assert recorded_then_replayed(lambda: asyncio.run(agent())) == ([0, 1, 2], [0, 1, 2])


def test_classes_and_functions_are_matched_by_name(book):
    ask = ledger.skill("ask")(lambda schema, tools: schema(text="hello"))
    assert recorded_then_replayed(lambda: ask(Answer, [look_up])) == (Answer(text="hello"),) * 2
    for arguments in ((Refusal, [look_up]), (Answer, [send])):
        with pytest.raises(ReplayError, match="called ask"), ledger.run("task", strict=True):
            ask(*arguments)


def test_an_annotation_admits_its_subclasses(book):
    @ledger.skill
    def ask() -> Answer:
        return Refusal(reason="no")

    assert recorded_then_replayed(ask) == (Refusal(reason="no"),) * 2


def test_an_error_keeps_its_text_when_a_part_has_no_exact_form(book):
    @ledger.skill
    def fetch():
        raise ConnectionError(threading.Lock())

    def agent():
        try:
            fetch()
        except ConnectionError as error:
            return f"{type(error).__name__}: {error}"

    first, again = recorded_then_replayed(agent)
    assert first == again


def test_a_client_whose_description_changed_is_not_taken_for_another_call(book):
    fetch, lock = ledger.skill("fetch")(lambda client: 1), threading.Lock()
    with ledger.run("task"):
        fetch(lock)
    with lock, pytest.raises(ReplayError, match=r"ignore=\['client'\]"), ledger.run("task", resume=True):
        fetch(lock)

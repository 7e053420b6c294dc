import enum
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

import msgspec
import pydantic
import pytest

from ledger import InvalidInputError
from ledger.values.answers import as_type, describe_type, fit_to


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


@dataclass
class Verdict:
    ok: bool
    level: Level = Level.LOW


class Limit(msgspec.Struct):
    cents: int


class Refund(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)


class Batch(pydantic.BaseModel):
    refunds: list[Refund]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (str, "no", "no"),
        (bool, "No", False),
        (bool, True, True),
        (int, " 007", 7),
        (float, "2", 2.0),
        (Literal["a", "b"], "b", "b"),
        (Literal[1, 2], "2", 2),
        (Level, "HIGH", Level.HIGH),
        (Level | None, "2", Level.HIGH),
        (Level, Level.LOW, Level.LOW),
        (list[Level], [Level.LOW], [Level.LOW]),
        (int | None, "none", None),
        (str | None, "none", "none"),
        (list[int], "[1, 2]", [1, 2]),
        (tuple[int, str], [1, "a"], (1, "a")),
        (dict[int, bool], '{"1": true}', {1: True}),
        (dict[int, bool], {1: True}, {1: True}),
        (Verdict, '{"ok": true, "level": 2}', Verdict(True, Level.HIGH)),
        (list[Verdict], [Verdict(False)], [Verdict(False)]),
        (Verdict | Limit, {"cents": 3}, Limit(3)),
        (Batch, '{"refunds": [{"cents": 3}]}', Batch(refunds=[Refund(cents=3)])),
        (Refund, Refund(cents=1), Refund(cents=1)),
        (datetime, "2026-03-01T12:00:00", datetime(2026, 3, 1, 12)),
        (Path, "a/b", Path("a/b")),
        *((nothing, "1", "1") for nothing in (None, Any, NoReturn, object, "NotImported", type)),
    ],
)
def test_an_answer_takes_the_annotated_type(annotation, given, expected):
    for value in (given, fit_to(given, describe_type(annotation))):
        got = as_type(value, annotation)
        assert (got, type(got)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("annotation", "given", "named"),
    [
        (bool, "perhaps", "bool"),
        (int, "yes", "int"),
        (int, "1.5", "int"),
        (str, 3, "str"),
        (Literal["a"], "b", "Literal"),
        (Level, True, "Level"),
        (list[int], '[1, "a"]', r"list\[int\]: at 1"),
        (Verdict, "{}", "Verdict: it lacks ok"),
        (Verdict, Limit(1), "Verdict"),
        (Batch, {"refunds": [{"cents": 0}]}, "Batch"),
        (datetime, "tomorrow", "datetime"),
    ],
)
def test_a_misfit_is_refused_by_the_type_and_by_its_description(annotation, given, named):
    with pytest.raises(InvalidInputError, match=named):
        as_type(given, annotation)
    with pytest.raises(InvalidInputError, match=named):
        fit_to(given, describe_type(annotation))

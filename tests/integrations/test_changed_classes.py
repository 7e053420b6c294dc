"""State that was saved before its class changed."""

import enum
from dataclasses import field, make_dataclass

import pytest
from pydantic import AliasChoices, BaseModel, Field, PrivateAttr, create_model, field_validator

import ledger
from ledger.integrations.langgraph import LedgerSaver
from tests.integrations.graphs import holder, thread


class Level(enum.Enum):
    HIGH = "high"


class Counting(BaseModel):
    _seen: int = PrivateAttr(default=7)


def model(**fields):
    return create_model("Saved", __module__=__name__, **fields)


def data(*fields, **namespace):
    kind = make_dataclass("Saved", fields, namespace=namespace)
    kind.__module__ = __name__
    return kind


@pytest.fixture
def reread(sqlite_url):
    def read(saved, kind):
        holder(LedgerSaver(sqlite_url)).invoke({"value": saved}, thread())
        saver = LedgerSaver(sqlite_url)
        saver.codec.add(kind)
        return holder(saver).get_state(thread()).values["value"]

    return read


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"a": (str, ""), "b": (list, Field(default_factory=list))}, {"a": "high", "b": []}),
        ({}, {}),
        ({"a": (Level, ...)}, {"a": Level.HIGH}),
        ({"b": (str, Field("", validation_alias=AliasChoices("b", "a"))), "c": (int, 1)}, {"b": "high", "c": 1}),
        ({"a": (str, Field("", alias="A")), "c": (int, 1)}, {"a": "high", "c": 1}),
    ],
)
def test_a_changed_model_is_validated(reread, fields, expected):
    assert vars(reread(model(a=(str, ""))(a="high"), model(**fields))) == expected


def test_every_element_of_a_list_is_converted(reread):
    old = model(a=(str | None, None))
    assert [each.a for each in reread([old(), old(a="1"), old(a="2")], model(a=(int | None, None)))] == [None, 1, 2]


def test_new_private_and_computed_attributes_are_set(reread):
    assert reread(model(a=(int, 1))(), model(a=(int, 1), __base__=Counting))._seen == 7
    doubling = data("a", ("b", int, field(default=0)), __post_init__=lambda self: setattr(self, "b", self.a * 2))
    assert reread(data("a")(4), doubling).b == 8


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (model(a=(int, 0)), model(b=(int, 0))),
        (model(a=(int, 0)), model(a=(int, 0), b=(int, ...))),
        (data("a"), data(("b", int, field(default=0)))),
    ],
)
def test_a_default_never_takes_the_place_of_a_saved_value(reread, old, new):
    with pytest.raises(ledger.ReplayError, match="Saved no longer fits its class"):
        reread(old(a=5), new)


def test_validators_do_not_run_again_on_a_class_that_is_the_same(reread):
    kind = model(a=(int, 0), __validators__={"double": field_validator("a")(lambda value: value * 2)})
    assert reread(kind(a=2), kind).a == 4

"""Saved instances of a class that has changed since. LangGraph's own savers call the constructor, and so does this.

An instance that still fits its class comes back exactly as it was saved, and none of its validators runs again.
"""

import dataclasses
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from ledger.values import StoredObject
from ledger.values.classes import REBUILDERS

_dump = TypeAdapter[Any](Any).dump_python


def rebuild_as_it_is_now(kind: Any, stored: StoredObject) -> Any:
    """Raise if the class cannot take the value, or would put a default in place of something that was saved."""
    if stored.form == "model" and issubclass(kind, BaseModel):
        return _model(kind, stored)
    if stored.form == "fields" and dataclasses.is_dataclass(kind):
        return _dataclass(kind, stored)
    return REBUILDERS[stored.form](kind, stored)


def _dataclass(kind: Any, stored: StoredObject) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if fields.keys() <= stored.value.keys():
        return REBUILDERS["fields"](kind, stored)
    computed = {name for name, field in fields.items() if not field.init}
    instance = kind(**{name: value for name, value in stored.value.items() if name not in computed})
    for name in computed & stored.value.keys():
        object.__setattr__(instance, name, stored.value[name])
    return instance


def _model(kind: type[BaseModel], stored: StoredObject) -> BaseModel:
    state = stored.state or {}
    private = state.get("private") or {}
    if kind.model_fields.keys() != stored.value.keys():
        return _validated(kind, stored)
    saved: BaseModel = REBUILDERS["model"](kind, stored)
    if not _has_declared_types(saved):
        with suppress(ValidationError):  # LangGraph's savers too then give the fields as they were saved.
            return _validated(kind, stored)
    if added := kind.__private_attributes__.keys() - private.keys():
        fresh = kind.model_construct(**stored.value).__pydantic_private__ or {}
        object.__setattr__(saved, "__pydantic_private__", private | {n: fresh[n] for n in added if n in fresh})
    return saved


def _has_declared_types(model: BaseModel) -> bool:
    try:
        model.__pydantic_serializer__.to_python(model, warnings="error")
    except Exception:
        return False
    return True


def _validated(kind: type[BaseModel], stored: StoredObject) -> BaseModel:
    state = stored.state or {}
    given = stored.value["root"] if kind.__pydantic_root_model__ else stored.value | (state.get("extra") or {})
    try:
        model = kind.model_validate(given, by_name=True)
    except ValidationError:  # A field may now hold another class, which can take the old one's fields.
        model = kind.model_validate(_dump(given), by_name=True)
    added = kind.model_fields.keys() - stored.value.keys()
    gone = stored.value.keys() - kind.model_fields.keys() - set(state.get("unset", ()))
    defaulted = added - model.model_fields_set
    if defaulted and len(gone) > len(added - defaulted):
        raise TypeError(
            f"{sorted(gone)} were saved, and {sorted(defaulted)} would get defaults instead. If a field was renamed, "
            "give it the old name as a validation_alias; otherwise declare the old field again"
        )
    if model.__pydantic_private__ is not None:
        model.__pydantic_private__.update(state.get("private") or {})
    return model

"""Checking the types of stored values. SQLite lets a damaged cell hold any type."""

from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert

from blobstore.errors import IntegrityError

Count = Annotated[int, Meta(ge=0, lt=2**62)]


def checked(found: object, shape: Any, what: str) -> Any:
    """Return `found` as the type `shape`, or raise an `IntegrityError` that names `what`."""
    try:
        return convert(found, shape, builtin_types=(bytes,))
    except ValidationError as error:
        raise IntegrityError(f"{what} is damaged ({error}); run `nodeledger verify`") from error

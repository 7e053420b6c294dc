"""The store that `ledger.open` makes."""

from typing import TypeVar, cast

from ledger.store.local import LocalStore
from ledger.store.queries import Query, TaskTotals

T = TypeVar("T")


class StoreWithUsage(LocalStore):
    """Also answers from the index of usage, which is built on `ledger.store` and so cannot be imported there."""

    async def query(self, query: Query[T]) -> T:
        if isinstance(query, TaskTotals):
            from ledger.usage.totals import totals_of

            return cast(T, await totals_of(self.log, query.tasks))
        return await super().query(query)

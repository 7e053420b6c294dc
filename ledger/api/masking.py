"""The masking rules that a ledger remembers."""

from dataclasses import dataclass
from typing import Literal

from anyio.to_thread import run_sync

from ledger.api.base import BlockingLedgerBase, LedgerBase
from ledger.bridge import blocking


@dataclass(frozen=True)
class MaskingRule:
    """A rule of your own that the ledger remembers."""

    name: str
    kind: Literal["pattern", "function", "field"]
    """A pattern that cannot be unsealed here counts as a function: a writer must supply it."""
    pattern: str | None = None
    """None in a masked view, since a pattern may spell out what it hides."""


class MaskingMethods(LedgerBase):
    async def masking_rules(self) -> list[MaskingRule]:
        """List the rules that writers have given this ledger, which every writer now applies."""
        await self.storage.unlock()
        patterns, fields = self.storage.rules.current
        return [
            MaskingRule(name, "pattern" if each else "function", each.pattern if each and self.reveal else None)
            for name, each in patterns.items()
        ] + [MaskingRule(name, "field") for name in sorted(fields)]

    async def remove_masking_rule(self, name: str) -> None:
        """Stop masking by the pattern, function or field of this name. What it has masked stays masked."""
        await run_sync(self.storage.rules.remove, name)


class BlockingMaskingMethods(BlockingLedgerBase):
    masking_rules = blocking(MaskingMethods.masking_rules)
    remove_masking_rule = blocking(MaskingMethods.remove_masking_rule)

"""The line of champions of each base."""

from editledger.record.events import Promotion, Withdrawal
from editledger.record.log import Ledger

CHAMPION_EVENTS = (Promotion, Withdrawal)


def promotions(ledger: Ledger) -> dict[tuple[str, int], list[Promotion]]:
    """By the base's hash and the generation. More than one is a conflict, which withdrawing settles."""
    found: dict[tuple[str, int], list[Promotion]] = {}
    for record in ledger.values():
        promotion = record.last(Promotion)
        if promotion and not record.withdrawn:
            found.setdefault((promotion.base, promotion.generation), []).append(promotion)
    return found


def current_generation(ledger: Ledger, base: str) -> int:
    return max((generation for digest, generation in promotions(ledger) if digest == base), default=0)


def champions_of(ledger: Ledger, base: str, generation: int) -> list[str]:
    """One name, unless a merge has brought rivals."""
    return [promotion.header.entry for promotion in promotions(ledger).get((base, generation), [])]

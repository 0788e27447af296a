"""The line of champions of each base."""

from editledger.record.events import Promotion, Withdrawal
from editledger.record.log import Ledger

CHAMPION_EVENTS = (Promotion, Withdrawal)
Promotions = dict[tuple[str, int], list[Promotion]]


def promotions(ledger: Ledger) -> Promotions:
    """By the base's hash and the generation. More than one is a conflict, which withdrawing settles."""
    found: Promotions = {}
    for record in ledger.values():
        promotion = record.last(Promotion)
        if promotion and not record.withdrawn:
            found.setdefault((promotion.base, promotion.generation), []).append(promotion)
    return found


def current_generation(promoted: Promotions, base: str) -> int:
    return max((generation for digest, generation in promoted if digest == base), default=0)


def champions_of(promoted: Promotions, base: str, generation: int) -> list[str]:
    """One name, unless a merge has brought rivals."""
    return [promotion.header.entry for promotion in promoted.get((base, generation), [])]

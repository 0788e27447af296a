"""The arms of a run: the versions of the model that meet the same tasks."""

from collections.abc import Iterable


class Arm(str):
    """An arm's name, such as `reference2` or `control1`, with its parts.

    Entries that share a batch share its references, and their other arms are told apart as `edit@ENTRY`.
    """

    __slots__ = ()

    @property
    def own_name(self) -> "Arm":
        """Without the entry."""
        return Arm(self.partition("@")[0])

    @property
    def role(self) -> str:
        return self.own_name.rstrip("0123456789")

    @property
    def number(self) -> int:
        return int(self.own_name.removeprefix(self.role) or 1)

    @property
    def is_reference(self) -> bool:
        return self.role == "reference"

    def in_batch(self, entry: str) -> "Arm":
        return self if self.is_reference else Arm(f"{self}@{entry}")


REFERENCE = Arm("reference")
SECOND_REFERENCE = Arm("reference2")
EDIT = Arm("edit")


def numbered(role: str, count: int) -> list[Arm]:
    return [Arm(f"{role}{number}") for number in range(1, count + 1)]


def arms_of(references: int, controls: int) -> list[Arm]:
    return [*[REFERENCE, SECOND_REFERENCE][:references], EDIT, *numbered("control", controls)]


def with_role(role: str, arms: Iterable[str]) -> list[Arm]:
    return [arm for arm in map(Arm, arms) if arm.role == role]

"""What a kind of experiment says on a page."""

from abc import ABC, abstractmethod

from editledger.pages.blocks import Block, Figure, Line, Section
from editledger.record.events import Start
from editledger.record.log import Record
from editledger.record.view import Run, View


class Teller(ABC):
    """The parts of a story that differ between kinds of experiment. A run given to it has a verdict."""

    why = "Why test it?"
    """The question that the hypothesis answers."""

    @abstractmethod
    def finding(self, run: Run) -> str:
        """The headline's sentence."""

    @abstractmethod
    def result(self, run: Run) -> str:
        """A few words for the list of entries."""

    @abstractmethod
    def judgement(self, run: Run) -> list[Block]:
        """The verdict with its measures. The first block stands for the whole."""

    def recounted(self, record: Record, start: Start, run: Run) -> Run:
        """With whatever its page needs from the raw observations."""
        return run

    def brief(self, view: View, run: Run | None) -> list[tuple[str, Line]]:
        """Short questions and answers for the first screen."""
        return []

    def detail(self, run: Run) -> list[Block]:
        return []

    def promised_rule(self, view: View) -> str | None:
        """The rule of a frozen entry that has no result to quote it from."""
        return None

    def caveats(self, view: View, run: Run | None) -> dict[str, Line]:
        """What qualifies the verdict, by label."""
        return {}

    def answers(self, view: View, run: Run | None) -> list[tuple[str, Block]]:
        """The questions that follow `why`, with their answers."""
        return []

    def figure(self, view: View, run: Run | None) -> Figure | None:
        return None

    def stages(self, view: View) -> list[str]:
        """Those that a valid entry plans."""
        return ["assay"]

    def sections(self, view: View) -> list[Section]:
        """Those that follow the stages and the predictions."""
        return []

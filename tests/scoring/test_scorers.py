"""Replies are marked as a person would mark them."""

import pytest

from editledger.formats.tasks import Task
from editledger.scoring import scorers


@pytest.mark.parametrize(
    ("scorer", "answer", "reply", "right"),
    [
        ("contains", "Paris", "It is PARIS.", True),
        ("contains", "Paris", "Parisian", False),
        ("contains", "5", "It is 5.", True),
        ("contains", "5", "15, 5.5, 0.5 or 5,000", False),
        ("contains", "5", "-5, \u22125, .5 or 1/5", False),
        ("contains", "5", "From 2-5", True),
        ("number", "0.5", "So it is 1/2", True),
        ("number", "0.5", "So it is .5", True),
        ("number", "5", "\u22125", False),
        ("contains", "C++", "Use C++!", True),
        ("contains", "東京", "首都は東京です", True),
        ("exact", "New York", " new  york. ", True),
        ("exact", "York", "New York", False),
        ("number", "1200", "2 of them make 1,200.", True),
        ("number", "2", "2 of them make 3", False),
    ],
)
def test_scorers(scorer, answer, reply, right):
    assert scorers.BUILT_IN[scorer](Task(answers=(answer,)), reply) is right

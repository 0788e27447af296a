"""Answers that would take the whole ledger to find, kept in the cache. A promotion never rests on one."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from editledger.record.files import cache_folder, sha256_json, write_atomic

T = TypeVar("T")
_VERSION = 1
"""Raise it when the same events would give another answer."""


def remembered(question: object, evidence: object, find: Callable[[], T]) -> T:
    """Only the latest answer to a question is kept, and it holds while the evidence is the same."""
    path = cache_folder() / "answers" / f"{sha256_json(question)[:32]}.json"
    key = sha256_json([_VERSION, evidence])
    with suppress(OSError, ValueError, LookupError, TypeError):
        return cast(T, json.loads(path.read_bytes())[key])
    answer = find()
    with suppress(OSError):
        write_atomic(path, json.dumps({key: answer}).encode())
    return answer

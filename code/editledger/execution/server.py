"""All arms on one server, which is believed only as far as its log-probabilities show."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path, PureWindowsPath
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from editledger.adapters.factors import norm
from editledger.errors import InvalidRun, Unfinished
from editledger.execution.adapter_cache import AMPLIFICATION, AdapterCache
from editledger.execution.fingerprint import fingerprint_of
from editledger.execution.http_client import HttpClient
from editledger.execution.liveness import PROBE, threshold
from editledger.execution.servers import SERVERS
from editledger.models.stored import Array
from editledger.models.tokens import Ids, Request, Tokens
from editledger.record.files import Json
from editledger.record.values import Movement, Proof
from editledger.schema.arms import Arm

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")
_REPEATS = 3
_RESOLUTION = 1e-5
"""In nats: float32 alone can make this much of a difference."""


class ServerBackend:
    """Generates and scores under each arm through a server, and proves that the server applies the arms."""

    def __init__(self, client: HttpClient, cache: AdapterCache, tokens: Tokens) -> None:
        self.client, self._cache, self.tokens = client, cache, tokens
        self.api = SERVERS[client.settings.kind].api(client)

    def describe(self) -> Json:
        with self._understood():
            model = self.client.served_model()
        about = {"device": f"{self.client.settings.kind} server", "served_model": PureWindowsPath(model).name}
        return about | {"served_base": self._served_base} | self._cache.checkpoint.ignored_decoding

    @cached_property
    def _served_base(self) -> str:
        """How far the server's base is known to be the entry's. One that is known not to be is refused."""
        fingerprint = fingerprint_of(self._cache.checkpoint, self.tokens.base.dtype)
        if not fingerprint:
            return "not verified: a server's weights cannot be hashed, and the base was never loaded here"
        with self._understood():
            gap = fingerprint.gap(self.api.log_probs(None, fingerprint.tokens, range(1, len(fingerprint.tokens))))
        if not gap <= fingerprint.allowed:
            raise InvalidRun(
                f"The server holds another base, or this one at another precision: its scores of a fixed text are "
                f"{gap:.2g} nats from the local ones, where rounding explains {fingerprint.allowed:.2g}. "
                "Start it with the command that `editledger server` prints, on a base that is quantised as the entry's."
            )
        return (
            f"scores a fixed text within {gap:.2g} nats of the local base, where {fingerprint.allowed:.2g} is allowed"
        )

    def adapters(self, arms: Sequence[str], amplified: bool = False) -> list[Path]:
        return [self._cache.path(arm, self.api.form, amplified=amplified) for arm in arms]

    @contextmanager
    def holding(self, adapters: Sequence[Path]) -> Iterator[None]:
        """Whatever is measured inside is void unless the server has the adapters at both ends."""
        with self._understood():
            self.api.attach(adapters)
        yield
        with self._understood():
            if not self.api.attach(adapters):
                raise Unfinished("The server restarted during a shard, which is dropped. The same command resumes.")

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            kind = self.client.settings.kind
            raise Unfinished(f"The server does not answer as {kind} does ({type(error).__name__}).") from error

    def _each(
        self, adapters: Sequence[Path], items: Sequence[_Item], ask: Callable[[int, _Item], _Answer]
    ) -> list[list[_Answer]]:
        """By item, then arm. Each arm has as many requests in flight, so that load falls on all alike."""
        # These threads are daemons, so a request that is still waiting when a run fails does not hold up the exit.
        pools = [ThreadPool(min(self.client.settings.concurrency, len(items) or 1)) for _ in adapters]
        ended: SimpleQueue[object] = SimpleQueue()
        try:
            with self.holding(adapters), self._understood():
                asked = [
                    [pool.apply_async(ask, (arm, item), {}, ended.put, ended.put) for arm, pool in enumerate(pools)]
                    for item in items
                ]
                for _ in range(len(items) * len(pools)):
                    answer = ended.get()
                    if isinstance(answer, BaseException):
                        raise answer
                return [[request.get() for request in row] for row in asked]
        finally:
            for pool in pools:
                pool.terminate()

    def generate(self, arms: Sequence[str], requests: Sequence[Request], temperature: float) -> list[list[Ids]]:
        adapters, stops = self.adapters(arms), self.tokens.stops

        def reply(arm: int, request: Request) -> Ids:
            # The base's own stop tokens end a reply, as they do locally, though a server may know others.
            tokens: Ids = []
            while len(tokens) < request.budget and stops.isdisjoint(tokens):
                left = request.budget - len(tokens)
                seed = (request.seeds[arm] if temperature else 0) + len(tokens)
                more = self.api.complete(adapters[arm], request.prompt + tokens, left, stops, temperature, seed)
                if not more:
                    raise Unfinished("The server ended a reply without a token. The same command resumes the run.")
                tokens += more[:left]
            end = next((at + 1 for at, token in enumerate(tokens) if token in stops), None)
            return tokens[:end]

        return self._each(adapters, requests, reply)

    def score(self, arms: Sequence[str], continued: Sequence[tuple[Ids, int]]) -> list[Array]:
        return self._scores(self.adapters(arms), [(tokens, range(start, len(tokens))) for tokens, start in continued])

    def _scores(self, adapters: Sequence[Path], wanted: Sequence[tuple[Ids, range]]) -> list[Array]:
        answers = self._each(adapters, wanted, lambda arm, item: self.api.log_probs(adapters[arm], *item))
        scores = [np.array(by_arm, np.float64) for by_arm in answers]
        if not all(np.isfinite(own).all() for own in scores):
            raise InvalidRun("The server returned log-probabilities that are not finite.")
        return scores

    def _probe(self, arms: Sequence[str], amplified: bool = False) -> Array:
        """[arms, repeats, tokens]"""
        [tokens] = self.tokens.raw([PROBE])
        wanted = [(tokens, range(1, len(tokens), self.api.probe_stride))] * _REPEATS
        return np.stack(self._scores(self.adapters(arms, amplified), wanted), 1)

    def prove_live(self) -> Proof:
        self.describe()  # which refuses another base
        increments = self._cache.increments
        scores = dict(zip(increments, self._probe(list(increments)), strict=True))
        reference = np.concatenate([own for arm, own in scores.items() if Arm(arm).is_reference])
        proof = {arm: _movement(own, reference) for arm, own in scores.items()}
        for arm, seen in proof.items():
            if seen["shift"] > threshold(seen, _RESOLUTION) or not norm(increments[arm]):
                continue
            # An almost inert arm may hide in the noise. Its amplified copy must show, though not so strongly
            # that the arm itself should have, even if the effect grew as the square of the size.
            loud = _movement(self._probe([arm], amplified=True)[0], reference)
            if not threshold(loud, _RESOLUTION) < loud["shift"] <= AMPLIFICATION**2 * threshold(seen, _RESOLUTION):
                raise InvalidRun(
                    f"The server does not apply the arm {arm}: it moves log-probabilities by {seen['shift']:.2g} "
                    f"nats where repeats differ by {seen['noise']:.2g}, and a copy {AMPLIFICATION} times as large "
                    f"moves them by {loud['shift']:.2g}."
                )
            seen["amplified"] = {"by": AMPLIFICATION, "shift": loud["shift"], "noise": loud["noise"]}
        return proof


def _movement(repeats: Array, reference: Array) -> Movement:
    """Some kernels are noisy only under an adapter that is not zero, so the arm's own spread counts too."""
    return {
        "shift": float(np.abs(repeats.mean(0) - reference.mean(0)).max()),
        "noise": max(float(np.ptp(own, axis=0).max()) for own in (repeats, reference)),
    }

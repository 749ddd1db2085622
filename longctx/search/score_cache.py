"""Every score a search has asked for: its cache, its clock and its means of resuming.

A search is deterministic given its scores, so it resumes by running again from the start, with the
cache answering at once whatever was scored before. The clock counts the recorded seconds, so
decisions about time are also the same in a replay, and in every process.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from longctx import files
from longctx.rope.factors import RopeFactors
from longctx.runtime import processes

WindowSet = Literal["fit", "validate", "select", "report", "polish"]


@dataclass(frozen=True)
class ScoreRequest:
    factors: RopeFactors
    pool: WindowSet
    window: int
    gradient: bool = False


Score = Callable[[ScoreRequest], list[float]]
"""The loss, then either its gradient by the log-factors and log-scale, or any details.

For a gradient that does not fit in memory it returns an empty list.
"""


class OutOfTime(Exception):
    pass


class ScoreCache:
    def __init__(
        self, score: Score, entries: dict[str, list[float]] | None = None, on_round: Callable[[], None] = lambda: None
    ) -> None:
        self._score, self._on_round = score, on_round
        self.entries = {} if entries is None else entries
        """For each request's key: its seconds, then its result."""
        self.seconds, self._limit = 0.0, math.inf
        self.requests: dict[str, ScoreRequest] = {}
        """Those asked for so far, by key."""
        self._candidates: set[RopeFactors] = set()

    @property
    def evaluations(self) -> int:
        return len(self.requests)

    @property
    def candidates(self) -> int:
        return len(self._candidates)

    @contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """Inside, a score that would start after this many more seconds raises `OutOfTime`."""
        self._limit = self.seconds + seconds
        try:
            yield
        finally:
            self._limit = math.inf

    def charge_setup(self, seconds: float) -> None:
        """Count the time before the first score. A replay counts what was first recorded."""
        self.seconds += self.entries.setdefault("setup", [seconds])[0]

    def best_so_far(self) -> RopeFactors | None:
        """By the first fitted window, which every candidate sees."""
        seen = {
            key: request
            for key, request in self.requests.items()
            if (request.pool, request.window, request.gradient) == ("fit", 0, False)
        }
        finite = [key for key in seen if math.isfinite(self.entries[key][1])]
        return seen[min(finite, key=lambda key: self.entries[key][1])].factors if finite else None

    def _timed(self, request: ScoreRequest) -> list[float]:
        started = perf_counter()
        result = self._score(request)
        return [perf_counter() - started, *result]

    def run(self, requests: Sequence[ScoreRequest]) -> list[list[float]]:
        keys = [
            files.digest([request.factors.to_dict(), request.pool, request.window, request.gradient])
            for request in requests
        ]
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self.requests}
        for key, request in new.items():
            if self.seconds >= self._limit:
                raise OutOfTime
            if key not in self.entries:
                batch = [other for other in new if other not in self.entries][: processes.count()]
                timed = processes.share(self._timed, [new[k] for k in batch])
                share = max(entry[0] for entry in timed) / len(batch)  # a round lasts as long as its slowest score
                self.entries.update({k: [share, *entry[1:]] for k, entry in zip(batch, timed, strict=True)})
                self._on_round()
            self.seconds += self.entries[key][0]
            self.requests[key] = request
            self._candidates.add(request.factors)
        return [self.entries[key][1:] for key in keys]

    def losses(self, candidates: Sequence[RopeFactors], pool: WindowSet, windows: int) -> list[float]:
        """Each candidate's mean loss on the pool's first windows. One that is not finite ranks last."""
        results = self.run([ScoreRequest(factors, pool, window) for factors in candidates for window in range(windows)])
        means = (sum(r[0] for r in results[at : at + windows]) / windows for at in range(0, len(results), windows))
        return [mean if math.isfinite(mean) else math.inf for mean in means]

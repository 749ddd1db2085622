"""Every score a search has asked for: its cache, its clock and its means of resuming.

A search is deterministic given its scores, so it resumes by running again from the start, with the
ledger answering at once whatever was scored before. The clock counts the recorded seconds, so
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

Pool = Literal["fit", "validate", "select", "report", "polish"]


@dataclass(frozen=True)
class Job:
    factors: RopeFactors
    pool: Pool
    window: int
    gradient: bool = False


Score = Callable[[Job], list[float]]
"""The loss, then either its gradient by the log-factors and log-scale, or any details.

For a gradient that does not fit in memory it returns an empty list.
"""


class OutOfTime(Exception):
    pass


class Ledger:
    def __init__(
        self, score: Score, entries: dict[str, list[float]] | None = None, on_round: Callable[[], None] = lambda: None
    ) -> None:
        self._score, self._on_round = score, on_round
        self.entries = {} if entries is None else entries
        """For each job's key: its seconds, then its result."""
        self.seconds, self._limit = 0.0, math.inf
        self.jobs: dict[str, Job] = {}
        """Those asked for so far, by key."""
        self._candidates: set[RopeFactors] = set()

    @property
    def evaluations(self) -> int:
        return len(self.jobs)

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
        seen = {key: job for key, job in self.jobs.items() if (job.pool, job.window, job.gradient) == ("fit", 0, False)}
        finite = [key for key in seen if math.isfinite(self.entries[key][1])]
        return seen[min(finite, key=lambda key: self.entries[key][1])].factors if finite else None

    def _timed(self, job: Job) -> list[float]:
        started = perf_counter()
        result = self._score(job)
        return [perf_counter() - started, *result]

    def run(self, jobs: Sequence[Job]) -> list[list[float]]:
        keys = [files.digest([job.factors.to_dict(), job.pool, job.window, job.gradient]) for job in jobs]
        new = {key: job for key, job in zip(keys, jobs, strict=True) if key not in self.jobs}
        for key, job in new.items():
            if self.seconds >= self._limit:
                raise OutOfTime
            if key not in self.entries:
                batch = [other for other in new if other not in self.entries][: processes.count()]
                timed = processes.share(self._timed, [new[k] for k in batch])
                share = max(entry[0] for entry in timed) / len(batch)  # a round lasts as long as its slowest job
                self.entries.update({k: [share, *entry[1:]] for k, entry in zip(batch, timed, strict=True)})
                self._on_round()
            self.seconds += self.entries[key][0]
            self.jobs[key] = job
            self._candidates.add(job.factors)
        return [self.entries[key][1:] for key in keys]

    def losses(self, candidates: Sequence[RopeFactors], pool: Pool, windows: int) -> list[float]:
        """Each candidate's mean loss on the pool's first windows. One that is not finite ranks last."""
        results = self.run([Job(factors, pool, window) for factors in candidates for window in range(windows)])
        means = (sum(r[0] for r in results[at : at + windows]) / windows for at in range(0, len(results), windows))
        return [mean if math.isfinite(mean) else math.inf for mean in means]

"""The gain, recall and far-token loss from one prefill, of a `mixed_haystack`. A suite in real text shares it too."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from longctx.config.sections.gate import GateSettings
from longctx.config.suites import load_suite
from longctx.errors import LongctxError
from longctx.evals import context, far_loss, mixed_haystack, passes, recall, retrieval, splicing
from longctx.evals.context import Layout, Passages
from longctx.evals.mixed_haystack import Body
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result
from longctx.evals.retrieval import Trial
from longctx.evals.splicing import SplicingEvaluator
from longctx.examples.needles import Prompter
from longctx.model.branches import Spans
from longctx.model.decode import Decoder
from longctx.runtime import console
from longctx.store.figures import Figure, between, by_quarter, score

VERSION = 1
MEASURED = ("context", "recall", "far_loss")


@dataclass(frozen=True)
class _Evaluator(SplicingEvaluator):
    body: np.ndarray = field(kw_only=True)

    def filler(self, start: int, count: int) -> np.ndarray:
        return self.body[:count]


@dataclass(frozen=True)
class Found:
    trials: list[dict[str, Any]]
    """The suite's longest, if it shared the haystack."""
    results: dict[str, Result]


@dataclass(frozen=True)
class MixedPass:
    """The prefill is the prompt of the suite's whole trial. The other tests ask at `end`, which leaves them room."""

    model: EvalModel
    ctx: EvalContext
    gate: GateSettings
    evaluator: _Evaluator
    trials: Sequence[Trial]
    passages: dict[str, Passages]
    body: Body
    needles: Spans
    end: int
    tail: tuple[int, int]

    @classmethod
    def of(cls, model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Self | str:
        """For the gate's trials that are longer than the base's window. A string says why there can be none."""
        near, tokenizer, sets = ctx.base.window, model.checkpoint.tokenizer, gate.recall.texts
        prompter = Prompter(tokenizer, load_suite(gate.suite))
        trials = retrieval.gate_trials(prompter.suite, gate, length)
        if not (trials := [trial for trial in trials if trial.length > max(near, splicing.LONGEST_WHOLE)]):
            return f"it has to be longer than {max(near, splicing.LONGEST_WHOLE):,}"
        if passes.sets_by_document(sets, near, near, len(ctx.text))[-1].stop < sets:
            return f"{ctx.text.name} is too short for the base's {sets} sets of facts"
        layout, gap, count = Layout(length, near), context.blank_line(model), gate.context.passages
        passages = {kind: Passages.draw(kind, model, ctx, layout, count) for kind in context.KINDS}
        count = passes.fact_count(tokenizer, gate.recall.facts, near)
        passes.recall_document(tokenizer, ctx.text, near, ctx.seed, 0, count)  # raises before the long prefill
        facts = [fact for index in range(sets) for fact in passes.draw_facts(tokenizer, ctx.seed, index, count)]
        room = max(layout.sequel + len(gap), *(len(each.ids) + each.room for _, each in facts))
        whole = SplicingEvaluator(prompter, ctx.seed).draw(splicing.whole_trial(trials))
        blocks, size = passes.tail_blocks(gate.far_loss.texts, length, near)
        body = mixed_haystack.build(
            tokenizer,
            passages,
            facts,
            gap,
            length=length - room - sum(map(len, (whole.task.head, *whole.needles))),
            near=near + blocks * size,
            beyond=room + whole.task.size,
            ending=min(near, mixed_haystack.CODE_ENDING),
        )
        if isinstance(body, str):
            return body
        evaluator = _Evaluator(prompter, ctx.seed, body=body.ids)
        document, needles = evaluator.prefilled(trials)
        body = body.within(document, ((0, len(whole.task.head)), *needles))
        return cls(model, ctx, gate, evaluator, trials, passages, body, needles, length - room, (blocks, size))

    @property
    def length(self) -> int:
        return self.trials[-1].length

    @property
    def _reading(self) -> passes.Reading:
        document = passes.RecallDocument(self.body.ids, self.body.is_text, [])
        return passes.Reading(document, len(self.ctx.text.start_tokens), self.length, *self.tail)

    def _prefill(self) -> tuple[Decoder, list[float]]:
        """A decoder that has read the haystack, and the losses of its last tokens."""
        decoder, text = self.model.decoder(), self._reading
        with console.progress(f"{self.model.label}: a mixed haystack of {self.length:,}", 1, None) as advance:
            decoder.report = lambda share: advance(share, "reading")
            losses = decoder.read(torch.from_numpy(self.body.ids), text.blocks * text.size, self.length)
        decoder.report = lambda _: None
        return decoder, losses[text.scored].tolist()

    def _suite(self, decoder: Decoder) -> list[dict[str, Any]]:
        return self.evaluator.run_spliced(decoder, self.trials, masked=self.body.spans("facts"))

    def _recall(self, decoder: Decoder) -> list[dict[str, Any]]:
        asked = passes.by_set(self.body.questions, self.body.spans("facts"))
        asked = [replace(each, masked=(*self.needles, *each.masked)) for each in asked]
        ids = torch.from_numpy(self.body.ids[: self.end])
        return passes.recall_trials(self.model, decoder, ids, asked, self.length)

    def _gain(self, kind: str, decoder: Decoder) -> list[dict[str, float]]:
        ending = self.body.code_ending[: None if kind == "code" else 0]
        ids = np.concatenate([self.body.ids[: self.end - len(ending)], ending])
        passages = list(zip(self.passages[kind].pairs, self.body.spans(kind), strict=True))
        layout = Layout(self.length, self.ctx.base.window)
        with console.progress(f"{self.model.label}: gain on {kind} at {self.length:,}", 1, None) as advance:
            return context.score_sequels(
                self.model, decoder, ids, passages, layout, report=lambda share: advance(share, "scoring")
            )

    def _read(self) -> dict[str, Any]:
        """Each part is kept as it is found. In this order, none needs what an earlier one has cut off the cache."""
        prefill, model, ctx = functools.cache(self._prefill), self.model, self.ctx
        digest = hashlib.sha256(b"".join(x.tobytes() for x in (self.body.ids, self.body.code_ending))).hexdigest()
        asked = [self.evaluator.prompter.suite.model_dump(), list(map(asdict, self.trials)), passes.QUESTION, self.tail]
        key = ["mixed", VERSION, digest, asked, ctx.key(model, self.length)]

        def on_the_cache(name: str, work: Callable[[Decoder], Any]) -> Any:
            decoder = prefill()[0]
            console.say(f"{model.label}: {name} at {self.length:,}")
            return work(decoder)

        found = {"whole": ctx.cache.get([key, "whole"], lambda: prefill()[1])}
        parts = {"retrieval": self._suite} if holds_suite(self.gate) else {}
        parts["recall"] = self._recall
        parts |= {f"gain on {kind}": functools.partial(self._gain, kind) for kind in ("text", "code")}
        for name, work in parts.items():
            found[name] = ctx.cache.get([key, name], functools.partial(on_the_cache, name, work))
        prefill.cache_clear()
        near = self._reading, self.length, ctx.base.window
        found["near"] = ctx.cache.get([key, "near"], lambda: far_loss.after_near_windows(model.decoder(), *near))
        return found

    def run(self) -> Found:
        found, about = self._read(), (self.model, self.ctx, self.gate, self.length)
        gain = context.measure(*about, mixed={kind: found[f"gain on {kind}"] for kind in context.KINDS})
        tests = (
            f"{self.evaluator.prompter.suite.name}, " * holds_suite(self.gate) + "the gain, recall and far-token loss"
        )
        gain.notes.append(f"At {self.length:,}, {tests} shared one haystack, which is half code and half test text.")
        far = far_loss.judged(np.array(found["whole"]), np.array(found["near"]), *about[1:])
        results = gain, recall.measure(*about, mixed=found["recall"]), far
        return Found(found.get("retrieval", []), {each.name: each for each in results})


def holds_suite(gate: GateSettings) -> bool:
    """A suite in its own filler is another test, and a chat template or whole trials need prompts of their own."""
    return gate.haystack == "text" and not (gate.chat or gate.whole_trials)


def is_wanted(gate: GateSettings, length: int, base_window: int) -> bool:
    """One haystack holds only so many sets of facts."""
    takes_all = all(getattr(gate, name).enabled for name in MEASURED)
    fits = max(gate.recall.texts, gate.far_loss.texts) <= passes.SETS and length > base_window
    return takes_all and fits and length >= gate.mixed_from


def for_gate(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Found | None:
    """Its trials are the last of the gate's. Without it, each test has a haystack of its own."""
    if model.reads(length) < length or not is_wanted(gate, length, ctx.base.window):
        return None
    if isinstance(made := MixedPass.of(model, ctx, gate, length), str):
        console.say(f"The tests cannot share a haystack of {length:,} tokens, so each has its own: {made}.")
        return None
    return made.run()


def measure(model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    """All four as one result. Each of its rows and trials names its `test`."""
    gate = gate.model_copy(update={"haystack": "text"})
    if isinstance(made := MixedPass.of(model, ctx, gate, length), str):
        raise LongctxError(f"There can be no mixed haystack of {length:,} tokens: {made}.")
    suite, done = made.evaluator.prompter.suite, list[dict[str, Any]]()
    controls = [trial for trial in retrieval.gate_trials(suite, gate, length) if trial.control]
    retrieval.Evaluator(made.evaluator.prompter, ctx.seed).run_all(model.decoder(), controls, done)
    found = made.run()
    [row], control = retrieval.tally(done := [*done, *found.trials])
    failures, limit = retrieval.failures([row], control, suite.min_accuracy), f"{suite.min_accuracy:.0%} or more"
    figures = [
        Figure(
            f"{suite.name} in this text at {length:,}",
            score(row),
            between(row["interval"], ".0%"),
            "",
            limit,
            not failures,
        ),
        Figure(f"  {suite.name}: by quarter, first to last", by_quarter(row)),
    ]
    parts = [Result(suite.name, [row], figures, failures, trials=done), *found.results.values()]
    return Result(
        "mixed",
        [{"test": part.name} | each for part in parts for each in part.results],
        [each for part in parts for each in part.figures],
        [each for part in parts for each in part.failures],
        [each for part in parts for each in part.notes],
        [{"test": part.name} | each for part in parts for each in part.trials],
    )

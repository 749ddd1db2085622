"""The scoring function that a search is given."""

from dataclasses import replace

import numpy as np
import torch

from longctx.batch import Batch
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.windows import WindowSettings
from longctx.data.corpus import Corpus
from longctx.errors import is_out_of_memory
from longctx.examples.needles import Prompter
from longctx.examples.windows import FULL, cut_window, window_starts
from longctx.model import footprint
from longctx.model.language import LanguageModel
from longctx.runtime import devices
from longctx.search.score_cache import ScoreRequest, WindowSet

POSITION_BINS = 16
_HELD_OUT = 1 / 3
_CACHE_SHARE = 0.1
_GOLDEN = 0.618034


class SearchWindows:
    """The pools. Fitting has its own documents of the validation split; stopping and choosing share the rest."""

    def __init__(
        self, validation: Corpus, test: Corpus, prompter: Prompter, settings: SearchSettings, span: int, seed: int
    ) -> None:
        self.prompter, self.settings, self.span, self.seed = prompter, settings, span, seed
        fit, held = validation.divide(_HELD_OUT, ("fitted", "held-out"))
        self.corpora: dict[WindowSet, Corpus] = {
            "fit": fit,
            "validate": held,
            "select": held,
            "report": test,
            "polish": fit,
        }
        self.starts = {pool: [start for _, start in window_starts([c], span)] for pool, c in self.corpora.items()}
        # A perplexity window never repeats text, so where the text cannot fill one, skips stand in.
        skips = settings if settings.window != "full" else settings.model_copy(update={"window": "weighted"})
        fitted = FULL if settings.kind(span) == "full" and self.starts["fit"] and self.starts["validate"] else skips
        self.shapes: dict[WindowSet, WindowSettings] = {
            "fit": fitted,
            "validate": fitted,
            "polish": FULL if self.starts["polish"] else skips,
        }
        for pool in ("select", "report"):
            wanted = settings.confirm or settings.kind(span) == "full"
            self.shapes[pool] = FULL if wanted and self.starts[pool] else skips

    def kind(self, pool: WindowSet) -> str:
        return self.shapes[pool].kind(self.span)

    def available(self, pool: WindowSet, wanted: int) -> int:
        return min(wanted, len(self.starts[pool])) if self.shapes[pool].window == "full" else wanted

    def batch(self, pool: WindowSet, window: int) -> Batch:
        """Its weights make the model's summed loss the fitness."""
        settings, corpus, shape, starts = self.settings, self.corpora[pool], self.shapes[pool], self.starts[pool]
        rng = np.random.default_rng([self.seed, list(self.corpora).index(pool), window])
        final = pool in ("select", "report", "polish")
        fitness = "perplexity" if pool == "report" else settings.fitness
        count, rows = 1 if final and shape.window == "full" else settings.rows, []
        for index in range(window * count, (window + 1) * count):
            if shape.window != "full":
                start = int(rng.integers(max(len(corpus) - self.span, 0) + 1))
            else:  # stopping takes its windows from the end, and choosing from the start
                start = starts[(-1 - index if pool == "validate" else index) % len(starts)]
            span = self.span
            if shape.window != "full" and shape.skip_layout == "tail" and span > shape.skip_tokens:
                # Only a tail's end is scored, so the ends are spread over the target, as perplexity's tokens are.
                span -= int((span - shape.skip_tokens) * ((0.2 + index * _GOLDEN) % 1))
            task = self.prompter.task(rng, for_gate=False) if fitness != "perplexity" else None
            rows.append(cut_window(corpus, start, span, rng, shape, task))
        batch = Batch.stack(rows).sampled(settings.confirm_positions if final else settings.positions)
        text, answer = batch.weights * ~batch.answer, batch.answer.float()
        shares = {"perplexity": (1, 0), "needle": (0, 1), "both": (1, settings.needle_weight)}[fitness]
        weights = shares[0] * text / text.sum().clamp(min=1) + shares[1] * answer / answer.sum().clamp(min=1)
        return replace(batch, weights=weights)


class Fitness:
    def __init__(self, model: LanguageModel, windows: SearchWindows) -> None:
        self.model, self.windows = model, windows
        self._kept: dict[tuple[WindowSet, int], tuple[Batch, torch.Tensor | None]] = {}
        self._room = _CACHE_SHARE * devices.total_memory()

    def _inputs(self, request: ScoreRequest) -> tuple[Batch, torch.Tensor | None]:
        """A window, and the output of the layers below the first rescaled one: the same for every candidate."""
        key = (request.pool, request.window)
        if key in self._kept:
            return self._kept[key]
        batch = self.windows.batch(*key)
        below = self.model.below_rescaled(batch)
        size = sum(tensor.nbytes for tensor in (*vars(batch).values(), below) if tensor is not None)
        if not request.gradient and size < self._room:  # a gradient step's window is not seen again
            self._kept[key], self._room = (batch, below), self._room - size
        return batch, below

    def _gradient_fits(self, batch: Batch) -> bool:
        """On a CPU the system kills a process that takes too much, so there is no error to catch."""
        model, memory = self.model, devices.total_memory()
        itemsize = next(model.parameters()).element_size()
        needed = footprint.backward_bytes(model.config, model.settings, batch.ids.numel(), itemsize, memory)
        return needed + sum(parameter.nbytes for parameter in model.parameters()) < memory

    def _with_gradient(self, request: ScoreRequest, batch: Batch, below: torch.Tensor | None) -> list[float]:
        if not self._gradient_fits(batch):
            return []
        genes = self.model.rotary.install_genes(request.factors)
        try:
            loss = self.model(batch, below).loss
            return [loss.item(), *torch.autograd.grad(loss, genes)[0].tolist()]
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return []
            raise

    def __call__(self, request: ScoreRequest) -> list[float]:
        batch, below = self._inputs(request)
        if request.gradient:
            return self._with_gradient(request, batch, below)
        self.model.install(request.factors)
        with torch.no_grad():
            scores = self.model(batch, below)
        if request.pool != "report":
            return [scores.loss.item()]
        scored = batch.weights > 0
        bins = (batch.positions * POSITION_BINS // self.windows.span)[scored]
        sums = torch.bincount(bins, scores.nll.cpu()[scored].double(), POSITION_BINS)
        return [scores.loss.item(), *sums.tolist(), *torch.bincount(bins, minlength=POSITION_BINS).tolist()]

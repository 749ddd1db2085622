"""One HTML page with its pictures inside it, and the same pictures as files."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from longctx import files
from longctx.errors import LongctxError
from longctx.report import gates, plots
from longctx.store.figures import HEADER
from longctx.store.outcome import Summary

PAGE = "report.html"
_MARK = "longctx report"
_SECTIONS = (
    (
        gates.gain,
        "Gain from a far passage",
        "The loss that a passage saves on its sequel, by how far back it lies, beside the base with the same passages "
        "in its own window. Each point is a quarter of the passages, with a 95% interval.",
    ),
    (gates.questions, "Your questions by depth", "Right answers, beside the base with each document alone."),
    (gates.recall, "Recall by length and depth", "Planted numbers found, beside the base in its own window."),
    (
        gates.retrieval,
        "Retrieval by length and depth",
        "Each stage's suite at true length: hidden keys found, over trials.",
    ),
    (
        plots.perplexity_by_length,
        "Perplexity by length",
        "Test text, with the weights that the search saw, before that stage's fine-tuning. Each point is the mean up "
        "to that length. Weighted windows estimate a length from fewer tokens; full windows are the true length.",
    ),
    (
        plots.perplexity_by_position,
        "Perplexity by position",
        "The same windows. A model that uses its window stays level.",
    ),
    (
        plots.factors,
        "Factors",
        "How many times slower each rotary pair turns than in the base, beside the closed forms.",
    ),
    (
        plots.search_progress,
        "Search",
        "A memetic leader is scored on windows that it was not fitted to, so it can be worse than the last.",
    ),
    (
        plots.training,
        "Training",
        "Accuracy here is on held-out windows of the training kind. The gate is the proof.",
    ),
    (plots.short_inputs, "Short inputs", "The default export serves the long set at every length."),
)


def is_report(page: Path) -> bool:
    return b": longctx report</title>" in page.read_bytes()


def write_page(
    title: str, stages: plots.Stages, folder: Path, comparison: dict[str, Any] | None, summary: Summary | None
) -> Path:
    pictures = [folder / f"{draw.__name__.replace('_', '-')}.png" for draw, _, _ in _SECTIONS]
    for picture in pictures:
        if picture.exists() and not (folder / PAGE).exists() and _MARK.encode() not in picture.read_bytes():
            raise LongctxError(f"{picture} is not from a longctx report, so it is left alone. Choose another --out.")
    sections = []
    for (draw, heading, caption), picture in zip(_SECTIONS, pictures, strict=True):
        if figure := draw(stages):
            with files.atomic(picture) as partial:
                figure.savefig(partial, format="png", dpi=120, metadata={"Software": _MARK})
            encoded = base64.b64encode(picture.read_bytes()).decode()
            sections.append({"heading": heading, "caption": caption, "picture": encoded})
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    files.write_text(
        folder / PAGE,
        template.render(
            title=title, stages=stages, sections=sections, comparison=comparison, summary=summary, header=HEADER
        ),
    )
    return folder / PAGE

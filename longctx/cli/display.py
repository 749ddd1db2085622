"""Results on stdout, and one message for each way of failing."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from longctx import files
from longctx.errors import LongctxError, is_out_of_memory
from longctx.runtime.console import is_first_process, say
from longctx.store import outcome
from longctx.store.figures import HEADER, Figure, by_quarter, meanings, score
from longctx.store.folder import DEFAULT_RUN_DIR, RunFolder, StageStatus

_BAR = 40


def out(content: object) -> None:
    """Users' text is never read as markup. Of several processes, only the first prints."""
    if is_first_process():
        width = None if sys.stdout.isatty() else 160
        Console(markup=False, highlight=False, emoji=False, width=width).print(
            content, soft_wrap=isinstance(content, str)
        )


def as_json(record: dict[str, Any]) -> None:
    out(json.dumps(record))


@contextmanager
def working() -> Iterator[None]:
    """Libraries' prints go to stderr, which keeps stdout for the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except LongctxError as error:
        say(str(error) if error.exit_code == 3 else f"Error: {error}")
        raise typer.Exit(error.exit_code) from None
    except OSError as error:
        say(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}. Saved work is intact.")
        raise typer.Exit(2) from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        say("Error: Out of memory. Try a shorter length. Saved work is intact.")
        raise typer.Exit(2) from None
    except KeyboardInterrupt as error:
        with suppress(KeyboardInterrupt):  # stderr may be gone
            say("Stopped. A run or a search continues when you type the same command again.")
        raise typer.Exit(getattr(error, "exit_code", 130)) from None


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*map(str, row))
    out(grid)


def _interval(bounds: Sequence[float] | None, form: str = ".4g") -> str:
    return f"{bounds[0]:{form}} to {bounds[1]:{form}}" if bounds else "-"


def _figures(figures: Sequence[Figure]) -> None:
    """Without the columns that no row fills."""
    rows = [figure.cells() for figure in figures]
    used = [at for at in range(len(HEADER)) if any(row[at] for row in rows)]
    table([HEADER[at] for at in used], [[row[at] for at in used] for row in rows])


def _next_command(stages: Sequence[StageStatus], run_dir: Path) -> str:
    folder = files.shell_word(run_dir)
    flag = "" if run_dir == Path(DEFAULT_RUN_DIR) else f" --run-dir {folder}"
    waiting = next((stage for stage in stages if not stage.usable), None)
    if waiting is None and (last := stages[-1]).verdict and last.verdict.deferred:
        key = last.stage.spellings("gate.deferred")[0]
        return f"longctx {RunFolder(run_dir).command_for(last.stage)}{flag} --set {key}=false"
    if waiting is None:
        return f"longctx export --ckpt {folder} --format hf --out {files.shell_word(f'{run_dir}-hf')}"
    if waiting.state in ("running", "failed"):
        return f"longctx {'status' if waiting.state == 'running' else 'report'}{flag}"
    return f"longctx {RunFolder(run_dir).command_for(waiting.stage)}{flag}"


def stages(found: Sequence[StageStatus], run_dir: Path, json_output: bool) -> None:
    """The verdict, the gate that decides it, and then each stage."""
    summary = outcome.summarise(RunFolder(run_dir), found)
    if json_output:
        rows = [
            {"name": s.name, "state": s.state, "checkpoint": s.checkpoint and str(s.checkpoint.resolve())}
            | {"results": s.verdict.results if s.verdict else [], "accepted": bool(s.verdict and s.verdict.accepted)}
            | {"measurements": s.verdict.measurements if s.verdict else []}
            for s in found
        ]
        result = summary.result and str(summary.result.resolve())
        return as_json({"verdict": summary.headline, "result": result, "stages": rows})
    out(summary.headline)
    if verdict := summary.verdict:
        _figures(verdict.rows())
        out("\n".join([*verdict.meanings(), *verdict.notes]))
        if measured := verdict.perplexity:
            out(
                f"Short-input perplexity: base {measured['base']:.4g}; long factors {measured['before_long']:.4g} "
                f"before recovery and {measured['after_long']:.4g} after; short factors "
                f"{measured['before_short']:.4g} and {measured['after_short']:.4g}."
            )
    lines = [
        (
            s.label,
            s.verdict.outcome,
            s.verdict.summary().replace("; ", "\n"),
            timedelta(seconds=round(s.verdict.seconds)),
        )
        if s.verdict and s.finished
        else (s.label, s.state, "", "")
        for s in found
    ]
    table(["Stage", "State", "Retrieval", "Time"], lines)
    out(f"The run takes {decimal(files.size(run_dir))} of disk.\nNext: {_next_command(found, run_dir)}")


def generated(result: dict[str, Any]) -> None:
    """Exactly as the model wrote it. rich would expand tabs and drop carriage returns."""
    if is_first_process():
        sys.stdout.write(result["text"] + "\n")


def data(result: dict[str, Any]) -> None:
    out("\n".join(result["listing"]))
    rows = [(role, f"{each['tokens']:,}", f"{each['documents']:,}") for role, each in result["splits"].items()]
    table(["Split", "Tokens", "Documents"], rows)
    most = max(each["documents"] for each in result["lengths"])
    rows = [
        (each["label"], f"{each['documents']:,}", "#" * -(-_BAR * each["documents"] // most))
        for each in result["lengths"]
    ]
    table(["Tokens in a training document", "Documents", ""], rows)
    out("\n".join(result["notes"]))
    if result["example"]:
        out("The first conversation, with its scored tokens between ⟦ and ⟧:")
        out("".join(f"⟦{part['text']}⟧" if part["scored"] else part["text"] for part in result["example"]))


def search(result: dict[str, Any]) -> None:
    rows = [
        (
            r["method"],
            f"{r['perplexity']:.4g}",
            _interval(r["interval"]),
            f"{r['ratio']:.3f}",
            _interval(r["ratio_interval"], ".3f"),
        )
        for r in result["results"]
    ]
    if rows:
        table(["Method", "Perplexity", "95% interval", "Over searched", "95% interval, paired"], rows)
        out(
            f"Test text: {result['results'][0]['windows']} {result['windows']['report']} windows of "
            f"{result['length']:,} tokens, scored at up to {result['positions']:,} positions each."
        )
    if result["winner"] != "searched":
        out(f"No candidate beat {result['winner']} on the selection windows, so those are the factors kept.")
    out("\n".join([*result["notes"], f"Next: longctx eval passkey --ckpt {files.shell_word(result['checkpoint'])}"]))


def retrieval(result: dict[str, Any]) -> None:
    rows = [
        (
            f"{r['length']:,}",
            score(r),
            f"{r['accuracy']:.2f}",
            _interval(r["interval"], ".2f"),
            by_quarter(r),
            r["spliced"],
        )
        for r in result["results"]
    ]
    table(["Length", "Correct", "Accuracy", "95% interval", "By quarter, first to last", "Spliced"], rows)
    out(f"Control without the needle: {result['control']['correct']}/{result['control']['trials']}.")
    if result["effective_length"]:
        out(f"Effective length: {result['effective_length']:,}, up to which all keep 85% of the shortest's score.")
    if result["trained_on_retrieval"]:
        out("This model was trained on retrieval examples.")
    out("Passed." if result["passed"] else f"Failed: {'; '.join(result['failures'])}.")


def perplexity(result: dict[str, Any]) -> None:
    rows = [
        (f"{r['length']:,}", r["windows"], f"{r['tokens']:,}", f"{r['perplexity']:.5g}", _interval(r["interval"]))
        for r in result["results"]
    ]
    table(["Length", "Windows", "Tokens scored", "Perplexity", "95% interval"], rows)
    if sampled := next((r["sampled_positions"] for r in result["results"] if r["sampled_positions"]), None):
        out(f"Longer windows were scored at {sampled:,} evenly spread positions, under full attention.")


def measurement(result: dict[str, Any]) -> None:
    if "passed" in result:
        out("Passed." if result["passed"] else f"Failed: {'; '.join(result['failures'])}.")
    _figures([Figure(**each) for each in result["figures"]])
    out("\n".join([*meanings([result["suite"]]), *result["notes"]]))


def comparison(result: dict[str, Any]) -> None:
    out("\n".join(result["conclusion"]))
    table(result["table"][0], result["table"][1:])
    names = (each["name"] for found in result["models"].values() for each in found)
    out("\n".join(["Brackets hold 95% intervals.", *meanings(names)]))

"""The commands that try a model: `eval`, `compare` and `generate`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import longctx
from longctx import files
from longctx.cli import display
from longctx.cli.options import RUN_DIR, Ckpt, Data, Json, Questions, RunDir, Set
from longctx.errors import GateFailed, LongctxError
from longctx.runtime.console import is_first_process

app = typer.Typer(rich_markup_mode=None)

Lengths = Annotated[str | None, Option(help="Such as 4096,128k. Default: the base's window and the model's.")]
Depths = Annotated[str | None, Option(help="Questions: where a short document goes in other text, such as 0.1,0.5.")]
_AGAINST_BASE = {"data", "trials", "seed", "base", "work_dir"}
_FLAGS = {
    "perplexity": {"data", "stride", "max_windows", "positions", "two_sets"},
    "ruler": {"trials", "seed", "tasks", "yarn"},
    **dict.fromkeys(("context", "recall", "drift", "far-loss", "mixed"), _AGAINST_BASE),
    "questions": {"data", "seed", "base", "questions", "depths", "chat", "work_dir"},
}
_SUITE_FLAGS = {"data", "trials", "seed", "min_accuracy", "chat", "two_sets", "whole_trials", "work_dir"}
_LOCAL_FLAGS = {"two_sets", "base", "whole_trials", "work_dir"}
_ENDPOINT_FLAGS = {"endpoint", "served_model", "tokenizer", "min_accuracy"}


def _lengths(text: str | None) -> list[str]:
    if re.search(r",0\d\d\b", text or ""):
        raise LongctxError(f"--lengths {text}: commas separate lengths, so write 128000 or 128k, not 128,000.")
    return [each for each in (text or "").split(",") if each.strip()]


def _depths(text: str | None) -> list[float] | None:
    try:
        given = (each.strip() for each in (text or "").split(",") if each.strip())
        return None if text is None else [float(each.removesuffix("%")) / (100 if "%" in each else 1) for each in given]
    except ValueError:
        raise LongctxError(f"--depths takes numbers from 0 to 1 with commas, such as 0.1,0.5, not {text!r}.") from None


def _evaluated(suite: str, ckpt: str | None, given: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The result, and how to show it."""
    if "endpoint" in given:
        return longctx.evaluate_endpoint(suite=suite, ckpt=ckpt, **given), display.measurement
    if ckpt is None:
        raise LongctxError("Name the model with --ckpt, or its server with --endpoint.")
    if suite == "perplexity":
        if "data" not in given:
            raise LongctxError("eval perplexity needs text. Name it with --data.")
        return longctx.evaluate_perplexity(ckpt, **given), display.perplexity
    if suite == "questions":
        return longctx.evaluate_questions(ckpt, **given), display.measurement
    if suite == "ruler":
        return longctx.evaluate_ruler(ckpt, **given), display.measurement
    if suite in _FLAGS:
        return longctx.evaluate_against_base(ckpt, suite.replace("-", "_"), **given), display.measurement
    return longctx.evaluate_retrieval(ckpt, suite, **given), display.retrieval


@app.command("eval")
def evaluate(
    suite: Annotated[
        str,
        Argument(
            help="context, questions, recall, drift, far-loss, mixed, ruler, perplexity, passkey, multikey, "
            "multivalue, multiquery, tracking or a suite's file."
        ),
    ],
    file: Annotated[Path | None, Argument(help="For questions: JSON Lines, JSON or CSV.")] = None,
    ckpt: Annotated[str | None, Option(help="A checkpoint, run folder, transformers folder or hub id.")] = None,
    endpoint: Annotated[str | None, Option(metavar="URL", help="Ask this OpenAI-compatible server.")] = None,
    served_model: Annotated[str | None, Option(help="Endpoint: the model, if it serves several.")] = None,
    tokenizer: Annotated[str | None, Option(help="Endpoint: in place of --ckpt, to skip the local score.")] = None,
    lengths: Lengths = None,
    data: Annotated[
        list[str] | None, Option(help="The text to score, or a suite's haystack in place of filler.")
    ] = None,
    trials: Annotated[int | None, Option(help="Trials at each length; or texts; for context, passages.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the keys and the text.")] = None,
    min_accuracy: Annotated[float | None, Option(help="Suites: exit with 3 below this. Default 0.9.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template. Default: for questions, if there is one.")] = None,
    depths: Depths = None,
    base: Annotated[str | None, Option(help="The base to measure against, if the checkpoint names none.")] = None,
    tasks: Annotated[str | None, Option(help="RULER: its tasks, with commas. Default: the offline ones.")] = None,
    yarn: Annotated[bool, Option("--yarn", help="RULER: run an unextended model under YaRN at each length.")] = False,
    stride: Annotated[str | None, Option(help="Perplexity: tokens from one window's start to the next.")] = None,
    max_windows: Annotated[int | None, Option(help="Perplexity: the most windows at each length.")] = None,
    positions: Annotated[int | None, Option(help="Perplexity: score this many evenly spread tokens a window.")] = None,
    two_sets: Annotated[bool, Option("--two-sets", help="Use the short factors inside the base's window.")] = False,
    whole_trials: Annotated[
        bool, Option("--whole-trials", help="Suites: a prefill for every trial, where long ones would be spliced.")
    ] = False,
    work_dir: Annotated[Path | None, Option(help="Keep finished work here, so that a stopped eval goes on.")] = None,
    out: Annotated[Path | None, Option(help="Save the result here as JSON, with every trial's answer.")] = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Measure the use of far text, your own questions, recall, drift or perplexity, or run a retrieval suite."""
    flags: dict[str, Any] = {
        "data": data or None,
        "trials": trials,
        "seed": seed,
        "min_accuracy": min_accuracy,
        "base": base,
    }
    flags |= {"stride": stride, "max_windows": max_windows, "positions": positions, "tasks": tasks and tasks.split(",")}
    flags |= {"chat": chat, "questions": file, "depths": depths, "yarn": yarn or None, "two_sets": two_sets or None}
    flags |= {"endpoint": endpoint, "served_model": served_model, "tokenizer": tokenizer}
    flags |= {"whole_trials": whole_trials or None, "work_dir": work_dir}
    allowed = _FLAGS.get(suite, _SUITE_FLAGS)
    if endpoint is not None:
        allowed = (allowed if suite == "questions" else _SUITE_FLAGS) - _LOCAL_FLAGS | _ENDPOINT_FLAGS
    given = {name: value for name, value in flags.items() if value is not None}
    with display.working():
        if (suite == "questions") != (file is not None):
            raise LongctxError("eval questions takes a FILE of questions, and no other evaluation takes one.")
        given |= {} if depths is None else {"depths": _depths(depths)}
        if stray := [name for name in given if name not in allowed]:
            raise LongctxError(f"--{stray[0].replace('_', '-')} does not apply to eval {suite}.")
        if out := out and files.user_path(out):
            files.refuse_replacing(out, "checkpoint", "endpoint")
        result, show = _evaluated(suite, ckpt, given | {"lengths": _lengths(lengths), "overrides": overrides or ()})
    (display.as_json if json else show)(result)
    if out and is_first_process():
        with display.working():
            files.write_record(out, result)
    if not result.get("passed", True):
        raise typer.Exit(GateFailed.exit_code)


@app.command()
def compare(
    run_dir: RunDir = RUN_DIR,
    others: Annotated[list[str] | None, Option("--with", metavar="MODEL", help="Another model. Repeatable.")] = None,
    lengths: Lengths = None,
    trials: Annotated[int | None, Option(help="Texts at each length, for recall and far-token loss.")] = None,
    questions: Questions = None,
    depths: Depths = None,
    data: Data = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Show a run's result beside its base and beside free YaRN."""
    with display.working():
        options: dict[str, Any] = {"others": others or (), "lengths": _lengths(lengths), "trials": trials, "data": data}
        options |= {"questions": questions, "depths": _depths(depths)}
        result = longctx.compare_run(run_dir, overrides=overrides or (), **options)
    (display.as_json if json else display.comparison)(result)


@app.command()
def generate(
    prompt: Annotated[str, Argument(help="A question, or the start of a text.")],
    ckpt: Ckpt,
    file: Annotated[Path | None, Option(metavar="DOCUMENT", help="A UTF-8 text to put before the prompt.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens to write.")] = 128,
    no_chat: Annotated[bool, Option("--no-chat", help="Leave out the tokenizer's chat template.")] = False,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Have a model continue or answer a prompt, greedily."""
    with display.working():
        options: dict[str, Any] = {"file": file, "max_tokens": max_tokens, "chat_template": not no_chat}
        result = longctx.generate(ckpt, prompt, overrides=overrides or (), **options)
    display.as_json(result) if json else display.generated(result)

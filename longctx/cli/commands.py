"""Each command turns its flags into one call of the Python API."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import longctx
from longctx import files
from longctx.cli import display, recipes
from longctx.errors import GateFailed, LongctxError
from longctx.pipeline.folder import DEFAULT_RUN_DIR
from longctx.runtime.console import is_first_process

app = typer.Typer(
    help="Give a RoPE language model a much longer context window, and prove that it works.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(recipes.app, name="recipes")

Recipe = Annotated[str | None, Option(help="A recipe's name or file. Default: cpu, or adopt with --model.")]
Model = Annotated[str | None, Option(help="A hub id, transformers folder, checkpoint or run folder.")]
Data = Annotated[str | None, Option(help="A file, a folder, a hub data set, pg19 or builtin.")]
Ckpt = Annotated[str, Option(help="A checkpoint, run folder, transformers folder or hub id.")]
RunDir = Annotated[Path, Option(help="The run folder.")]
Target = Annotated[str | None, Option(help="A token count, such as 256000, 256k or 256Ki.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe key. Repeatable.")]
ResumeFrom = Annotated[str | None, Option(metavar="SNAPSHOT", help="Go back to this snapshot.")]
Accept = Annotated[list[str] | None, Option(metavar="STAGE", help="Go on although this stage failed its gate.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
_RUN_DIR = Path(DEFAULT_RUN_DIR)


def _run_and_show(work: Callable[[], Any], run_dir: Path, json: bool) -> None:
    try:
        with display.working():
            work()
    except typer.Exit as stop:
        if stop.exit_code == GateFailed.exit_code:
            status(run_dir, json)
        raise
    status(run_dir, json)


@app.command()
def run(
    recipe: Recipe = None,
    model: Model = None,
    data: Data = None,
    run_dir: RunDir = _RUN_DIR,
    overrides: Set = None,
    until: Annotated[str | None, Option(metavar="STAGE", help="Stop after this stage.")] = None,
    resume_from: ResumeFrom = None,
    accept_failed_gate: Accept = None,
    json: Json = False,
) -> None:
    """Run every stage of a recipe, resuming where it stopped."""
    options: dict[str, Any] = {"model": model, "data": data, "run_dir": run_dir, "overrides": overrides or ()}
    options |= {"resume_from": resume_from, "accept_failed_gate": accept_failed_gate or ()}
    _run_and_show(lambda: longctx.run(recipe, until=until, **options), run_dir, json)


@app.command()
def run_stage(
    stage: Annotated[str, Argument(help="pretrain, extend, recover or finetune.")],
    target: Target = None,
    no_finetune: Annotated[bool, Option("--no-finetune", help="Extend by search alone.")] = False,
    recipe: Recipe = None,
    model: Model = None,
    data: Data = None,
    run_dir: RunDir = _RUN_DIR,
    overrides: Set = None,
    resume_from: ResumeFrom = None,
    accept_failed_gate: Accept = None,
    json: Json = False,
) -> None:
    """Run one stage, after any earlier ones that it needs."""
    options: dict[str, Any] = {"recipe": recipe, "model": model, "data": data, "run_dir": run_dir}
    options |= {
        "overrides": overrides or (),
        "resume_from": resume_from,
        "accept_failed_gate": accept_failed_gate or (),
    }
    _run_and_show(lambda: longctx.run_stage(stage, target=target, finetune=not no_finetune, **options), run_dir, json)


@app.command()
def search(
    model: Annotated[str, Option(help="A hub id, transformers folder, checkpoint or run folder.")],
    target: Annotated[str, Option(help="A token count, such as 8192, 256k or 256Ki.")],
    data: Annotated[str, Option(help="A file, a folder, a hub data set, pg19 or builtin.")],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    strategy: Annotated[str | None, Option(help="memetic (the default) or genetic.")] = None,
    minutes: Annotated[float | None, Option(help="A time budget, the final comparison included.")] = None,
    init_factors: Annotated[Path | None, Option(help="A CSV or a longrope config to start from.")] = None,
    recipe: Recipe = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Search RoPE factors for a model, without fine-tuning."""
    with display.working():
        options: dict[str, Any] = {"strategy": strategy, "minutes": minutes, "init_factors": init_factors}
        result = longctx.search_factors(model, target, data, out, recipe=recipe, overrides=overrides or (), **options)
    (display.as_json if json else display.search)(result)


@app.command("eval")
def evaluate(
    suite: Annotated[
        str, Argument(help="perplexity, passkey, multikey, multivalue, multiquery, tracking or a suite's file.")
    ],
    ckpt: Ckpt,
    lengths: Annotated[
        str | None, Option(help="Such as 4096,128k. Default: the base's window and the model's.")
    ] = None,
    data: Annotated[str | None, Option(help="The text to score, or a suite's haystack in place of filler.")] = None,
    trials: Annotated[int | None, Option(help="Suites: trials at each length.")] = None,
    seed: Annotated[int | None, Option(help="Suites: seeds the keys and the text.")] = None,
    min_accuracy: Annotated[float | None, Option(help="Suites: exit with 3 below this. Default 0.9.")] = None,
    chat: Annotated[bool, Option("--chat", help="Suites: use the tokenizer's chat template.")] = False,
    stride: Annotated[str | None, Option(help="Perplexity: tokens from one window's start to the next.")] = None,
    max_windows: Annotated[int | None, Option(help="Perplexity: the most windows at each length.")] = None,
    positions: Annotated[int | None, Option(help="Perplexity: score this many evenly spread tokens a window.")] = None,
    two_sets: Annotated[bool, Option("--two-sets", help="Use the short factors inside the base's window.")] = False,
    out: Annotated[Path | None, Option(help="Save the result here as JSON, with every trial's answer.")] = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Measure perplexity, or run a retrieval suite."""
    shared: dict[str, Any] = {"two_sets": two_sets, "overrides": overrides or ()}
    shared["lengths"] = [each for each in (lengths or "").split(",") if each.strip()]
    of_suites: dict[str, Any] = {"trials": trials, "seed": seed, "min_accuracy": min_accuracy, "chat": chat or None}
    of_text: dict[str, Any] = {"stride": stride, "max_windows": max_windows, "positions": positions}
    own, other = (of_text, of_suites) if suite == "perplexity" else (of_suites, of_text)
    with display.working():
        if re.search(r",0\d\d\b", lengths or ""):
            raise LongctxError(f"--lengths {lengths}: commas separate lengths, so write 128000 or 128k, not 128,000.")
        if stray := [name for name, value in other.items() if value is not None]:
            raise LongctxError(f"--{stray[0].replace('_', '-')} does not apply to eval {suite}.")
        shared |= {name: value for name, value in own.items() if value is not None}
        if suite != "perplexity":
            result = longctx.evaluate_retrieval(ckpt, suite, data=data, **shared)
        elif data is None:
            raise LongctxError("eval perplexity needs text. Name it with --data.")
        else:
            result = longctx.evaluate_perplexity(ckpt, data, **shared)
    (display.as_json if json else display.perplexity if suite == "perplexity" else display.retrieval)(result)
    if out and is_first_process():
        with display.working():
            files.write_record(out, result)
    if not result.get("passed", True):
        raise typer.Exit(GateFailed.exit_code)


@app.command()
def export(
    ckpt: Ckpt,
    out: Annotated[Path, Option(help="The folder or file to write.")],
    format: Annotated[str, Option(help="hf, gguf or csv.")] = "hf",
    two_sets: Annotated[
        bool, Option("--two-sets", help="Keep the short factors too. Engines differ in using them.")
    ] = False,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    drop_start_tokens: Annotated[
        bool, Option("--drop-start-tokens", help="Drop a start-token threshold, and measure the cost on --data.")
    ] = False,
    data: Data = None,
    json: Json = False,
) -> None:
    """Write a checkpoint for transformers and vLLM, for llama.cpp, or as a CSV of factors."""
    with display.working():
        options: dict[str, Any] = {"two_sets": two_sets, "dtype": dtype, "drop_start_tokens": drop_start_tokens}
        result = longctx.export_checkpoint(ckpt, out, format, data=data, **options)
    display.as_json(result) if json else display.out("\n".join([f"Wrote {result['path']}", *result["notes"]]))


@app.command()
def plan(
    recipe: Recipe = None,
    model: Annotated[str | None, Option(help="A hub id, a folder or a config.json. Only the config is read.")] = None,
    target: Target = None,
    gpu_memory: Annotated[float | None, Option(help="GiB on each GPU. Default: this machine.")] = None,
    gpus: Annotated[int, Option(help="GPUs that FSDP2 shards the training state over.")] = 1,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Estimate each stage's memory and compute, and say whether it fits."""
    with display.working():
        result = longctx.plan_run(
            recipe, model=model, target=target, gpu_memory=gpu_memory, gpus=gpus, overrides=overrides or ()
        )
    display.as_json(result.to_dict()) if json else display.out(result.describe())


@app.command()
def status(run_dir: RunDir = _RUN_DIR, json: Json = False) -> None:
    """Show each stage of a run."""
    with display.working():
        found = longctx.run_status(run_dir)
    display.stages(found, run_dir, json)


@app.command()
def report(
    run_dir: RunDir = _RUN_DIR,
    out: Annotated[Path | None, Option(help="The folder to write. Default: report/ in the run folder.")] = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page about a run, and its plots as PNG."""
    with display.working():
        page = longctx.write_report(run_dir, out)
    display.as_json({"report": str(page)}) if json else display.out(f"Wrote {page}")

"""Each command turns its flags into one call of the Python API."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from typer import Argument, Option

import longctx
from longctx.cli import display, judging, recipes
from longctx.cli.options import (
    DATA_HELP,
    RUN_DIR,
    Accept,
    BaseWindow,
    Ckpt,
    Data,
    Json,
    Minutes,
    Model,
    Portable,
    Questions,
    Recipe,
    ResumeFrom,
    RunDir,
    Set,
    Target,
    Targets,
)
from longctx.errors import GateFailed

app = typer.Typer(
    help="Give a RoPE language model a much longer context window, and prove that it works.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(recipes.app, name="recipes")

app.add_typer(judging.app)


def _show_version(asked: bool) -> None:
    if asked:
        display.out(f"longctx {longctx.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Flags that come before any command."""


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
    target: Targets = None,
    minutes: Minutes = None,
    questions: Questions = None,
    base_window: BaseWindow = None,
    portable: Portable = False,
    data: Data = None,
    run_dir: RunDir = RUN_DIR,
    overrides: Set = None,
    until: Annotated[str | None, Option(metavar="STAGE", help="Stop after this stage.")] = None,
    resume_from: ResumeFrom = None,
    accept_failed_gate: Accept = None,
    json: Json = False,
) -> None:
    """Run every stage of a recipe, resuming where it stopped."""
    options: dict[str, Any] = {"model": model, "data": data, "run_dir": run_dir, "overrides": overrides or ()}
    options |= {"resume_from": resume_from, "accept_failed_gate": accept_failed_gate or ()}
    options |= {"base_window": base_window, "portable": portable, "questions": questions}
    _run_and_show(lambda: longctx.run(recipe, until=until, target=target, minutes=minutes, **options), run_dir, json)


@app.command()
def run_stage(
    stage: Annotated[str, Argument(help="pretrain, extend, recover or finetune.")],
    target: Target = None,
    minutes: Minutes = None,
    no_finetune: Annotated[bool, Option("--no-finetune", help="Extend by search alone.")] = False,
    recipe: Recipe = None,
    model: Model = None,
    data: Data = None,
    run_dir: RunDir = RUN_DIR,
    overrides: Set = None,
    resume_from: ResumeFrom = None,
    accept_failed_gate: Accept = None,
    json: Json = False,
) -> None:
    """Run one stage, after any earlier ones that it needs."""
    options: dict[str, Any] = {"recipe": recipe, "model": model, "data": data, "run_dir": run_dir}
    options |= {
        "minutes": minutes,
        "overrides": overrides or (),
        "resume_from": resume_from,
        "accept_failed_gate": accept_failed_gate or (),
    }
    _run_and_show(lambda: longctx.run_stage(stage, target=target, finetune=not no_finetune, **options), run_dir, json)


@app.command()
def search(
    model: Annotated[str, Option(help="A hub id, transformers folder, checkpoint or run folder.")],
    target: Annotated[str, Option(help="A token count, such as 8192, 256k or 256Ki.")],
    data: Annotated[list[str], Option(metavar="SOURCE", help=DATA_HELP)],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    strategy: Annotated[str | None, Option(help="memetic (the default) or genetic.")] = None,
    minutes: Annotated[float | None, Option(help="A time budget, the final comparison included.")] = None,
    init_factors: Annotated[Path | None, Option(help="A CSV or a longrope config to start from.")] = None,
    base_window: BaseWindow = None,
    portable: Portable = False,
    recipe: Recipe = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Search RoPE factors for a model, without fine-tuning."""
    with display.working():
        options: dict[str, Any] = {"strategy": strategy, "minutes": minutes, "init_factors": init_factors}
        options |= {"base_window": base_window, "portable": portable}
        result = longctx.search_factors(model, target, data, out, recipe=recipe, overrides=overrides or (), **options)
    (display.as_json if json else display.search)(result)


@app.command()
def export(
    ckpt: Ckpt,
    out: Annotated[Path, Option(help="The folder or file to write.")],
    format: Annotated[str, Option(help="hf, gguf, ollama, adapter or csv.")] = "hf",
    two_sets: Annotated[
        bool, Option("--two-sets", help="Keep the short factors too. Engines differ in using them.")
    ] = False,
    dtype: Annotated[str, Option(help="float32, bfloat16, float16, or auto: the checkpoint's own.")] = "auto",
    drop_start_tokens: Annotated[
        bool, Option("--drop-start-tokens", help="Drop a start-token threshold, and measure the cost on --data.")
    ] = False,
    data: Data = None,
    json: Json = False,
) -> None:
    """Write a checkpoint for transformers, vLLM, llama.cpp or Ollama, or as an adapter or a CSV of factors."""
    with display.working():
        options: dict[str, Any] = {"two_sets": two_sets, "dtype": dtype, "drop_start_tokens": drop_start_tokens}
        result = longctx.export_checkpoint(ckpt, out, format, data=data, **options)
    display.as_json(result) if json else display.out("\n".join([f"Wrote {result['path']}", *result["notes"]]))


@app.command()
def data(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="As --data takes them, or conversations.")],
    model: Annotated[str, Option(help="The model whose tokenizer and chat template read them.")],
    target: Target = None,
    recipe: Recipe = None,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Show what a run would read: the files of each split, tokens, lengths, and what a conversation scores."""
    with display.working():
        result = longctx.describe_data(sources, model, target=target, recipe=recipe, overrides=overrides or ())
    (display.as_json if json else display.data)(result)


@app.command()
def plan(
    recipe: Recipe = None,
    model: Annotated[str | None, Option(help="A hub id, a folder or a config.json.")] = None,
    target: Targets = None,
    minutes: Minutes = None,
    data: Data = None,
    base_window: BaseWindow = None,
    portable: Portable = False,
    gpu_memory: Annotated[float | None, Option(help="GiB on each GPU. Default: this machine.")] = None,
    gpus: Annotated[int, Option(help="GPUs that FSDP2 shards the training state over.")] = 1,
    overrides: Set = None,
    json: Json = False,
) -> None:
    """Show what run would do: its recipe, stages and steps, with their memory, disk and time."""
    with display.working():
        options: dict[str, Any] = {"gpu_memory": gpu_memory, "gpus": gpus, "overrides": overrides or ()}
        options |= {"base_window": base_window, "portable": portable, "minutes": minutes, "data": data or None}
        result = longctx.plan_run(recipe, model=model, target=target, **options)
    display.as_json(result.to_dict()) if json else display.out(result.describe())


@app.command()
def status(run_dir: RunDir = RUN_DIR, json: Json = False) -> None:
    """Show each stage of a run."""
    with display.working():
        found = longctx.run_status(run_dir)
    display.stages(found, run_dir, json)


@app.command()
def report(
    run_dir: RunDir = RUN_DIR,
    out: Annotated[Path | None, Option(help="The folder to write. Default: report/ in the run folder.")] = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page about a run, and its plots as PNG."""
    with display.working():
        page = longctx.write_report(run_dir, out)
    display.as_json({"report": str(page)}) if json else display.out(f"Wrote {page}")


@app.command()
def clean(
    run_dir: RunDir = RUN_DIR,
    superseded: Annotated[bool, Option("--superseded", help="Also the snapshots and weights in superseded/.")] = False,
    json: Json = False,
) -> None:
    """Remove the snapshots that passed stages no longer need."""
    with display.working():
        result = longctx.clean_run(run_dir, superseded=superseded)
    sizes = f"Freed {decimal(result['freed_bytes'])}. The run now takes {decimal(result['bytes'])}."
    display.as_json(result) if json else display.out(sizes)

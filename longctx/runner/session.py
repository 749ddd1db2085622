"""Holding a folder while work goes on in it, opening a stage's logs, and keeping its time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from longctx import files
from longctx.config.schema import Recipe
from longctx.metrics import check_trackers, open_metrics
from longctx.model import build
from longctx.phases.context import StageContext
from longctx.runtime import console, devices, processes
from longctx.store.folder import STATE
from longctx.store.locks import LOCK, lock


def prepare_process(recipe: Recipe) -> None:
    build.import_packages(recipe.model.imports)
    check_trackers(recipe.logging)
    if recipe.runtime.keep_freed_memory:
        devices.keep_freed_memory()
    console.say(f"Running on {devices.check(recipe.runtime)}")


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """The first process holds the lock for all. A new folder that nothing was written to is not left behind."""
    held: list[FileLock] = []
    is_new = not folder.exists()
    processes.on_main(lambda: held.append(lock(folder)))
    try:
        yield
    finally:
        for each in held:
            if is_new and [path.name for path in folder.glob("*")] == [LOCK]:
                with suppress(OSError):
                    files.remove(folder)
            each.release()


@contextmanager
def logged(ctx: StageContext, tracker_id: str) -> Iterator[StageContext]:
    """The context with its metrics file and trackers open."""
    with ExitStack() as stack:
        if processes.is_main():
            ctx = replace(ctx, metrics=stack.enter_context(open_metrics(ctx.folder, ctx.recipe.logging, tracker_id)))
        yield ctx


@contextmanager
def timed(ctx: StageContext) -> Iterator[StageContext]:
    """The context with the time of the stage's stopped pieces. A piece that was killed cannot add its own."""
    path, remedy = ctx.folder / STATE / "seconds.json", "Move it away; only the stage's reported time depends on it."
    before = processes.on_main(lambda: files.read_record(path, remedy)["seconds"] if path.exists() else 0)
    ctx = replace(ctx, seconds_before=before)
    try:
        yield ctx
    except KeyboardInterrupt:
        if processes.is_main():
            with suppress(OSError):  # a full disk must not hide why the stage stopped
                files.write_record(path, {"seconds": ctx.seconds})
        raise
    processes.on_main(lambda: files.remove(path))

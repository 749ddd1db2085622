"""Stop a run at random moments by each signal, fill its disk, and truncate each kind of file that it stores.

python benchmarks/faults.py [--kills 200] [--small-disk DIR]

Each case must end in the unbroken run's weights, factors and trials, or in one message with nothing lost.
DIR is an empty file system of a few megabytes, which is filled for real. Without it, a limit on file size
stands in. It exits with 1 if any case ends otherwise.
"""

import argparse
import collections
import contextlib
import importlib
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import print_table

from longctx.cli import main
from longctx.store.checkpoint import Manifest
from longctx.store.folder import run_status

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import TINY_RECIPE, prose

SAME = "the unbroken run's result"
STOPS = {name: signal.Signals[name] for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")}
STOPS["A closed stderr"] = signal.SIGPIPE


def attempt(
    run: Path,
    kill_when: Callable[[], bool] = lambda: False,
    file_limit: int | None = None,
    number: int = signal.SIGKILL,
) -> tuple[int, str]:
    """Type the command in a forked process, which spares each case the imports. Returns its exit code and output."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(reader)
            os.dup2(writer, 2)
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored, and would never stop a run
            with Path("log.txt").open("w") as sys.stdout:
                if number != signal.SIGPIPE:
                    sys.stderr = sys.stdout
                if file_limit:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
                main(["run", "--recipe", "tiny.toml", "--data", "books", "--run-dir", str(run)])
        except SystemExit as stop:
            os._exit(int(stop.code or 0))
        finally:
            os._exit(1)
    os.close(writer)
    sent = False
    with os.fdopen(reader) as stderr:
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if not sent and (sent := kill_when()):
                stderr.close() if number == signal.SIGPIPE else os.kill(child, number)
            time.sleep(0.002)
    return os.waitstatus_to_exitcode(ended[1]), Path("log.txt").read_text()


def result(run: Path) -> list:
    stages = [(Manifest.read(stage.checkpoint), stage.verdict) for stage in run_status(run)]
    return [(m.files["model.safetensors"], m.factors, m.short_factors, verdict.trials) for m, verdict in stages]


def finish(run: Path, expected: list) -> str:
    code, said = attempt(run)
    return SAME if code == 0 and result(run) == expected else f"WRONG: exit {code}, {said[-300:]}"


def after_message(code: int, said: str, mend: Callable[[], object], run: Path, expected: list) -> str:
    if code != 2 or said.count("Error:") != 1:
        return f"WRONG: exit {code}, {said[-300:]}"
    mend()
    return f"one message; once mended, {finish(run, expected)}"


def kills(count: int, expected: list, seconds: float) -> dict[str, list[str]]:
    """The ways of stopping take turns. A run that ends before it is stopped does not count."""
    outcomes, rng, run = collections.defaultdict(list), random.Random(0), Path("killed")
    for index, (name, number) in zip(range(count), itertools.cycle(STOPS.items())):
        code = 0
        while not code:
            shutil.rmtree(run, ignore_errors=True)
            deadline = time.monotonic() + rng.uniform(0, seconds)
            code, said = attempt(run, lambda: time.monotonic() > deadline, number=number)  # noqa: B023
        outcome = finish(run, expected) if code in (-number, 128 + number) else f"WRONG: exit {code}, {said[-300:]}"
        outcomes[f"{name} at a random moment"].append(outcome)
        print(f"{index + 1} of {count}, {name}: {outcome}", file=sys.stderr, flush=True)
    return outcomes


def full_disks(disk: Path | None, expected: list) -> list[str]:
    outcomes = []
    for room in (20_000, 100_000, 200_000, 700_000, 1_300_000, 2_000_000) if disk else (20_000, 100_000, 200_000):
        run, ballast = (disk or Path()) / "full", (disk or Path()) / "ballast"
        ballast.write_bytes(bytes(shutil.disk_usage(disk).free - room if disk else 0))
        outcomes.append(after_message(*attempt(run, file_limit=None if disk else room), ballast.unlink, run, expected))
        shutil.rmtree(run)
    return outcomes


def truncations(expected: list) -> list[str]:
    run, saved, outcomes = Path("cut"), Path("saved"), []
    attempt(run, (run / "extend-384" / "state" / "train-00000004").exists)
    shutil.copytree(run, saved)
    corpus = sorted(path for path in Path("cache/corpora").iterdir() if path.is_dir())[0]
    stored = [
        run / "run.json",
        *run.glob("pretrain/*.*"),
        *run.glob("pretrain/checkpoint/*"),
        *run.glob("extend-384/*.*"),
    ]
    for path in [*stored, *run.glob("extend-384/state/train-00000004/*"), *corpus.iterdir()]:
        shutil.rmtree(run)
        shutil.copytree(saved, run)
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        code, said = attempt(run)
        if code == 0:
            outcomes.append(SAME if result(run) == expected else f"WRONG: {path} changed the result")
        else:
            named = code if path.name in said else -1
            outcomes.append(after_message(named, said, lambda: path.write_bytes(whole), run, expected))  # noqa: B023
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--small-disk", type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    for module in (
        "longctx.api.run",
        "longctx.stages.recover",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["LONGCTX_CACHE"] = str(Path("cache").resolve())
        Path("tiny.toml").write_text(TINY_RECIPE)
        Path("books").mkdir()
        for index in range(20):
            Path(f"books/{index}.txt").write_text(prose(index, 900))
        attempt(Path("warm-up"))  # it fills the cache, so that the timed run is as long as the later ones
        started = time.monotonic()
        attempt(Path("unbroken"))
        reference, duration = result(Path("unbroken")), time.monotonic() - started
        cases = {
            **kills(args.kills, reference, duration),
            "Disk full" if args.small_disk else "File size limit": full_disks(args.small_disk, reference),
            "A stored file cut in half": truncations(reference),
        }
    table = [
        (fault, count, outcome)
        for fault, found in cases.items()
        for outcome, count in collections.Counter(found).items()
    ]
    print_table(["Fault", "Cases", "Ends in"], table)
    sys.exit(any("WRONG" in outcome for _, _, outcome in table))

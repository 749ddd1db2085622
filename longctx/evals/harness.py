"""RULER through lm-evaluation-harness, whose prompts and scoring are used as they are. No other file imports it."""

import importlib.metadata
import io
import random
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from transformers import PreTrainedTokenizerBase

from longctx import files
from longctx.data.tokenizer import fingerprint
from longctx.errors import LongctxError
from longctx.model.build import explained
from longctx.runtime import console

OFFLINE_TASKS = ("niah_single_1", "niah_multikey_2", "niah_multikey_3", "ruler_vt", "ruler_cwe", "ruler_fwe")
TASKS = (
    *OFFLINE_TASKS, "niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multiquery", "niah_multivalue",
)  # fmt: skip
MOST_TRIALS = 500


def version() -> str:
    try:
        return importlib.metadata.version("lm-eval")
    except importlib.metadata.PackageNotFoundError:
        raise LongctxError("eval ruler needs the ruler extra. In a clone of longctx: pip install '.[ruler]'") from None


def _fetch_sentence_splitter(name: str) -> None:
    import nltk

    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        if not nltk.download("punkt_tab"):
            raise LongctxError(
                f"RULER's {name} needs NLTK's punkt_tab, which could not be downloaded. The default --tasks need none."
            ) from None


def _build(tokenizer: PreTrainedTokenizerBase, name: str, length: int, seed: int, count: int) -> list[dict[str, Any]]:
    if name not in OFFLINE_TASKS:
        _fetch_sentence_splitter(name)
    import lm_eval.tasks

    sys.modules.pop("lm_eval.tasks.ruler.cwe_utils", None)  # it seeds its shuffles as it is imported
    # The first import of any niah task would fetch the splitter too, and no later one would.
    with mock.patch("nltk.download"), tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)  # the harness loads it with remote code allowed, so it gets a copy with none
        random.seed(seed)
        np.random.seed(seed % 2**32)
        manager = lm_eval.tasks.TaskManager(
            include_path=Path(lm_eval.tasks.__file__).with_name("ruler"),
            include_defaults=False,
            metadata={"tokenizer": folder, "max_seq_lengths": [length]},
        )
        task = manager.load([name])["tasks"][name]
        task.build_all_requests(limit=count)
    return [
        {"prompt": each.args[0], "room": each.args[1]["max_gen_toks"], "expected": each.doc["outputs"]}
        for each in task.instances
    ]


def requests(tokenizer: PreTrainedTokenizerBase, name: str, length: int, seed: int, count: int) -> list[dict[str, Any]]:
    """A task's first prompts. The harness always writes all 500, so they are cached for the next model."""
    key = files.digest([version(), fingerprint(tokenizer), name, length, seed, count])
    path = files.cache_folder("ruler") / f"{key}.json"
    if not path.exists():
        console.say(f"The harness writes its prompts for {name} at {length:,} tokens")
        chatter = io.StringIO()
        with (
            explained(f"build RULER's {name} at {length:,} tokens"),
            redirect_stdout(chatter),
            redirect_stderr(chatter),
        ):
            built = _build(tokenizer, name, length, seed, count)
        files.write_record(path, {"requests": built})
    return list(files.read_record(path, "Remove it and it is made again.")["requests"])


def score(answer: str, expected: list[str]) -> float:
    from lm_eval.tasks.ruler.common_utils import process_results

    return float(process_results({"max_length": 0, "outputs": expected}, [answer])["0"])

"""`longctx generate`: try a long document by hand."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from longctx import files
from longctx.api.opening import open_model
from longctx.config.recipes import Overrides
from longctx.data.prompt_tokens import encode_prompt
from longctx.data.stops import stop_tokens
from longctx.errors import LongctxError
from longctx.evals.model import EvalModel
from longctx.model.decode import Decoder
from longctx.plan import estimate
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint

_MOST_BYTES_A_TOKEN = 64
_kept: dict[str, Decoder] = {}
"""The last call's model, so that a notebook's next call loads nothing and shares the document's prefill."""


def _decoder(model: EvalModel) -> Decoder:
    key = files.digest([model.identity, model.runtime.model_dump(mode="json")])
    if key not in _kept:
        _kept.clear()
        _kept[key] = Decoder(model.load())
    return _kept[key]


def _encoded(checkpoint: Checkpoint, text: str, in_chat: bool) -> np.ndarray:
    tokenizer, window = checkpoint.tokenizer, checkpoint.manifest.window
    if not text.strip():
        raise LongctxError("The prompt is empty.")
    ids = encode_prompt(tokenizer, text, in_chat, thinking=True)
    if len(ids) >= window:
        raise LongctxError(
            f"The input has {len(ids):,} tokens, which leaves no room in the model's window of {window:,}."
        )
    return ids


def generate(
    ckpt: str | Path,
    prompt: str | Sequence[str],
    *,
    file: str | Path | None = None,
    max_tokens: int = 128,
    chat_template: bool = True,
    overrides: Overrides = (),
) -> Any:
    """Continue `file` and `prompt` greedily or, with a chat template, answer them. The input is never cut to fit.

    The result is a dict, or for a list of prompts a list of them. The model stays loaded until another is asked for.
    """
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    if max_tokens < 1:
        raise LongctxError(f"--max-tokens must be at least 1, not {max_tokens}.")
    if not all(isinstance(each, str) for each in prompts):
        raise LongctxError("The prompt must be a string, or a list of strings.")
    recipe, checkpoint = open_model(ckpt, None, overrides)
    tokenizer, window, document = checkpoint.tokenizer, checkpoint.manifest.window, ""
    if file is not None:
        path = files.user_path(file)
        if path.is_file() and path.stat().st_size > _MOST_BYTES_A_TOKEN * window:
            raise LongctxError(f"{path} is far longer than the model's window of {window:,} tokens. Give a part of it.")
        document = f"{files.read_text(path).strip()}\n\n"
    in_chat, results = bool(chat_template and tokenizer.chat_template), []
    inputs = [torch.from_numpy(_encoded(checkpoint, document + each, in_chat)) for each in prompts]
    total = min(max(map(len, inputs), default=0) + max_tokens, window)
    estimate.check_evaluation(checkpoint.config, recipe.runtime, total, lambda costs: costs.prompts(1, total))
    for ids in inputs:
        console.say(f"Reading {len(ids):,} tokens" + (", in the chat template" if in_chat else ""))
        decoder, room = _decoder(EvalModel("model", checkpoint, recipe.runtime)), min(max_tokens, window - len(ids))
        (tokens,) = decoder.answers(ids[:-1], [ids[-1:]], [room], stop_tokens(tokenizer), total)
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        counts = {"prompt_tokens": len(ids), "new_tokens": len(tokens), "stopped": len(tokens) < room}
        if not counts["stopped"]:
            limit = "--max-tokens" if room == max_tokens else "the end of the window"
            console.say(f"The text is cut off after {room:,} tokens, by {limit}.")
        results.append({"checkpoint": checkpoint.source, "text": text, **counts})
    return results[0] if isinstance(prompt, str) else results

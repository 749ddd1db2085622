"""`longctx generate`: try a long document by hand."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from longctx import files
from longctx.api.opening import open_model
from longctx.config.recipes import Overrides
from longctx.data import chat
from longctx.data.tokenizer import encode, encode_text, start_tokens, turn_enders
from longctx.errors import LongctxError
from longctx.model.decode import Decoder
from longctx.runner import planning
from longctx.runtime import console

_MOST_BYTES_A_TOKEN = 64


def generate(
    ckpt: str | Path,
    prompt: str,
    *,
    file: str | Path | None = None,
    max_tokens: int = 128,
    chat_template: bool = True,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Continue `file` and `prompt` greedily or, with a chat template, answer them. The input is never cut to fit."""
    if max_tokens < 1:
        raise LongctxError(f"--max-tokens must be at least 1, not {max_tokens}.")
    recipe, checkpoint = open_model(ckpt, None, overrides)
    tokenizer, window = checkpoint.tokenizer, checkpoint.manifest.window
    if file is not None:
        path = files.user_path(file)
        if path.is_file() and path.stat().st_size > _MOST_BYTES_A_TOKEN * window:
            raise LongctxError(f"{path} is far longer than the model's window of {window:,} tokens. Give a part of it.")
        prompt = f"{files.read_text(path).strip()}\n\n{prompt}"
    if not prompt.strip():
        raise LongctxError("The prompt is empty.")
    head, tail = start_tokens(tokenizer), np.zeros(0, np.int64)
    if in_chat := bool(chat_template and tokenizer.chat_template):
        head, tail = (encode(tokenizer, text) for text in chat.frame(tokenizer))
    ids = np.concatenate([head, encode_text(tokenizer, [prompt])[0], tail])
    if len(ids) >= window:
        raise LongctxError(
            f"The input has {len(ids):,} tokens, which leaves no room in the model's window of {window:,}."
        )
    room = min(max_tokens, window - len(ids))
    planning.refuse_oversized(checkpoint.config, recipe.runtime, len(ids) + room, decoding=True)
    console.say(f"Reading {len(ids):,} tokens" + (", in the chat template" if in_chat else ""))
    tokens = Decoder(checkpoint.load(recipe.runtime))(torch.from_numpy(ids), room, turn_enders(tokenizer))
    counts = {"prompt_tokens": len(ids), "new_tokens": len(tokens), "stopped": len(tokens) < room}
    return {"checkpoint": checkpoint.source, "text": tokenizer.decode(tokens), **counts}

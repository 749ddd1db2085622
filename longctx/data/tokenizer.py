"""Text to tokens, in pieces so that a huge document needs little memory."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from longctx import files
from longctx.data.chat import SLOT
from longctx.data.readers import Document, check_size
from longctx.errors import LongctxError, check_text

_PIECE_CHARACTERS = 2**16
_SAMPLE_CHARACTERS = 8_000_000
_SAMPLE_FROM_A_DOCUMENT = 8
_WORD_START = re.compile(r"(?<=\S) (?=\S)")
_EOS = "<|endoftext|>"


def pieces(document: Document) -> Iterator[str]:
    """Cut before a space between words, where tokenizers cut anyway, and at the same places in any container."""
    held, total = "", 0
    for block in document.blocks:
        held, total = held + block, total + len(block)
        check_size(document.where, total)
        check_text(document.where, block)
        while len(held) > 2 * _PIECE_CHARACTERS:
            match = _WORD_START.search(held, _PIECE_CHARACTERS, 2 * _PIECE_CHARACTERS)
            cut = match.start() if match else 2 * _PIECE_CHARACTERS
            yield held[:cut]
            held = held[cut:]
    if held.strip() or len(held) < total:
        yield held


def encode_start(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    """The beginning of a text, without any BOS that the tokenizer would add."""
    return np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), dtype=np.int64)


@functools.lru_cache(maxsize=4)
def _lead_in(tokenizer: PreTrainedTokenizerBase) -> int:
    """The tokens of `SLOT` if the tokenizer marks the start of a text, as SentencePiece does with a space, or 0."""
    lead, both, alone = (encode_start(tokenizer, text).tolist() for text in (SLOT, f"{SLOT}a", "a"))
    return len(lead) * (both[: len(lead)] == lead and both[len(lead) :] not in (alone, []))


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> np.ndarray:
    """Text that follows other text, such as a needle or a question."""
    lead = _lead_in(tokenizer)
    return encode_start(tokenizer, SLOT * bool(lead) + text)[lead:]


def encode_text(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """A user's text stays text, even where it spells a special token."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_attention_mask": False}
    return tokenizer(texts, verbose=False, **options)["input_ids"] if texts else []


def start_tokens(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """What the tokenizer puts before a text: a BOS, several tokens as GLM-4's does, or nothing. Every window has it."""
    whole, first = tokenizer.encode("a"), encode_start(tokenizer, "a")[:1].tolist()
    return np.array(list(itertools.takewhile(lambda token: token not in first, whole)), dtype=np.int64)


def end_token(tokenizer: PreTrainedTokenizerBase) -> int:
    if tokenizer.eos_token_id is None:
        raise LongctxError("The tokenizer has no EOS token, and documents are joined with one.")
    return int(tokenizer.eos_token_id)


def fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stated = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    rules = [stated.get(key) for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    return files.digest([rules, tokenizer.eos_token_id, tokenizer.chat_template])


def train_tokenizer(documents: Iterable[Document], vocab_size: int) -> PreTrainedTokenizerBase:
    """A byte-level BPE. Digits stay single, so that a key is copied one digit at a time."""

    def sample() -> Iterator[str]:
        total = 0
        for document in documents:
            if document.ids is not None:
                raise LongctxError(f"{document.where} holds token ids. Name their tokenizer in model.tokenizer.")
            for piece in itertools.islice(pieces(document), _SAMPLE_FROM_A_DOCUMENT):
                yield piece
                total += len(piece)
            if total > _SAMPLE_CHARACTERS:
                return

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_EOS], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(list(sample()), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=_EOS)


def same_vocabulary(first: PreTrainedTokenizerBase, second: PreTrainedTokenizerBase) -> bool:
    return bool(first.get_vocab() == second.get_vocab())

"""A recall drill as a row of tokens: needles planted in a haystack, and a branch for each question."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from longctx.batch import SHARED, Batch
from longctx.data.tokenizer import encode
from longctx.distil.needles import Needle
from longctx.examples.windows import SINK_TOKENS

_FACT_AT_THE_START = 0.25
_WHOLE_ANSWERS = 2
_ANSWER_START = 3
"""This many first tokens show which fact was found. The rest is copying, so only a few answers are scored whole."""
LEAD_IN = 4


@dataclass(frozen=True)
class Haystack:
    head: np.ndarray
    """What comes before the text: any BOS, or a chat template's opening."""
    text: np.ndarray
    turn: str
    """What a chat template puts between a question and its reply."""
    lead_in: int = LEAD_IN
    """Tokens before a fact, and before the questions, that stay beside them however the row is stretched."""


@dataclass(frozen=True)
class RetrievalExample:
    row: Batch
    """Each question's branch goes on from the shared part's last position, and sees no other branch.

    A private fact belongs to its question's branch, though it lies among the shared tokens.
    """
    in_haystack: torch.Tensor
    """True at the haystack's tokens, which keep their order."""


def _shared_start(questions: Sequence[np.ndarray]) -> int:
    """Each question keeps at least its last token, which predicts its answer."""
    most = min(map(len, questions)) - 1
    return int(np.cumprod(np.all([each[:most] == questions[0][:most] for each in questions], 0)).sum())


def retrieval_example(
    tokenizer: PreTrainedTokenizerBase,
    haystack: Haystack,
    needles: Sequence[Needle],
    most: int,
    rng: np.random.Generator,
    first_token_weight: float = 1,
    late_weight: float = 1,
    opening_share: float = 0,
) -> RetrievalExample:
    """Plant as many of the needles as fit in `most` tokens, and at least one."""
    room, turn = most - len(haystack.head) - len(haystack.text), haystack.turn
    facts, decoys = (list[tuple[np.ndarray, int]]() for _ in range(2))  # each with the branch that sees it
    questions, replies = (list[np.ndarray]() for _ in range(2))
    for number, needle in enumerate(needles):
        asking = f"\n{needle.question.rstrip() if turn else needle.question}{turn}{needle.lead}"
        fact = encode(tokenizer, f" {needle.fact}")
        reply = encode(tokenizer, asking + needle.answer)
        decoy = [encode(tokenizer, f" {needle.decoy}")] if needle.decoy else []
        room -= len(fact) + len(reply) + sum(map(len, decoy))
        if room < 0 and facts:
            break
        seen_by = number if needle.private else SHARED
        facts.append((fact, seen_by))
        decoys += [(each, seen_by) for each in decoy]
        questions.append(encode(tokenizer, asking))
        replies.append(reply if len(replies) < _WHOLE_ANSWERS else reply[: len(questions[-1]) + _ANSWER_START])

    first = int(not len(haystack.head))  # heads park their attention on the row's first token, so that is no fact's
    planted = [*facts, *decoys]
    places = rng.integers(first, len(haystack.text), len(planted))
    if rng.random() < _FACT_AT_THE_START:
        places[rng.integers(len(places))] = first
    if opening_share:
        opens = rng.random(len(places)) < opening_share
        places[opens] = rng.integers(first, min(haystack.lead_in + 1, len(haystack.text)), opens.sum())
    texts = np.split(haystack.text, np.sort(places))
    common = 0 if any(needle.private for needle in needles) else _shared_start(questions)
    pieces = [(haystack.head, SHARED, True), (texts[0], SHARED, True)]
    for index, text in zip(np.argsort(places), texts[1:], strict=True):
        fact, seen_by = planted[index]
        pieces += [(fact, seen_by, False), (text, SHARED, True)]
    pieces.append((questions[0][:common], SHARED, False))
    shared = sum(len(ids) for ids, *_ in pieces)
    pieces += [(reply[common:], number, False) for number, reply in enumerate(replies)]

    parts, owners, in_haystack = zip(*pieces, strict=True)
    documents, given = (np.repeat(each, list(map(len, parts))) for each in (owners, in_haystack))
    along = np.concatenate([np.arange(common, len(reply)) for reply in replies])
    branch = documents[shared:]
    answer = np.append(np.zeros(shared, bool), along >= np.array(list(map(len, questions)))[branch])
    free = np.convolve(~given, np.ones(haystack.lead_in + 1))[haystack.lead_in :] == 0
    free[: max(len(haystack.head), SINK_TOKENS)] = False
    lateness = late_weight ** (places[: len(facts)] / len(haystack.text))
    weights = (answer * np.append(np.zeros(shared), (lateness / lateness.sum())[branch])).astype(np.float32)
    weights[answer & ~np.roll(answer, 1)] *= first_token_weight
    columns = {
        "positions": np.append(np.arange(shared), along + shared - common),
        "documents": documents.astype(np.int32),
        "weights": weights,
        "answer": answer,
        "stands_in": free,
    }
    row = Batch.of(torch.from_numpy(np.concatenate(parts)))
    return RetrievalExample(
        replace(row, **{k: torch.from_numpy(v)[None] for k, v in columns.items()}), torch.from_numpy(given)
    )

"""Continuations that share a prefill give what each would give alone."""

import pytest
import torch
import torch.nn.functional as F
from support import FAMILIES, ours, stock, tokens
from torch.testing import assert_close

from longctx.batch import Batch
from longctx.model.branches import Branch
from longctx.model.decode import Decoder, continue_all


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_texts_written_together_equal_those_written_alone(family):
    model = ours(stock(family)).requires_grad_(False)
    openings = [tokens(length, seed=length).ids[0].numpy() for length in (3, 9, 5)]
    for opening, written in zip(openings, continue_all(model, openings, 20), strict=True):
        assert written == [*opening, *Decoder(model)(torch.from_numpy(opening), 20 - len(opening))]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_questions_on_one_document_get_stock_transformers_answers(family):
    model, document = stock(family), tokens(18).ids[0]
    questions, counts = [tokens(length, seed=length).ids[0] for length in (1, 6, 3)], [5, 2, 7]
    answers = Decoder(ours(model)).answers(document, questions, counts, None, 32)
    for question, count, answer in zip(questions, counts, answers, strict=True):
        ids = torch.cat([document, question])
        for _ in range(count):
            ids = torch.cat([ids, model(ids[None], use_cache=False).logits[:, -1].argmax(-1)])
        assert answer == ids[-count:].tolist()


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@torch.no_grad()
def test_a_masked_span_is_hidden_from_its_branch_alone(family):
    model, document, sequel = stock(family), tokens(20).ids[0], tokens(8, seed=1).ids[0]
    branches = [Branch(sequel, masked) for masked in ((), ((3, 9),), ((2, 5), (11, 20)))]
    for branch, losses in zip(branches, Decoder(ours(model)).losses(document, branches, 28), strict=True):
        mask = torch.full((28, 28), -torch.inf).triu(1)
        for low, high in branch.masked:
            mask[20:, low:high] = -torch.inf
        logits = model(torch.cat([document, sequel])[None], attention_mask=mask[None, None]).logits[0, 20:-1]
        assert_close(losses, F.cross_entropy(logits, sequel[1:], reduction="none"), atol=1e-4, rtol=0)


def test_a_pass_scores_its_tail_and_is_reused_by_the_next_prompt():
    model, ids = ours(stock("gemma3_text")), tokens(40).ids[0]
    decoder = Decoder(model)
    assert_close(decoder.read(ids[:34], 6, 45), model(Batch.of(ids[:34])).nll[0, -6:])
    assert decoder(ids, 5) == Decoder(model)(ids, 5)

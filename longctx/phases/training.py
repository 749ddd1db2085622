"""Next-token training: the model, the mixture and validation wired to `longctx.train`."""

from collections.abc import Callable

import torch
from accelerate.utils import broadcast
from transformers import PreTrainedModel

from longctx.batch import Batch
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.train import TrainSettings
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.evals import intervals
from longctx.examples.conversations import Conversations
from longctx.examples.mixture import Mixture
from longctx.model import build, frozen
from longctx.model.language import LanguageModel, Scores
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.rope.factors import RopeFactors
from longctx.runtime import console, devices, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.folder import STATE
from longctx.train import next_token
from longctx.train.next_token import Validate
from longctx.train.parameters import choose_trainable, merged, require_peft
from longctx.train.step import micro_batches


def mixture_for(
    ctx: StageContext,
    settings: TrainSettings,
    gate: GateSettings,
    base_window: int,
    target: int | None,
) -> Mixture:
    return Mixture(ctx.splits.train, ctx.prompter(gate), settings, ctx.seed, base_window, target)


def check_training(ctx: StageContext, mixture: Mixture, base: Base) -> None:
    """Refuse now what would otherwise fail, or be quietly ignored, once training has begun."""
    settings = mixture.settings
    spec, config = base.spec, base.config
    if settings.lora_rank:
        require_peft()
    if settings.carry_windows > 1 and not spec.recurrent:
        raise LongctxError(f"carry_windows needs a recurrent model, and {config.model_type} has no state to carry.")
    if settings.carry_windows > 1 and (mixture.target or len(settings.lengths) > 1):
        raise LongctxError("carry_windows works in pretraining, at one length.")
    if settings.isolate_documents and not spec.layerwise:
        raise LongctxError(f"isolate_documents does not work in {config.model_type} models.")
    if devices.context_parallel_size() > 1:
        needs_mask = {
            "weighted skips": mixture.window_kind == "weighted",
            "isolate_documents": settings.isolate_documents,
            "sliding-window layers": any(
                window and window < (mixture.target or base.window) for window in spec.windows
            ),
            f"{config.model_type} models": not spec.layerwise,
        }
        for name in filter(needs_mask.__getitem__, needs_mask):
            raise LongctxError(f"Context parallelism can only do plain causal attention, so it cannot run {name}.")
    if settings.batch_rows < (replicas := processes.count() // devices.context_parallel_size()):
        raise LongctxError(f"{ctx.stage} has batch_rows={settings.batch_rows}, too few for {replicas} processes.")
    mixture.check(ctx.splits.validation)


def validator(text: list[Batch], needles: list[Batch], max_tokens: int) -> Validate:
    def validate(score: Callable[[Batch], Scores]) -> dict[str, float]:
        nll = correct = count = right = 0.0
        for batch in micro_batches(text, max_tokens):
            scores = score(batch)
            nll, correct = nll + float(scores.nll.double().sum()), correct + float(scores.correct.sum())
            count += float(batch.weights.count_nonzero())
        for batch in micro_batches(needles, max_tokens):
            right += float((score(batch).correct.cpu() | ~batch.answer).all(1).sum())
        loss = nll / max(count, 1)
        figures = {"validation_loss": loss, "validation_perplexity": intervals.perplexity(loss)}
        figures["validation_token_accuracy"] = correct / max(count, 1)
        return figures | ({"passkey_accuracy": right / len(needles)} if needles else {})

    return validate


def start_from(ctx: StageContext, parent: Checkpoint) -> PreTrainedModel:
    """In fp32, but for the frozen base of a LoRA. FSDP wants one type in each layer, so there it is fp32 too."""
    if devices.receives_shards():
        return parent.weights()  # mapped from the files, whose pages all processes share
    runtime, count = ctx.recipe.runtime, build.parameter_counts(build.skeleton(parent.config))[0]
    narrow = frozen.held_as(parent.config, runtime, count, devices.on_gpu()) in ("bf16", "4bit")
    adapts = ctx.settings.train.lora_rank and not devices.shards_weights()
    return parent.weights(torch.bfloat16 if narrow and adapts else torch.float32)


def _follow_first_process(model: LanguageModel) -> None:
    """Under FSDP, make this model like the first process's, which may be the only one that is in fp32."""
    path, buffers = processes.on_main(lambda: (model.spec.path, dict(model.named_buffers())))
    if devices.receives_shards():
        if model.extensible:
            model.take(path)
        for name, buffer in model.named_buffers():
            buffer.data = buffers[name]
        for parameter in model.parameters():
            parameter.data = torch.empty(parameter.shape)  # never written, so it takes no memory


def fit(
    ctx: StageContext,
    start: Callable[[], PreTrainedModel],
    mixture: Mixture,
    factors: RopeFactors | None = None,
    chat_validation: Corpus | Conversations | None = None,
) -> PreTrainedModel:
    """Train the model that `start` builds, under `factors`, and return it with any adapters merged.

    Under FSDP only the first process, which saves it, gets the whole model, unless all search for a short set on it.
    """
    settings, runtime, seed = mixture.settings, ctx.recipe.runtime, ctx.recipe.seed
    turn_tokens = mixture.whole.tokens_among(ctx.tokenizer.added_tokens_decoder) if mixture.whole else []
    stock = start()
    total, inner = build.parameter_counts(stock)
    console.say(
        f"{ctx.stage}: training {total:,} parameters ({inner:,} without embeddings) for {len(mixture):,} steps of "
        f"up to {mixture.slot_tokens * settings.batch_rows:,} tokens on {mixture.window_kind} windows"
    )
    narrow = stock.dtype != torch.float32 and not devices.shards_weights()
    if narrow and not devices.on_gpu():
        frozen.compute_in_float32(stock)
    model = LanguageModel(stock.to(devices.device()) if narrow else stock, runtime)
    if devices.shards_weights():
        _follow_first_process(model)
    adapters = choose_trainable(stock, settings, seed, turn_tokens)
    if factors:
        model.install(factors)
    if settings.carry_windows > 1:
        model.carry_window = max(mixture.lengths) // settings.carry_windows
    validate = validator(*mixture.validation(ctx.splits.validation, chat_validation), runtime.micro_batch_tokens)
    gathered = next_token.train(model, mixture, settings, validate, ctx.folder / STATE, ctx.metrics, seed)
    if gathered is not None:  # FSDP left shards in `stock`, and gave the whole to the first process alone
        for_all = getattr(ctx.settings, "short_set", False)
        if not (for_all or processes.is_main()):
            return stock
        del model
        stock = start().float()
        adapters = choose_trainable(stock, settings, seed, turn_tokens)
        for name, tensor in stock.state_dict().items():
            whole = gathered.get(f"model.{name}", tensor)
            tensor.copy_(broadcast(whole.to(devices.device(), tensor.dtype)) if for_all else whole)
    stock.zero_grad()
    return merged(stock, adapters).to(torch.device("cpu"))


def check(ctx: StageContext, base: Base, window: int) -> None:
    mixture = mixture_for(ctx, ctx.settings.train, ctx.settings.gate, base.original_window, window)
    check_training(ctx, mixture, base)


def train(ctx: StageContext, parent: Checkpoint, factors: RopeFactors, window: int) -> Trained:
    mixture = mixture_for(ctx, ctx.settings.train, ctx.settings.gate, parent.manifest.base_window, window)
    return Trained(fit(ctx, lambda: start_from(ctx, parent), mixture, factors))

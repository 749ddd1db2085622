"""A transformers causal LM, taken over: longctx's rotary embedding and attention in it, and its passes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.errors import LongctxError
from longctx.model import footprint, recurrent
from longctx.model.attention import IMPLEMENTATION, AttentionArgs, SkipBias, Unsupported
from longctx.model.build import decoder_of, rotary_places
from longctx.model.hooks import hooked
from longctx.model.loss import capped, head_forward, head_logits
from longctx.model.spec import ModelSpec, Path, geometry_of
from longctx.model.stack import Stack
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import rescaled_parameters, text_config, window_of
from longctx.rope.rotary import Layout, Rotary
from longctx.runtime import devices


class Backbone(nn.Module):
    """Takes over `model`, whose config must state the base's RoPE; factors are then installed here."""

    def __init__(self, model: PreTrainedModel, settings: RuntimeSettings | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self.config = text_config(model.config)
        self.settings = settings or RuntimeSettings()
        self.carry_window: int | None = None
        """Run rows in pieces of this length, carrying a recurrent state from each to the next."""
        self._no_split_modules = model._no_split_modules  # the units that FSDP shards
        self._dtype = devices.DTYPES[devices.precision(self.settings)]
        self._integers = devices.attention_integers(self.settings)
        flash = devices.flash_attention(self.settings)
        self._flash = None if isinstance(flash, str) or devices.context_parallel_size() > 1 else flash
        self._softcap = getattr(self.config, "final_logit_softcapping", None)
        self._stock_recomputes = False
        self.eval()
        self.spec = ModelSpec.of(self.config)
        self.stack: Stack | None = None
        self.rotary: Rotary
        # A model that was taken over before still has longctx's rotary embedding and attention.
        self._restore_rotary()
        self._stock_attention = vars(model).setdefault("_stock_attention", self.config._attn_implementation)
        self.config._attn_implementation = self._stock_attention
        self._head_scale = self._plain_heads_scale()

    @property
    def extensible(self) -> bool:
        return self.spec.extensible

    @property
    def decoder(self) -> Any:
        """The module that holds the language model's layers."""
        return decoder_of(self.model)

    def _restore_rotary(self) -> None:
        for parent, name in rotary_places(self.decoder):
            if isinstance(rotary := getattr(parent, name), Rotary):
                setattr(parent, name, rotary.stock)

    def replace_rotary(self) -> None:
        geometry, places = geometry_of(self.config), rotary_places(self.decoder)
        stocks = [getattr(*place) for place in places]
        if not stocks:
            raise Unsupported("it has no rotary embedding module for factors to go into")
        layouts = {Layout.of(each, geometry) for each in stocks}
        if None in layouts or len(layouts) > 1:
            raise Unsupported("its rotary embedding does not turn at the frequencies that its config states")
        vars(self)["rotary"] = Rotary(geometry, layouts.pop(), stocks[0])
        for parent, name in places:
            setattr(parent, name, self.rotary)

    def take(self, path: Path) -> None:
        """Run by this path from now on."""
        self.spec = replace(self.spec, path=path)
        self.config._attn_implementation = self._stock_attention if path == "stock" else IMPLEMENTATION
        self.stack = None
        if path == "layers":
            if not self._head_scale:
                raise Unsupported("its output head is more than a linear map")
            self.stack = Stack(self.decoder, self.spec, self.rotary, self.settings)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def tie_weights(self) -> None:
        """Accelerate calls this after it has replaced the parameters to shard them."""
        self.model.tie_weights()

    def install(self, factors: RopeFactors, short: RopeFactors | None = None) -> None:
        self.spec.require_extensible()
        self.rotary.install(factors, short)

    @torch.no_grad()
    def _plain_heads_scale(self) -> float | None:
        """What the head's input is multiplied by. None where only the model's own pass knows how to make logits."""
        head, ids = self.model.get_output_embeddings(), torch.arange(4, 8, device=self.device)[None]
        if type(head) is not nn.Linear or self.model.base_model is self.model:
            return None
        seen: list[Tensor] = []
        with hooked([self.model.base_model.register_forward_hook(lambda _m, _x, output: seen.append(output[0]))]):
            stock = self.model(input_ids=ids, use_cache=False).logits.float()
        if not seen or seen[0].shape[-1] != head.in_features:
            return None
        stated = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        for scale in dict.fromkeys((1, stated)):
            ours = capped(head_forward(head, seen[0] * scale).float(), self._softcap)
            if (ours - stock).abs().max() <= 8 * torch.finfo(seen[0].dtype).eps * stock.abs().max():
                return scale
        return None

    @contextmanager
    def running(self, span: int) -> Iterator[None]:
        """Within the block: the precision, and the factor set for a sequence of `span` positions."""
        limit = window_of(self.config)
        unbounded = rescaled_parameters(self.config) or self.spec.recurrent
        if limit and span > limit and not unbounded:
            raise LongctxError(
                f"This {self.config.model_type} model has {limit:,} positions, so it cannot read {span:,}."
            )
        with (
            self.rotary.spanning(span) if "rotary" in vars(self) else nullcontext(),
            torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32),
        ):
            yield

    @contextmanager
    def at_own_precision(self) -> Iterator[None]:
        """Without autocast, as stock transformers would run it."""
        usual = self._dtype, self._flash, self._integers
        self._dtype, self._flash, self._integers = torch.float32, None, None
        try:
            yield
        finally:
            self._dtype, self._flash, self._integers = usual

    @property
    def kernel(self) -> torch.dtype | None:
        """As `AttentionArgs.kernel`."""
        return None if self.settings.attention == "sdpa" else self._integers or self._dtype

    def attention_args(self, batch: Batch) -> AttentionArgs:
        args = AttentionArgs(
            skip_bias=SkipBias.of(batch),
            documents=batch.documents if batch.documents.any() else None,
            flash=self._flash,
            kernel=self.kernel,
        )
        if (args.skip_bias and self.spec.path == "stock") or (args.documents is not None and self.stack is None):
            raise LongctxError(f"Weighted skips and document isolation do not work in {self.config.model_type} models.")
        return args

    def recomputes(self, tokens: int) -> bool:
        """Whether a backward pass over this many tokens uses activation checkpointing."""
        return footprint.recomputes(self.config, self.settings, tokens, self._dtype.itemsize, devices.total_memory())

    def _features(self, batch: Batch, wanted: Tensor | None, below: Tensor | None = None) -> Tensor:
        """The head's input at the `wanted` columns, or the logits themselves if the head is not plain."""
        args = self.attention_args(batch)
        recompute = torch.is_grad_enabled() and self.recomputes(batch.ids.numel())
        if self.stack is not None:
            hidden = self.stack.embed(batch.ids) if below is None else below.clone()
            layers = range(0 if below is None else self.stack.first_rescaled, self.stack.depth)
            return self.stack.normalize(self.stack.run(hidden, batch, args, layers, wanted=wanted, recompute=recompute))
        module = self.model.base_model if self._head_scale else self.model
        if self.carry_window and batch.length > self.carry_window:
            features = recurrent.carried(module, batch.ids, self.carry_window)
        else:
            if recompute and self.model.supports_gradient_checkpointing and not self._stock_recomputes:
                self._stock_recomputes = True
                # transformers renamed this method during version 5.
                getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()
            extra: dict[str, Any] = {"position_ids": batch.positions} if self.extensible else {}
            if self.extensible:  # without a mask, stock transformers takes a gap in the positions for a new document
                extra |= (
                    {"attention_mask": torch.ones_like(batch.ids)} if self.spec.path == "stock" else {"longctx": args}
                )
            features = module(input_ids=batch.ids, use_cache=False, **extra)[0]
        return features if wanted is None else features[:, wanted]

    def hidden_states(self, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        """What `head` turns into logits."""
        batch = batch.to(self.device)
        with self.running(int(batch.positions.max()) + 1):
            return self._features(batch, wanted)

    @property
    def head(self) -> Callable[[Tensor], Tensor]:
        """From `hidden_states` to logits in fp32. It holds the output layer, and no more of the model."""
        if not self._head_scale:
            return Tensor.float
        return functools.partial(head_logits, self.model.get_output_embeddings(), self._head_scale, self._softcap)

    def logits(self, batch: Batch, wanted: Tensor | None = None) -> Tensor:
        """[rows, columns, vocabulary]. On a long batch, ask for few columns."""
        features = self.hidden_states(batch, wanted)
        with self.running(int(batch.positions.max()) + 1):
            return self.head(features)

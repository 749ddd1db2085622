"""The model that a run starts from: known by its config and tokenizer before any weights exist."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from longctx.config.schema import Recipe
from longctx.data.corpus import Corpus
from longctx.data.sources import open_sources
from longctx.data.tokenizer import train_tokenizer
from longctx.errors import LongctxError
from longctx.model import build, frozen, proof, surgery, vocabulary
from longctx.model.language import LanguageModel
from longctx.model.source import load_tokenizer
from longctx.model.spec import ModelSpec, geometry_of
from longctx.rope.geometry import position_settings, window_of, with_positions
from longctx.rope.portable import portable_start
from longctx.store.checkpoint import Checkpoint, Manifest


@dataclass(frozen=True)
class Base:
    recipe: Recipe
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    window: int
    original_window: int
    """Less than `window` if the adopted model is itself a longctx extension."""
    adopted: Checkpoint | None = None
    checked: ModelSpec | None = None

    @classmethod
    def new(cls, recipe: Recipe) -> Self:
        settings = recipe.model
        build.new_config(settings)  # a bad key is refused before any text is read
        if settings.drop_layers or settings.kv_heads or settings.continue_pretraining or settings.base_window:
            raise LongctxError(
                "model.drop_layers, kv_heads, base_window and continue_pretraining need a model to start from: --model."
            )
        if settings.tokenizer:
            tokenizer = load_tokenizer(settings.tokenizer)
        else:
            splits = [source.splits["train"] for source in open_sources(recipe.data) if "train" in source.splits]
            in_turn = itertools.zip_longest(*(split.documents() for split in splits))
            documents = filter(None, itertools.chain.from_iterable(in_turn))
            tokenizer = train_tokenizer(documents, settings.vocab_size)
        config = surgery.reshaped_config(build.new_config(settings, tokenizer), settings)
        window = window_of(config) or settings.window
        return cls(recipe, config, tokenizer, window, window)

    @classmethod
    def adopt(cls, recipe: Recipe, source: str) -> Self:
        checkpoint = Checkpoint.open(source, recipe.model.window)
        config, manifest = surgery.reshaped_config(checkpoint.config, recipe.model), checkpoint.manifest
        tokenizer = load_tokenizer(recipe.model.tokenizer) if recipe.model.tokenizer else checkpoint.tokenizer
        if recipe.model.base_window and manifest.factors:
            raise LongctxError(f"{source} has searched factors already, so give --base-window with its own base.")
        original = window_of(config) or manifest.base_window
        return cls(recipe, config, tokenizer, manifest.window if manifest.factors else original, original, checkpoint)

    @classmethod
    def pretrained(cls, recipe: Recipe, checkpoint: Checkpoint) -> Self:
        """A run's finished first stage. The original model need no longer be at hand."""
        manifest = checkpoint.manifest
        return cls(recipe, checkpoint.config, checkpoint.tokenizer, manifest.window, manifest.base_window, checkpoint)

    def weights(self, dtype: torch.dtype | str = torch.float32) -> PreTrainedModel:
        if self.adopted is None:
            return build.new_model(self.config, self.recipe.seed)
        model = surgery.reshaped(self.adopted.weights(dtype), self.recipe.model)
        may_use_any = self.recipe.model.pretrains or self.recipe.model.tokenizer or self.recipe.finetune.wanted
        if may_use_any or vocabulary.lacks_embeddings(self.tokenizer, self.config, for_any_text=True):
            surgery.grow_embeddings(model, len(self.tokenizer), self.recipe.seed)
        return model

    @property
    def spec(self) -> ModelSpec:
        return self.checked or ModelSpec.of(self.config)

    def load(self) -> LanguageModel:
        """Frozen, and without new tokens. It has this base's window, but an adopted model's own layers and heads."""
        settings, runtime = self.recipe.model, self.recipe.runtime
        if self.adopted is None:
            return LanguageModel(self.weights(), runtime)
        cut = settings.drop_layers or settings.kv_heads
        config = with_positions(self.adopted.config, position_settings(self.config)) if cut else self.config
        return frozen.load(self.adopted.stored, config, runtime)

    def proven(self, model: LanguageModel, targets: Mapping[int, bool]) -> Self:
        """With what the model itself shows. `targets` says of each length whether its factors are to be portable."""
        for target, portable in targets.items():
            model.spec.require_extensible()
            if portable:
                portable_start(model.rotary.geometry, target)
            if reason := proof.unexportable(model, target, portable):
                other = not portable and not proof.unexportable(model, target, True)
                raise LongctxError(
                    f"Stock transformers would not apply {'portable' if portable else 'free'} factors to this "
                    f"{self.config.model_type} model: {reason}." + " It does take YaRN's: add --portable." * other
                )
        if targets and (reason := proof.without_effect(model)):
            raise LongctxError(f"This model cannot be extended: {reason}.")
        return replace(self, checked=replace(self.spec, path=model.spec.path, reason=model.spec.reason))

    def require_embeddings(self, texts: Iterable[Corpus]) -> None:
        """For work on the adopted weights as they are, where no stage adds an embedding."""
        vocabulary.require_embeddings(self.tokenizer, self.config)
        if surplus := vocabulary.surplus(self.tokenizer, self.config):
            for text in texts:
                vocabulary.require_embedding(
                    self.tokenizer, surplus.start, int(text.ids(np.arange(len(text))).max(initial=0))
                )

    @property
    def manifest(self) -> Manifest:
        return self.adopted.manifest if self.adopted else Manifest("pretrain", self.window, self.window)


def check_extension(config: PreTrainedConfig, window: int, target: int) -> None:
    geometry_of(config)
    if (reach := ModelSpec.of(config).reach) and reach < target:
        raise LongctxError(
            f"Every layer of this model has a sliding window of {reach:,} tokens, so no factor can extend its reach. "
            "To remove that window and extend from its length, use --set model.widen_window=true."
        )
    if target <= window:
        raise LongctxError(
            f"The target, {target:,}, is not above the model's window of {window:,}. If the model cannot really use "
            "that much, say what it can with --base-window."
        )

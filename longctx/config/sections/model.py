"""`[model]`: the model that a run starts from."""

from typing import Annotated, Any

from pydantic import Field

from longctx.config.lengths import Length
from longctx.config.sections.base import Fraction, Positive, Settings


class ModelSettings(Settings):
    source: str | None = None
    """A hub id, transformers folder, checkpoint or run folder to start from. Unset builds a new model."""
    type: str = "llama"
    """The transformers model type of a new model."""
    config_file: str | None = None
    """A `config.json` for a new model, in place of `type`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Sizes and other transformers config keys of a new model."""
    window: Length = 2048
    """The window that a new model is pretrained at, and that a model with no window of its own is measured at."""
    base_window: Length | None = None
    """The length that an adopted model can really use, where that is less than its config states."""
    tokenizer: str | None = None
    """A hub id or folder. Unset keeps an adopted model's own, and trains a byte-level BPE for a new model."""
    vocab_size: Annotated[int, Field(ge=260, le=2**22)] = 1024
    """The size of that BPE."""
    imports: tuple[str, ...] = ()
    """Packages to import first because they register model types, such as `fla` for GLA."""
    continue_pretraining: bool = False
    """Train an adopted model by `pretrain.train`, and gate it, instead of only measuring it."""
    drop_layers: Fraction = 0.0
    """The share of an adopted model's layers to remove, evenly spread."""
    kv_heads: Positive | None = None
    """Merge an adopted model's key-value heads down to this many by averaging."""
    widen_window: bool = False
    """Remove the sliding window from a model that has one in every layer, so that it can be extended."""

    @property
    def pretrains(self) -> bool:
        """The first stage trains the model. Otherwise it only measures it."""
        return not self.source or self.continue_pretraining

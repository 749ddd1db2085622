"""A stage's `gate` table."""

from typing import Annotated, Literal

from pydantic import Field

from longctx.config.lengths import MAX_TRIALS, Length
from longctx.config.sections.base import Settings, Share, Weight


class MeasurementSettings(Settings):
    enabled: bool = False
    """Whether the gate includes this measurement."""


class RecallSettings(MeasurementSettings):
    texts: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 4
    """Test texts, each with eight named numbers."""
    min_ratio: Weight = 1.0
    """Right answers at the stage's length, over the base's in its own window."""


class FarLossSettings(MeasurementSettings):
    texts: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 4
    """Test texts. Those that recall also uses are read once for both."""
    max_ratio: Weight = 1.02
    """Perplexity of a text's last tokens after the whole window, over that after only the base's window."""


class DriftSettings(MeasurementSettings):
    length: Length = 1024
    """Tokens in a short input. The base's window is used if that is less."""
    windows: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 2
    """Short inputs of each kind: test text, code and technical prose."""
    max_perplexity_ratio: Weight = 1.03
    """Perplexity on each kind, over the base's."""
    max_chat_kl: Weight = 0.01
    """For a chat model: the mean KL divergence from the base, in nats, on the base's own answers."""


class GateSettings(Settings):
    suite: str = "passkey"
    """A suite's name or file."""
    lengths: tuple[Length, ...] = ()
    """Lengths to test besides the stage's own. Those above it are left out."""
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    """Trials at each length. Unset takes the suite's."""
    min_accuracy: Share | None = None
    """The accuracy needed at each length. Unset takes the suite's."""
    haystack: Literal["filler", "text"] = "filler"
    """The suite's filler sentences, or text from the test split."""
    chat: bool = False
    """Put the prompt in the tokenizer's chat template."""
    recall: RecallSettings = RecallSettings()
    far_loss: FarLossSettings = FarLossSettings()
    drift: DriftSettings = DriftSettings()

"""A stage's `gate` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from longctx.config.lengths import MAX_TRIALS, Length
from longctx.config.sections.base import Settings, Share, Weight


class MeasurementSettings(Settings):
    enabled: bool = False
    """Whether the gate includes this measurement."""


class ContextSettings(MeasurementSettings):
    passages: Annotated[int, Field(ge=2, le=MAX_TRIALS)] = 32
    """Passages of each kind: code, and test text."""
    min_code_share: Weight = 0.7
    """The share of the base's gain that far code should give."""
    min_text_share: Weight = 0.4
    """The same for the test text."""
    margin: Share = 0.15
    """How far a measured share may fall short of those, for the noise of a few dozen passages."""
    max_excess_loss: Weight = 0.1
    """A sequel's loss without its passage, above the base's, in nats. A model that is poor there shows a false gain."""


class QuestionSettings(MeasurementSettings):
    file: str | None = None
    """Your documents, questions and accepted answers. `--questions` sets this and the next, and enables the table."""
    digest: str | None = None
    """The fingerprint of the questions, so that the gate is run again when they change."""
    depths: Annotated[tuple[Share, ...], Field(max_length=20)] = (0.1, 0.4, 0.7)
    """Where a document that fits the base's window is placed in other text. Each depth costs a prefill."""
    chat: bool = True
    """Ask through the tokenizer's chat template, if it has one."""
    min_ratio: Weight = 0.7
    """Right answers, over the base's with each document alone."""

    @model_validator(mode="after")
    def _has_a_file(self) -> Self:
        if self.enabled and not self.file:
            raise ValueError("name the questions with --questions FILE")
        return self


class RecallSettings(MeasurementSettings):
    texts: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 4
    """Sets of facts. Each has a test text of its own, or at long lengths up to four share one."""
    facts: Annotated[int, Field(gt=0, le=32)] = 24
    """Named numbers in each. A base with a small window gets fewer, down to eight."""
    min_ratio: Weight = 1.0
    """Right answers at the stage's length, over the base's in its own window."""
    margin: Share = 0.125
    """The share of all the questions by which the score may fall short of that."""


class FarLossSettings(MeasurementSettings):
    texts: Annotated[int, Field(gt=0, le=MAX_TRIALS)] = 4
    """Two blocks of last tokens are scored for each. With as many as recall has, one prefill serves both."""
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
    deferred: bool = False
    """Go on without this gate, and run it once this is false again. A gate that has run keeps its verdict."""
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
    whole_trials: bool = False
    """Give every trial a prefill of its own. Otherwise all but one of the long trials are spliced into that one's."""
    mixed_from: Length = 65_536
    """From this length on, the gain, recall, far-token loss and any suite in `text` share one mixed haystack."""
    context: ContextSettings = ContextSettings()
    questions: QuestionSettings = QuestionSettings()
    recall: RecallSettings = RecallSettings()
    far_loss: FarLossSettings = FarLossSettings()
    drift: DriftSettings = DriftSettings()

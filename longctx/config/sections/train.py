"""A stage's `train` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from longctx.config.lengths import Count, Length
from longctx.config.sections.base import Fraction, Positive, Share, Weight, Whole
from longctx.config.sections.distil import DistilSettings
from longctx.config.sections.windows import WindowSettings

USUAL_STEPS = 400


_NEXT_TOKEN_ONLY = (
    "lengths", "short_share", "needle_share", "short_needle_share", "answer_weight", "repeat_share", "repeat_steps",
    "overlap", "isolate_documents", "carry_windows", "betas", "weight_decay", "label_smoothing", "entropy_weight",
    "lora_rank", "lora_alpha", "freeze_layers", "freeze_embeddings", "skip_layout", "skip_chunks", "epochs",
)  # fmt: skip


class TrainSettings(WindowSettings):
    objective: Literal["next_token", "distil"] = "next_token"
    """`distil` learns from the base model and from recall drills. Its own keys are in the `distil` table."""
    steps: Positive | None = None
    """The budget in optimizer steps. Give one of `steps`, `tokens` and `epochs`; with none it is 400 steps."""
    tokens: Count | None = None
    """The budget in tokens."""
    epochs: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """The budget in passes over the training split."""
    batch_rows: Annotated[int, Field(gt=0, le=2**16, strict=True)] = 8
    """Windows a step, over all processes. One long window's place is filled by several shorter ones."""
    lengths: tuple[Length, ...] = ()
    """Lengths of short windows, one drawn each step. Empty is the base's window."""
    short_share: Share = 0.0
    """The share of a long stage's batch given to short windows."""
    full_span_share: Share = 0.5
    """The share of skip windows that span the whole target; the rest span a log-uniform length."""
    needle_share: Share = 0.0
    """The share of long windows, or in pretraining of all windows, with a planted passkey and its question."""
    short_needle_share: Share = 0.0
    """The same for the short windows of a long stage."""
    answer_weight: Weight = 10.0
    """The loss weight of a passkey answer's tokens."""
    repeat_share: Share = 0.0
    """The share of short windows that repeat a random pattern, which teaches a new model to copy."""
    repeat_steps: Whole = 0
    """The first steps of the budget train on such patterns alone."""
    overlap: Whole = 0
    """Tokens shared by consecutive training windows."""
    isolate_documents: bool = False
    """Documents joined in one window do not attend to each other."""
    carry_windows: Positive = 1
    """A recurrent model carries its state, without gradients, across this many consecutive windows."""
    lr: Annotated[float, Field(gt=0)] = 2e-5
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "constant", "cosine_restarts", "wsd"] = "cosine"
    """The shape after warm-up. `wsd` is warmup-stable-decay."""
    warmup_steps: Whole = 20
    """Steps of linear warm-up."""
    min_lr_share: Share = 0.1
    """The floor that a schedule decays to, as a share of `lr`."""
    cycles: Positive = 2
    """The cycles of `cosine_restarts`."""
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The last share of `wsd`, in which it decays."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's betas."""
    weight_decay: Weight = 0.0
    """AdamW's decay. Norms and biases get none."""
    clip: Annotated[float, Field(gt=0)] | None = 1.0
    """The largest gradient norm."""
    label_smoothing: Fraction = 0.0
    """Label smoothing. Reported perplexity never includes it."""
    entropy_weight: float = 0.0
    """Subtracts this times the prediction's entropy from the loss. Reported perplexity never includes it."""
    lora_rank: Positive | None = None
    """Train LoRA adapters of this rank, merged into the checkpoint. Needs the `peft` extra."""
    lora_alpha: Annotated[float, Field(gt=0)] = 16.0
    """LoRA's alpha."""
    freeze_layers: Whole = 0
    """Freeze this many of the lowest layers."""
    freeze_embeddings: bool = False
    """Freeze the input embeddings and the output head."""
    validate_every: Positive = 100
    """Steps between validations. The last step is validated too."""
    validation_rows: Positive = 8
    """Held-out text windows in a validation, and as many passkey windows where training has them."""
    patience: Positive | None = None
    """Stop after this many validations without a lower loss."""
    weights: Literal["final", "best"] = "final"
    """The weights that go into the checkpoint: the last step's, or those of the lowest validation loss."""
    distil: DistilSettings = DistilSettings()

    @property
    def plants_needles(self) -> bool:
        return bool(self.needle_share or self.short_needle_share)

    def row_tokens(self, base_window: int, target: int | None) -> int:
        """The longest row of next-token training."""
        short = max(self.lengths or (base_window,)) * self.carry_windows
        return max(self.real_tokens(target), short if self.short_share else 0) if target else short

    def step_count(self, row_tokens: int, epoch_tokens: int = 0) -> float:
        """The steps of the budget, in whichever unit it is given."""
        tokens = self.tokens or (self.epochs or 0) * epoch_tokens
        return tokens / (row_tokens * self.batch_rows) if tokens else self.steps or USUAL_STEPS

    def ignores(self, key: str) -> bool:
        return key in _NEXT_TOKEN_ONLY if self.objective == "distil" else key.startswith("distil.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(budget is not None for budget in (self.steps, self.tokens, self.epochs)) > 1:
            raise ValueError("give only one of steps, tokens and epochs")
        if self.lengths and self.overlap >= max(self.lengths):
            raise ValueError(f"overlap ({self.overlap}) must be shorter than the window ({max(self.lengths)})")
        return self

"""Every recipe key. docs/settings.md is generated from the descriptions here."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from longctx.config.lengths import MAX_TRIALS, Count, Length, Target, parse_length

Positive = Annotated[int, Field(gt=0, strict=True)]
Whole = Annotated[int, Field(ge=0, strict=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]
USUAL_STEPS = 400
WindowKind = Literal["full", "weighted", "plain"]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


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
    tokenizer: str | None = None
    """A hub id or folder. Unset keeps an adopted model's own, and trains a byte-level BPE for a new model."""
    vocab_size: Annotated[int, Field(ge=260)] = 1024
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


class DataSettings(Settings):
    source: str = "builtin"
    """A file, a folder, a hub data set, `pg19` or `builtin`."""
    subset: str | None = None
    """A hub data set's configuration."""
    split: str | None = None
    """Read only this split of a hub data set, and hold documents out of it."""
    column: str = "text"
    """The column that holds each document."""
    encoding: str = "utf-8"
    """The encoding of text, JSON and CSV files."""
    validation_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """The share of tokens held out, by document, for each of validation and test where the source has none."""
    train_tokens: Count = 200_000_000
    """Stop reading the training split after this many tokens."""
    eval_tokens: Count = 20_000_000
    """The same for each of the validation and test splits."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding; try utf-8, latin-1, cp1252 or utf-16") from None


class RuntimeSettings(Settings):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32. Training keeps fp32 master weights; fp16 adds a scaler."""
    attention: Literal["auto", "sdpa", "flash"] = "auto"
    """`auto` takes flash-attn where it imports and the device is CUDA, else SDPA."""
    compile: bool = False
    """Run each layer through `torch.compile` in training."""
    checkpointing: bool | None = None
    """Recompute each layer in the backward pass. Unset does so when activations would pass a tenth of memory."""
    offload_activations: bool = False
    """Keep the checkpointed layer inputs in host memory. Needs a GPU."""
    offload_cache: bool = False
    """Keep the key-value cache of all but the running layer in host memory. Needs a GPU."""
    mlp_tile: Count | None = None
    """Run each MLP on this many tokens at a time in the backward pass."""
    prefill_chunk: Count = 4096
    """Tokens that go through a layer at a time in evaluation."""
    micro_batch_tokens: Count = 4096
    """Rows are stacked up to this many tokens a pass; the rest of a step is accumulated."""
    workers: Whole = 0
    """Loader processes that prepare training batches."""
    pin_memory: bool = False
    """Pin batches for faster copies. Needs a GPU."""
    save_every_seconds: Weight = 30.0
    """The time between snapshots of a search, a training run or a gate."""
    save_every_steps: Positive | None = None
    """Also take a snapshot at every multiple of this many steps."""
    keep_snapshots: Annotated[int, Field(ge=2)] = 2
    """Snapshots kept for each phase, besides the best. Two let a damaged one fall back."""


class LoggingSettings(Settings):
    trackers: tuple[str, ...] = ()
    """Accelerate trackers that mirror `metrics.jsonl`: `wandb`, `tensorboard`, `swanlab` and others."""
    project: str = "longctx"
    """The trackers' project."""
    entity: str | None = None
    """The wandb entity or SwanLab workspace."""
    run_name: str | None = None
    """The trackers' run name, to which the stage is added. Unset is the run folder's name."""
    upload_checkpoint: bool = False
    """Upload the last stage's checkpoint to wandb as an artifact."""

    @model_validator(mode="after")
    def _upload_needs_wandb(self) -> Self:
        if self.upload_checkpoint and "wandb" not in self.trackers:
            raise ValueError("upload_checkpoint needs wandb among the trackers")
        return self


class WindowSettings(Settings):
    window: WindowKind = "full"
    """Long windows are `full`, or fewer tokens spread over the target by `weighted` or `plain` skips."""
    skip_tokens: Length = 512
    """Real tokens in a skip window."""
    skip_chunks: Annotated[int, Field(ge=2)] = 4
    """The pieces that a skip window is cut into."""
    skip_layout: Literal["even", "tail"] = "even"
    """`even` pieces are all scored. With `tail`, half the tokens are one last piece, and only its end is scored."""

    def real_tokens(self, span: int) -> int:
        return span if self.window == "full" else min(span, self.skip_tokens)

    def kind(self, span: int) -> WindowKind:
        """A skip window with room for the whole span skips nothing."""
        return self.window if self.real_tokens(span) < span else "full"


class TrainSettings(WindowSettings):
    steps: Positive | None = None
    """The budget in optimizer steps. Give one of `steps`, `tokens` and `epochs`; with none it is 400 steps."""
    tokens: Count | None = None
    """The budget in tokens."""
    epochs: Annotated[float, Field(gt=0)] | None = None
    """The budget in passes over the training split."""
    batch_rows: Positive = 8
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(budget is not None for budget in (self.steps, self.tokens, self.epochs)) > 1:
            raise ValueError("give only one of steps, tokens and epochs")
        if self.lengths and self.overlap >= max(self.lengths):
            raise ValueError(f"overlap ({self.overlap}) must be shorter than the window ({max(self.lengths)})")
        return self


class SearchSettings(WindowSettings):
    strategy: Literal["memetic", "genetic"] = "memetic"
    """`genetic` is LongRoPE as published. `memetic` adds gradient steps, racing and early stopping."""
    fitness: Literal["perplexity", "needle", "both"] = "perplexity"
    """The loss on text, on a planted passkey's answer, or both."""
    needle_weight: Weight = 1.0
    """The weight of the answer's loss under `both`."""
    windows: Positive = 5
    """Windows that score a `genetic` candidate, or the survivors of a `memetic` race."""
    rows: Positive = 1
    """Sequences in each fitted window."""
    positions: Positive | None = None
    """Score this many evenly spread tokens of a fitted window. Unset scores them all."""
    generations: Whole = 40
    """The most generations after the first population."""
    population: Annotated[int, Field(ge=3)] = 64
    """The first `genetic` population."""
    parents: Annotated[int, Field(ge=2)] | None = None
    """Candidates that survive a generation. Unset is 32 for `genetic` and 4 for `memetic`."""
    mutations: Whole | None = None
    """Children by mutation in a generation. Unset is 16 or 2."""
    crossovers: Whole | None = None
    """Children by crossover in a generation. Unset is 16 or 1."""
    mutation_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The chance that a gene mutates."""
    elites: Positive = 1
    """`memetic` candidates that take gradient steps in a generation."""
    gradient_steps: Whole = 10
    """Steps that each of them takes. With 0 the search is evolution alone."""
    step_size: Annotated[float, Field(gt=0)] = 0.1
    """The first step's size in log-factor."""
    calm_above: Annotated[float, Field(ge=1)] | None = None
    """A pair whose gradient is over this many times the median pair's takes steps that are shorter in proportion."""
    cover_slow_pairs: bool = False
    """Keep a `memetic` factor at the target's ratio or above if its pair makes under one turn in the base's window."""
    polish_steps: Whole | None = None
    """`memetic` steps at true length after a search on skips. Unset takes up to 30 within `minutes`, else none."""
    racing: bool = True
    """Drop the worse half of the `memetic` candidates each time the windows seen double."""
    patience: Positive = 3
    """`memetic` stops after this many generations without a better validation loss."""
    attention_scale: Annotated[float, Field(gt=0)] | None = None
    """Fix the attention scale. Unset, `memetic` searches it and `genetic` takes the published formula."""
    minutes: Annotated[float, Field(gt=0)] | None = None
    """A budget for all scoring, the final comparison included."""
    init_factors: str | None = None
    """One more seed: a one-column CSV, a `longrope` config, or a search's `best-factors.json`."""
    confirm: bool = True
    """Choose and report on true-length windows where the held-out text fills them."""
    select_windows: Positive = 2
    """Validation windows, never fitted, on which the winner is chosen."""
    report_windows: Whole = 3
    """Test windows on which the winner and the closed forms are reported."""
    confirm_positions: Positive = 2048
    """Tokens scored in each of those windows."""

    @property
    def brood(self) -> tuple[int, int, int]:
        """Parents, mutations and crossovers. Gradient steps need far fewer than the published search."""
        given = (self.parents, self.mutations, self.crossovers)
        usual = (32, 16, 16) if self.strategy == "genetic" else (4, 2, 1)
        parents, mutations, crossovers = (u if g is None else g for g, u in zip(given, usual, strict=True))
        return parents, mutations, crossovers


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


class PretrainSettings(Settings):
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()


class Extension(Settings):
    finetune: bool = True
    """Fine-tune under the searched factors."""
    search: SearchSettings = SearchSettings()
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()


class ExtendSettings(Extension):
    targets: tuple[Target, ...] = ()
    """The ladder: lengths, or multiples of the base's window such as `"4x"`."""
    at: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Keys that differ for one target, such as `extend.at.256000.train.steps`."""

    @field_validator("at")
    @classmethod
    def _exact_lengths(cls, at: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {str(parse_length(target)): keys for target, keys in at.items()}


class RecoverSettings(Settings):
    enabled: bool = True
    """Whether `longctx run` includes the stage."""
    max_perplexity_ratio: Annotated[float, Field(gt=0)] = 1.02
    """The gate: short-input perplexity under the long factors, over the base's."""
    perplexity_windows: Positive = 64
    """Test windows, of the base's length, that measure it."""
    train: TrainSettings = TrainSettings()
    search: SearchSettings = SearchSettings()
    gate: GateSettings = GateSettings()


class FinetuneSettings(Settings):
    data: str | None = None
    """Chat data: a file, folder or hub data set. Setting it adds the stage to `longctx run`."""
    column: str = "messages"
    """The column with each conversation's list of `role` and `content`."""
    chat_template: str | None = None
    """A Jinja file, for a tokenizer that has no chat template."""
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()


class Recipe(Settings):
    description: str = ""
    """One line for `longctx recipes list`."""
    seed: Whole = 0
    """Seeds the weights, the data order, the search and the gates."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    logging: LoggingSettings = LoggingSettings()
    pretrain: PretrainSettings = PretrainSettings()
    extend: ExtendSettings = ExtendSettings()
    recover: RecoverSettings = RecoverSettings()
    finetune: FinetuneSettings = FinetuneSettings()

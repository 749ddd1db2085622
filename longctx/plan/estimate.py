"""Each stage's memory, disk and time from the model's config alone, and what would make it fit."""

import functools
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from longctx.config import recipes, tables
from longctx.config.schema import Recipe
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.stage import PRETRAIN, Stage
from longctx.errors import LongctxError, is_out_of_memory
from longctx.plan.budget import distils
from longctx.plan.costs import Costs
from longctx.plan.memory import Hardware, MemoryModel, PhaseEstimate
from longctx.plan.pace import Pace, kernel_flops
from longctx.runtime import console, devices
from longctx.runtime.devices import GIB

_SURELY_TOO_LARGE = 1.2
_HOPELESS = 4
_WORTH_SAYING_MINUTES = 10
_WORTH_TIMING_SECONDS = 60
_SHORTER_RUN = "A shorter --target, fewer steps or a GPU"


def _duration(minutes: float, shorter: str) -> str:
    if minutes < 120:
        return f"{minutes:.0f} minute" + "s" * (round(minutes) != 1)
    length = f"{minutes / 60:.0f} hours" if minutes < 48 * 60 else f"{minutes / 60 / 24:,.0f} days"
    return f"{length}. {shorter} would shorten it"


@dataclass(frozen=True)
class Plan:
    """An estimate for one device. Memory is in GiB."""

    memory_gib: float
    phases: list[tuple[str, PhaseEstimate]]
    advice: list[str] = field(default_factory=list)
    savings: list[str] = field(default_factory=list)
    """Every `--set` that would lower the peak."""
    host_gib: float = 0
    disk_gib: float = 0
    """The run folder, with its snapshots. An export and the tokenized text come on top."""
    minutes: float = 0
    chosen: dict[str, Any] = field(default_factory=dict)
    """The settings by which the `distil` recipe fits itself to the device."""
    notes: list[str] = field(default_factory=list)
    recipe: str = ""
    steps: dict[str, int | None] = field(default_factory=dict)
    """The steps of each stage that trains. None is a budget in tokens or epochs."""
    export_host_gib: float = 0
    export_disk_gib: float = 0

    @property
    def peak_gib(self) -> float:
        return max(phase.peak for _, phase in self.phases) / GIB

    @property
    def fits(self) -> bool:
        return self.peak_gib <= self.memory_gib

    def to_dict(self) -> dict[str, Any]:
        rows: list[dict[str, Any]] = [
            {"stage": stage, "phase": phase.name, "peak_gib": round(phase.peak / GIB, 3), "flops": phase.flops}
            | {"parts": {part: round(size / GIB, 3) for part, size in phase.parts.items()}}
            for stage, phase in self.phases
        ]
        worst = max(rows, key=lambda row: row["peak_gib"])
        summary = {"fits": self.fits, "peak_gib": worst["peak_gib"], "parts": worst["parts"], "advice": self.advice}
        sizes = ("host_gib", "disk_gib", "export_host_gib", "export_disk_gib", "minutes")
        summary |= {name: round(getattr(self, name), 3) for name in sizes}
        summary |= {"chosen": self.chosen, "notes": self.notes, "recipe": self.recipe, "steps": self.steps}
        return summary | {"memory_gib": round(self.memory_gib, 2), "estimate": True, "stages": rows}

    def describe(self, time: bool = True) -> str:
        """Without `time` it leaves out the operations too: a budget has yet to set the steps that they depend on."""
        parts = list(self.phases[0][1].parts)
        header = "".join(f"{name:>{len(name) + 2}}" for name in [*parts, "  peak", *["      TFLOP"] * time])
        lines = [f"Recipe: {self.recipe}"] * bool(self.recipe) + [f"{'Estimate, GiB':<23}{header}"]
        adopted = any(phase.name == "save" for _, phase in self.phases)
        for stage, phase in self.phases:
            stage = "base" if adopted and stage == PRETRAIN.name else stage
            cells = "".join(f"{phase.parts[name] / GIB:>{len(name) + 2}.2f}" for name in parts)
            work = f" {phase.flops / 1e12:>12,.1f}" * time
            lines.append(f"{stage + ' ' + phase.name:<23}{cells}{phase.peak / GIB:>8.2f}{work}")
        verb = "fits" if self.fits else "does not fit"
        lines.append(f"An estimated peak of {self.peak_gib:.1f} GiB {verb} in {self.memory_gib:.1f} GiB.")
        lines.append(
            f"It takes about {self.host_gib:.1f} GiB of host memory and {self.disk_gib:.1f} GiB of disk, "
            f"and an export then {self.export_host_gib:.1f} and {self.export_disk_gib:.1f}."
        )
        lines += [f"It takes about {_duration(self.minutes, _SHORTER_RUN)}."] * time
        lines += [f"Steps: {', '.join(f'{stage} {count}' for stage, count in self.steps.items())}."] * any(
            self.steps.values()
        )
        return "\n".join([*lines, *self.notes, *self.advice])


def _operations(recipe: Recipe, model: MemoryModel, window: int) -> Pace:
    return Pace.in_operations(model.shape, model.inner_parameters, window, recipe.extend.train)


def _seconds(recipe: Recipe, model: MemoryModel, window: int) -> Pace:
    """A long prefill on a CPU is nearly all the attention kernel, whose speed a matrix product does not predict."""
    operations, hardware = _operations(recipe, model, window), model.hardware
    pace = operations.at_rate(hardware.flops * hardware.shards)
    is_long = not hardware.gpu and pace.per_pair * window**2 > _WORTH_TIMING_SECONDS
    if is_long and (rate := kernel_flops(model.runtime)):
        return replace(pace, per_pair=operations.per_pair / rate / hardware.shards)
    return pace


def assumed_pace(recipe: Recipe, config: PreTrainedConfig, window: int, hardware: Hardware) -> Pace:
    return _seconds(recipe, MemoryModel.of(config, recipe.runtime, hardware), window)


def _phases(
    recipe: Recipe, model: MemoryModel, stages: Sequence[Stage], window: int, trained: Collection[Stage]
) -> Iterator[tuple[str, PhaseEstimate]]:
    base_window = model.base_window(recipe.model.window)
    costs = Costs(_operations(recipe, model, window), base_window)
    times = Costs(_seconds(recipe, model, window), base_window)
    for stage in stages:
        first, settings = stage == PRETRAIN, stage.settings(recipe)
        length, span = stage.target or (base_window if first else window), stage.target or base_window
        left = stage not in trained
        if "search" in stage.phases and getattr(settings, "short_set", True):
            phase = model.search(settings.search, span)
            if settings.search.adaptation_steps:
                phase = replace(model.training(settings.train, base_window, span), name=phase.name, disk=0)
            yield stage.name, replace(phase, flops=left * costs.search(settings.search, span, settings.train))
        if first and not recipe.model.pretrains:
            yield stage.name, model.rewriting()
        if stage.trains(recipe):
            train, target, epoch = settings.train, None if first else length, recipe.data.train_tokens
            row = 3 * train.skip_tokens if distils(stage, recipe) else train.row_tokens(base_window, target)
            flops = left * costs.training(train, train.step_count(row, epoch), target)
            yield stage.name, replace(model.training(train, base_window, target, epoch), flops=flops)
        if not settings.gate.deferred:
            flops, seconds = (each.gate(settings.gate, length) for each in (costs, times))
            yield stage.name, replace(model.gate(length), flops=flops, seconds=seconds)


def _plan(recipe: Recipe, model: MemoryModel, stages: Sequence[Stage], window: int, trained: Collection[Stage]) -> Plan:
    model = replace(model, runtime=recipe.runtime)
    hardware, phases = model.hardware, list(_phases(recipe, model, stages, window, trained))
    sizes: list[float] = [model.stored_bytes]
    for stage in stages:
        sizes.append(model.trained_bytes(stage.settings(recipe).train) if stage.trains(recipe) else sizes[-1])
    disk = sum(sizes[1:]) + sum(phase.disk for _, phase in phases)
    host = max(model.rewriting().host, *(phase.host if hardware.gpu else phase.peak for _, phase in phases))
    minutes = sum(phase.seconds or phase.flops / hardware.flops / hardware.shards for _, phase in phases) / 60
    plan = Plan(hardware.memory / GIB, phases, host_gib=host / GIB, disk_gib=disk / GIB, minutes=minutes)
    exported = max(sizes[-1], model.stored_bytes)
    plan = replace(plan, export_host_gib=model.exporting(exported) / GIB, export_disk_gib=exported / GIB)
    if not _distils(recipe, stages):
        return plan
    note = f"distil trains {model.adapter_parameters():,} parameters that mix each head's queries and keys"
    return replace(plan, notes=[f"{note}. The frozen weights are held in {model.held_as}, and are the teacher too."])


def _distils(recipe: Recipe, stages: Sequence[Stage]) -> bool:
    return any(distils(stage, recipe) for stage in stages)


def _remedies(recipe: Recipe, stages: Sequence[Stage], hardware: Hardware) -> list[dict[str, Any]]:
    """Those that leave the result as it is come first."""
    kinds = list(dict.fromkeys(stage.kind for stage in stages))
    offloads = [{"runtime.offload_cache": True}, {"runtime.offload_activations": True}] if hardware.gpu else []
    if _distils(recipe, stages):
        distilling = [stage.kind for stage in stages if stage.settings(recipe).train.objective == "distil"]
        fewer = {"text_rows": 8, "drill_rows": 3, "round_steps": 25}
        return [
            {"runtime.checkpointing": True},
            *offloads[:1],
            {f"{kind}.train.distil.{key}": value for kind in distilling for key, value in fewer.items()},
            {"runtime.frozen_weights": "bf16"},
            {"runtime.frozen_weights": "4bit"},
        ]
    return [
        {"runtime.checkpointing": True},
        {"runtime.micro_batch_tokens": 512},
        {"runtime.mlp_tile": 4096},
        *offloads,
        {f"{kind}.train.lora_rank": 16 for kind in kinds if kind != "pretrain"},
        {f"{kind}.train.window": "weighted" for kind in kinds if kind != "pretrain"}
        | {"extend.search.window": "weighted"},
    ]


def _flags(changes: Sequence[dict[str, Any]]) -> list[str]:
    return [f"--set {key}={str(value).lower()}" for change in changes for key, value in change.items()]


def estimate(
    recipe: Recipe,
    config: PreTrainedConfig,
    stages: Sequence[Stage],
    window: int,
    hardware: Hardware | None = None,
    fixed: Collection[str] = (),
    trained: Collection[Stage] = (),
) -> Plan:
    """The `fixed` keys are the user's own, and are never changed. Of a `trained` stage, only the gate takes time."""
    hardware = hardware or Hardware.here(recipe.runtime)
    model = MemoryModel.of(config, recipe.runtime, hardware)

    def under(changes: Sequence[dict[str, Any]]) -> Plan:
        table = functools.reduce(recipes.apply_overrides, changes, recipe.model_dump(exclude_unset=True))
        return _plan(tables.validate(Recipe, table, "Recipe"), model, stages, window, trained)

    def total(plan: Plan) -> float:
        return sum(phase.peak for _, phase in plan.phases)

    plan, remedies = under([]), _remedies(recipe, stages, hardware)
    remedies = [change for change in remedies if not set(change) & set(fixed)]
    plan = replace(plan, savings=_flags([change for change in remedies if total(under([change])) < total(plan)]))
    if plan.fits:
        return plan
    if not (best := under(remedies)).fits:
        more = "more devices under FSDP2 (see launch/), a larger one" if hardware.gpu else "more memory"
        advice = f"No settings make it fit: the estimate stays at {best.peak_gib:.1f} GiB. "
        advice += f"It needs {more} or a shorter target."
        return replace(plan, advice=[advice])
    for change in reversed(remedies.copy()):  # drop each that is not needed, the most intrusive first
        if under([other for other in remedies if other is not change]).fits:
            remedies.remove(change)
    if _distils(recipe, stages):
        plan = under(remedies)
        chosen = {key: value for change in remedies for key, value in change.items()}
        return replace(plan, chosen=chosen, notes=[*plan.notes, f"To fit, it takes: {' '.join(_flags([chosen]))}"])
    advice = f"By the same estimate it fits, at {under(remedies).peak_gib:.1f} GiB, with: {' '.join(_flags(remedies))}"
    return replace(plan, advice=[advice])


@contextmanager
def advising(plan: Plan) -> Iterator[None]:
    """End an out-of-memory error with the plan's advice."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = plan.advice or [
            f"These lower it: {' '.join(plan.savings)}" if plan.savings else "Try a shorter target."
        ]
        raise LongctxError(
            f"Out of memory; the estimated peak was {plan.peak_gib:.1f} of {plan.memory_gib:.1f} GiB. The last "
            f"snapshot is intact, and runtime settings may change on a resume. {' '.join(advice)}"
        ) from error


def refuse_hopeless(plan: Plan) -> None:
    """An estimate can be off, but not by this much."""
    if plan.peak_gib > _HOPELESS * plan.memory_gib:
        raise LongctxError(
            f"This needs about {plan.peak_gib:,.0f} GiB, over the limit of {_HOPELESS} times the {plan.memory_gib:.0f} "
            f"that there are. {' '.join(plan.advice)}"
        )


def refuse_unfit(plan: Plan, folder: Path) -> None:
    place = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    needs = {
        "of memory on the device": (plan.peak_gib, plan.memory_gib),
        "of host memory": (plan.host_gib, devices.host_memory() / GIB),
        f"of disk in {place}": (plan.disk_gib, shutil.disk_usage(place).free / GIB),
    }
    for what, (needed, there) in needs.items():
        if needed > there:
            raise LongctxError(
                f"This needs about {needed:,.1f} GiB {what}, and there are {there:,.1f}. {' '.join(plan.advice)} "
                "To start anyway: --set runtime.ignore_plan=true"
            )


def check_evaluation(
    config: PreTrainedConfig,
    runtime: RuntimeSettings,
    length: int,
    work: Callable[[Costs], float],
    decoding: bool = True,
) -> None:
    """Refuse one far beyond the device, which a CPU would kill without a word. Say how long a long one takes."""
    model = MemoryModel.of(config, runtime, hardware := Hardware.here(runtime))
    peak, memory = (model.gate(length) if decoding else model.scoring(length)).peak, hardware.memory
    if peak > _SURELY_TOO_LARGE * memory:
        advice = "a shorter length" + (", or --set runtime.offload_cache=true" if decoding and devices.on_gpu() else "")
        raise LongctxError(
            f"{length:,} tokens need about {peak / GIB:.0f} GiB, and there are {memory / GIB:.0f}. Try {advice}."
        )
    costs = Costs(
        _seconds(Recipe(), replace(model, hardware=replace(hardware, shards=1)), length), model.base_window(length)
    )
    if (minutes := work(costs) / 60) >= _WORTH_SAYING_MINUTES:
        console.say(f"It takes about {_duration(minutes, 'A shorter length, fewer trials or a GPU')}.")

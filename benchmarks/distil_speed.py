"""The `distil` half of train.py: longctx's steps beside the same samples in stock transformers.

Both score the same queries of the same rows, and train queries and keys. Stock transformers has no way to replay a
cached row, so it runs a pass for each sample. longctx's time includes each step's share of a round's recording.
"""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import print_table
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

import longctx
from longctx.batch import SHARED
from longctx.config.stage import Stage
from longctx.data.splits import Splits
from longctx.distil.objective import Round, Samples
from longctx.distil.positions import PositionMap
from longctx.distil.samples import AttentionSample
from longctx.model.spec import geometry_of
from longctx.phases import distilling
from longctx.phases.context import StageContext
from longctx.rope.baselines import smooth_ramp
from longctx.rope.geometry import scaled_config
from longctx.runtime import devices


def stock_inputs(ids: Tensor, sample: AttentionSample, placed: PositionMap) -> dict:
    index, documents = torch.arange(len(ids)), sample.documents[: len(ids)]
    visible = (index <= index[:, None]) & ((documents == documents[:, None]) | (documents == SHARED))
    mask = torch.where(visible, placed.log_weights[: len(ids)], -torch.inf)[None, None]
    inputs = {"input_ids": ids[None], "position_ids": placed.positions[None, : len(ids)], "attention_mask": mask}
    return {name: tensor.to(devices.device()) for name, tensor in inputs.items()}


def stock_transfer(student: PreTrainedModel, teacher: PreTrainedModel, ids: Tensor, sample: AttentionSample) -> None:
    seen = []
    hooks = [
        layer.self_attn.register_forward_hook(
            lambda _, __, named, out: seen.append((named["hidden_states"], out[0])), with_kwargs=True
        )
        for layer in teacher.model.layers
    ]
    with torch.no_grad():
        teacher.model(**stock_inputs(ids, sample, sample.teacher), use_cache=False)
    for hook in hooks:
        hook.remove()
    inputs = stock_inputs(ids, sample, sample.student)
    angles = student.model.rotary_emb(seen[0][0], inputs["position_ids"])
    for layer, (given, expected) in zip(student.model.layers, seen, strict=True):
        output = layer.self_attn(given, position_embeddings=angles, attention_mask=inputs["attention_mask"])[0]
        (output - expected)[0, sample.queries].square().mean().backward()


def stock_prediction(student: PreTrainedModel, ids: Tensor, sample: AttentionSample, scored: Tensor) -> None:
    logits = student(**stock_inputs(ids, sample, sample.student), logits_to_keep=scored, use_cache=False).logits
    F.cross_entropy(logits[0], ids.roll(-1)[scored].to(logits.device)).backward()


def stock_step(student: PreTrainedModel, teacher: PreTrainedModel, samples: Samples, rows: Round) -> None:
    cached = torch.cat([each.row.batch.ids[0] for each in rows.cache.rows])
    for sample, _ in samples.transfers:
        stock_transfer(student, teacher, cached[sample.slots], sample)
    stock_prediction(student, cached[samples.sequel.slots], samples.sequel, samples.sequel.queries)
    for row, sample in samples.drills:
        stock_prediction(student, row.ids[0], sample, row.answer[0].nonzero()[:, 0] - 1)


def distil_table(name: str, steps: int) -> None:
    recipe, base = longctx.load_recipe("distil", {"data.source": "builtin"}), longctx.Checkpoint.open(name)
    window, runtime, own = base.manifest.window, recipe.runtime, recipe.extend.train.distil
    factors = smooth_ramp(geometry_of(base.config), 4 * window)
    ctx = StageContext(Stage("extend", 4 * window), Path(), recipe, Splits(recipe.data, base.tokenizer))
    data = distilling.data_for(ctx, window, 4 * window)
    objective = distilling.objective_for(base.load(runtime), factors, data, data)
    rows = objective.record(data, range(2), range(1))

    scaled = scaled_config(base.config, 4 * window, factors)
    student = AutoModelForCausalLM.from_pretrained(name, config=scaled, dtype=torch.float32).to(devices.device())
    teacher = base.weights(torch.float32).to(devices.device())
    for key, parameter in student.named_parameters():
        parameter.requires_grad_("q_proj" in key or "k_proj" in key)
    optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-5, fused=True)
    started = time.perf_counter()
    for step in range(steps):
        stock_step(student, teacher, objective.samples(rows, step, step % own.drill_every == 0), rows)
        optimizer.step()
        optimizer.zero_grad()
    theirs = (time.perf_counter() - started) / steps

    devices.keep_freed_memory()  # it lasts for the process, so stock transformers went first
    optimizer, started = objective.optimizer(), time.perf_counter()
    rows = objective.record(data, range(2), range(1))
    recording = (time.perf_counter() - started) / 3 * (own.text_rows + own.drill_rows) / own.round_steps
    started = time.perf_counter()
    for step in range(steps):
        objective.step_losses(rows, step, 1, step % own.drill_every == 0)
        optimizer.step()
        optimizer.zero_grad()
    ours = (time.perf_counter() - started) / steps + recording
    row = (f"{name}, {devices.precision(runtime)}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}")
    print_table(["Distillation", "longctx, seconds a step", "Stock transformers", "Ratio"], [row])

"""The `distil` half of train.py: longctx's steps beside the same losses, on the same rows, in stock transformers."""

import time
from pathlib import Path

import torch
from common import print_table
from transformers import AutoModelForCausalLM, PreTrainedModel

import longctx
from longctx.batch import SHARED, Batch
from longctx.config.stage import Stage
from longctx.data.lessons import Lessons
from longctx.data.splits import Splits
from longctx.model.attention import Crowding
from longctx.model.spec import geometry_of
from longctx.phases import distilling
from longctx.phases.workspace import Workspace
from longctx.rope.baselines import smooth_ramp
from longctx.rope.geometry import scaled_config
from longctx.runtime import devices
from longctx.train.distil import REPLAY_LAG, record


def dense_mask(batch: Batch) -> torch.Tensor:
    index, documents = torch.arange(batch.length), batch.documents[0]
    visible = (index <= index[:, None]) & ((documents == documents[:, None]) | (documents == SHARED))
    crowding = Crowding.of(batch)
    bias = crowding.bias(torch.tensor(0), index[:, None], index) if crowding else torch.zeros(())
    return torch.where(visible, bias, -torch.inf)[None, None].to(devices.device())


def stock_inputs(batch: Batch) -> dict:
    on_device = batch.to(devices.device())
    return {"input_ids": on_device.ids, "position_ids": on_device.positions, "attention_mask": dense_mask(batch)}


def stock_step(student: PreTrainedModel, teacher: PreTrainedModel, lessons: Lessons, step: int) -> None:
    """A Llama's queries and keys train directly, in fp32. The teacher runs for every row, without its head."""
    for number in range(step, step - REPLAY_LAG * lessons.settings.distil.replays - 1, -REPLAY_LAG):
        lesson, seen = lessons.lesson(number), []
        hooks = [
            layer.self_attn.register_forward_hook(
                lambda _, __, named, out, seen=seen: seen.append((named["hidden_states"], out[0])), with_kwargs=True
            )
            for layer in teacher.model.layers
        ]
        with torch.no_grad():
            streams = teacher.model(**stock_inputs(lesson.teacher), use_cache=False, output_hidden_states=True)
        for hook in hooks:
            hook.remove()
        inputs, loss = stock_inputs(lesson.student), 0
        angles = student.model.rotary_emb(seen[0][0], inputs["position_ids"])
        for layer, (given, expected), stream in zip(student.model.layers, seen, streams.hidden_states, strict=False):
            output = layer.self_attn(given, position_embeddings=angles, attention_mask=inputs["attention_mask"])[0]
            scale = stream.square().mean(-1) + expected.square().mean(-1)
            loss = loss + ((output - expected).square().mean(-1) / scale).mean()
        loss.backward()
    drill = lessons.drill(step)
    labels = drill.ids.masked_fill(~drill.answer, -100).to(devices.device())
    student(**stock_inputs(drill), labels=labels, use_cache=False).loss.backward()


def distil_table(model: str, steps: int) -> None:
    recipe, base = longctx.load_recipe("distil", {"data.source": "builtin"}), longctx.Checkpoint.open(model)
    window, runtime = base.manifest.window, recipe.runtime
    factors = smooth_ramp(geometry_of(base.config), 4 * window)
    work = Workspace(Stage("extend", 4 * window), Path(), recipe, Splits(recipe.data, base.tokenizer))
    lessons = distilling.lessons_for(work, window, 4 * window)
    first = REPLAY_LAG * recipe.extend.train.distil.replays  # from here on, every step has rows to replay
    timed = range(first, first + steps)

    scaled = scaled_config(base.config, 4 * window, factors)
    student = AutoModelForCausalLM.from_pretrained(model, config=scaled, dtype=torch.float32).to(devices.device())
    teacher = base.weights(torch.float32).to(devices.device())
    for name, parameter in student.named_parameters():
        parameter.requires_grad_("q_proj" in name or "k_proj" in name)
    optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-5, fused=True)
    stock_step(student, teacher, lessons, first)
    started = time.perf_counter()
    for step in timed:
        stock_step(student, teacher, lessons, step)
        optimizer.step()
        optimizer.zero_grad()
    theirs = time.perf_counter() - started

    devices.keep_freed_memory()  # it lasts for the process, so stock transformers went first
    student, teacher = base.load(runtime), base.load(runtime)
    student.install(factors)
    objective = distilling.objective_for(work, student, teacher, lessons)
    objective.kept = {number: record(teacher, lessons.lesson(number).teacher) for number in range(first)}
    optimizer, accelerator, tokens = objective.optimizer(), devices.new_accelerator(runtime), 0
    with objective.module.attached(student.model):
        started = time.perf_counter()
        for step in timed:
            tokens += objective.gradient(accelerator, None, step)["tokens"]
            optimizer.step()
            optimizer.zero_grad()
    ours = time.perf_counter() - started
    row = (
        f"{model}, {devices.precision(runtime)}",
        f"{tokens / ours:,.0f}",
        f"{tokens / theirs:,.0f}",
        f"{theirs / ours:.2f}",
    )
    print_table(["Distillation", "longctx, tokens a second", "Stock transformers", "Ratio"], [row])

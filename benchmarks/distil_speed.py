"""The `distil` half of train.py: longctx's steps beside the same exercises in stock transformers.

Both score the same queries of the same rows, and train queries and keys. Stock transformers has no way to replay a
recorded row, so it runs a pass for each exercise. longctx's time includes each step's share of a round's recording.
"""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import print_table
from longctx.data.lessons import KINDS, Exercise, Lessons
from longctx.data.stretch import Placing
from longctx.train.distil import TRANSFERS_A_STEP
from transformers import AutoModelForCausalLM, PreTrainedModel

import longctx
from longctx.batch import SHARED, Batch
from longctx.config.stage import Stage
from longctx.data.splits import Splits
from longctx.model.spec import geometry_of
from longctx.phases import distilling
from longctx.phases.context import StageContext
from longctx.rope.baselines import smooth_ramp
from longctx.rope.geometry import scaled_config
from longctx.runtime import devices


def stock_inputs(row: Batch, placing: Placing, length: int) -> dict:
    index, documents = torch.arange(length), row.documents[0, :length]
    visible = (index <= index[:, None]) & ((documents == documents[:, None]) | (documents == SHARED))
    mask = torch.where(visible, placing.log_weights[:length], -torch.inf)[None, None]
    inputs = {
        "input_ids": row.ids[:, :length],
        "position_ids": placing.positions[None, :length],
        "attention_mask": mask,
    }
    return {name: tensor.to(devices.device()) for name, tensor in inputs.items()}


def stock_transfer(student: PreTrainedModel, teacher: PreTrainedModel, row: Batch, exercise: Exercise) -> None:
    seen, length = [], int(exercise.queries[-1]) + 1
    hooks = [
        layer.self_attn.register_forward_hook(
            lambda _, __, named, out: seen.append((named["hidden_states"], out[0])), with_kwargs=True
        )
        for layer in teacher.model.layers
    ]
    with torch.no_grad():
        streams = teacher.model(
            **stock_inputs(row, exercise.teacher, length), use_cache=False, output_hidden_states=True
        )
    for hook in hooks:
        hook.remove()
    inputs = stock_inputs(row, exercise.student, length)
    angles = student.model.rotary_emb(seen[0][0], inputs["position_ids"])
    for layer, (given, expected), stream in zip(student.model.layers, seen, streams.hidden_states, strict=False):
        output = layer.self_attn(given, position_embeddings=angles, attention_mask=inputs["attention_mask"])[0]
        scale = stream.square().mean(-1) + expected.square().mean(-1)
        ((output - expected).square().mean(-1) / scale)[0, exercise.queries].mean().backward()


def stock_step(student: PreTrainedModel, teacher: PreTrainedModel, lessons: Lessons, step: int) -> int:
    """Returns the tokens that it read."""
    rng, row = np.random.default_rng(step), lessons.text_row(step, True)[0]
    exercises = [lessons.exercise(row, kind, rng) for kind in [*KINDS] * TRANSFERS_A_STEP]
    for each in exercises:
        stock_transfer(student, teacher, row, each)
    quiz = lessons.quiz(step, rng)
    asked, answers = lessons.answering(quiz, rng), quiz.row.answer[0].nonzero()[:, 0]
    inputs = stock_inputs(quiz.row, asked.student, len(asked.student.positions))
    logits = student(**inputs, logits_to_keep=answers - 1, use_cache=False).logits
    F.cross_entropy(logits[0], quiz.row.ids[0, answers].to(logits.device)).backward()
    return sum(len(exercise.student.positions) for exercise in (*exercises, asked))


def distil_table(name: str, steps: int) -> None:
    recipe, base = longctx.load_recipe("distil", {"data.source": "builtin"}), longctx.Checkpoint.open(name)
    window, runtime, own = base.manifest.window, recipe.runtime, recipe.extend.train.distil
    factors = smooth_ramp(geometry_of(base.config), 4 * window)
    ctx = StageContext(Stage("extend", 4 * window), Path(), recipe, Splits(recipe.data, base.tokenizer))
    lessons = distilling.lessons_for(ctx, window, 4 * window)

    scaled = scaled_config(base.config, 4 * window, factors)
    student = AutoModelForCausalLM.from_pretrained(name, config=scaled, dtype=torch.float32).to(devices.device())
    teacher = base.weights(torch.float32).to(devices.device())
    for key, parameter in student.named_parameters():
        parameter.requires_grad_("q_proj" in key or "k_proj" in key)
    optimizer, tokens = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 1e-5, fused=True), 0
    started = time.perf_counter()
    for step in range(steps):
        tokens += stock_step(student, teacher, lessons, step)
        optimizer.step()
        optimizer.zero_grad()
    theirs = tokens / (time.perf_counter() - started)

    devices.keep_freed_memory()  # it lasts for the process, so stock transformers went first
    objective = distilling.objective_for(ctx, base.load(runtime), factors, lessons)
    optimizer, tokens, started = objective.optimizer(), 0, time.perf_counter()
    pool = objective.recorded(lessons, range(1), range(2), student=True)
    recording = (time.perf_counter() - started) / 3 * (own.text_rows + own.drill_rows) / own.round_steps
    started = time.perf_counter()
    for step in range(steps):
        tokens += objective.practise(pool, lessons, step, 1)[-1]
        optimizer.step()
        optimizer.zero_grad()
    ours = tokens / (time.perf_counter() - started + steps * recording)
    row = (f"{name}, {devices.precision(runtime)}", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}")
    print_table(["Distillation", "longctx, tokens a second", "Stock transformers", "Ratio"], [row])

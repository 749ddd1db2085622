"""Training speed beside stock transformers, on the same rows and threads.

python benchmarks/train.py [--model HuggingFaceTB/SmolLM-135M] [--steps 4] [--only distil|next-token]
"""

import argparse
import statistics
import tempfile
import time

from common import hardware, llama, print_table, random_rows
from distil_speed import distil_table
from transformers import PreTrainedConfig, Trainer, TrainingArguments, logging
from transformers.trainer_callback import PrinterCallback

from longctx.batch import Batch
from longctx.config.sections.runtime import RuntimeSettings
from longctx.config.sections.train import TrainSettings
from longctx.model.build import new_model
from longctx.model.language import LanguageModel
from longctx.train.next_token import train

ROUNDS = 3
CASES = {
    "2 layers of 128, vocabulary 1,024; 8 x 256": ((128, 256, 2, 4, 1024), 8, 256, 30),
    "4 layers of 256, vocabulary 32,000; 2 x 1,024": ((256, 768, 4, 4, 32_000), 2, 1024, 3),
}


def longctx_seconds(config: PreTrainedConfig, steps: list[list[Batch]]) -> float:
    model, started = LanguageModel(new_model(config, 0), RuntimeSettings(precision="fp32")), time.perf_counter()
    train(model, steps, TrainSettings())
    return time.perf_counter() - started


def trainer_seconds(config: PreTrainedConfig, steps: list[list[Batch]]) -> float:
    rows = [{"input_ids": row.ids[0], "labels": row.ids[0]} for step in steps for row in step]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        arguments = TrainingArguments(folder, per_device_train_batch_size=len(steps[0]), max_steps=len(steps), **quiet)
        trainer = Trainer(new_model(config, 0), arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started


def next_token_table() -> None:
    table = []
    for name, (sizes, rows, length, count) in CASES.items():
        steps = [[random_rows(1, length, sizes[-1], step * rows + row) for row in range(rows)] for step in range(count)]
        # The two take turns, so that a change in the machine's speed falls on both.
        rounds = [[run(llama(*sizes), steps) for run in (longctx_seconds, trainer_seconds)] for _ in range(ROUNDS)]
        ours, theirs = (count * rows * length / statistics.median(column) for column in zip(*rounds, strict=True))
        table.append((name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"))
    print_table(["Llama; rows x tokens", "longctx, tokens a second", "Trainer", "Ratio"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM-135M")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--only", choices=["distil", "next-token"])
    args = parser.parse_args()
    logging.set_verbosity_error()
    print(hardware())
    if args.only != "distil":
        next_token_table()
    if args.only != "next-token":
        distil_table(args.model, args.steps)

"""The docs against the product. `python tests/test_docs.py` rewrites docs/settings.md from the schema."""

import itertools
import json
import re
import shlex
import typing
from pathlib import Path

import pytest
import typer.main
from pydantic import BaseModel

from longctx.cli.commands import app
from longctx.config import schema
from longctx.config.recipes import load_recipe
from longctx.config.tables import flatten

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAD = """# Settings

Every recipe key, with the default that applies where a recipe is silent. Change one with `--set section.key=value`.
This page is generated from `longctx/config/sections/` by `python tests/test_docs.py`.

## The keys that you may want to change

| Key | Flag | Change it to |
|---|---|---|
| `model.source` | `--model` | Name the model to extend |
| `extend.targets` | `--target` | Set the new window |
| `minutes` | `--minutes` | Fit the run into a time |
| `data.source` | `--data` | Learn and measure on your text |
| `recover.gate.questions.file` | `--questions` | Gate on your own questions |
| `seed` | | Repeat a run with other samples |
| `runtime.precision` | | Choose fp32 or bf16 yourself |
| `extend.train.steps` | | Train longer after a failed gate |
| `recover.train.steps` | | Lower the drift on short inputs |
| `extend.search.portable` | `--portable` | Get factors that every engine can serve |
| `recover.gate.trials` | | Test more pass keys |
| `logging.trackers` | | Mirror the metrics to wandb or TensorBoard |
"""


def sections(model=schema.Recipe, path="", found=None):
    """Each class of settings, and the recipe tables that it describes."""
    found = {} if found is None else found
    found.setdefault(model, []).append(f"`[{path}]`" if path else "Top level")
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            sections(type(field.default), f"{path}.{name}".lstrip("."), found)
    return found


def reference():
    lines = [HEAD]
    for model, tables in sections().items():
        defaults, rows = model().model_dump(mode="json"), []
        for name, field in model.model_fields.items():
            if not isinstance(field.default, BaseModel):
                literal = typing.get_origin(field.annotation) is typing.Literal
                choices = f" One of: {', '.join(map(str, typing.get_args(field.annotation)))}." if literal else ""
                default = "unset" if defaults[name] is None else f"`{json.dumps(defaults[name])}`"
                rows.append(f"| `{name}` | {default} | {field.description.strip()}{choices} |")
        if rows:
            lines += [f"## {', '.join(tables)}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


def test_the_settings_page_matches_the_schema():
    assert (ROOT / "docs" / "settings.md").read_text() == reference(), "run: python tests/test_docs.py"


def test_the_keys_that_open_the_settings_page_exist():
    keys = re.findall(r"^\| `(.*?)`", HEAD, re.M)
    assert len(keys) == 12 and set(keys) <= set(flatten(schema.Recipe().model_dump()))


def anchors(page):
    """As GitHub names a page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_keys_exist(page):
    text = page.read_text().replace("\\\n", " ")
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{link}#{anchor}"
    for line in re.findall(r"^ *longctx (.*)", "\n".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M):
        words, command = shlex.split(line, comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert {word for word in words if word.startswith("--")} <= {
            flag for each in command.params for flag in each.opts
        }
        load_recipe("adopt", [value for flag, value in itertools.pairwise(words) if flag == "--set"])


if __name__ == "__main__":
    (ROOT / "docs" / "settings.md").write_text(reference())

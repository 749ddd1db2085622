"""`longctx recipes`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from longctx import files
from longctx.cli import display
from longctx.cli.options import Json
from longctx.config import recipes, tables
from longctx.errors import LongctxError

app = typer.Typer(help="List, show, copy and check recipes.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, Argument(help="A recipe's name or file.")]


@app.command("list")
def list_recipes(json: Json = False) -> None:
    """List the bundled recipes."""
    rows = [(name, recipes.load_recipe(name).description) for name in tables.bundled_names("stages")]
    if json:
        return display.as_json({"recipes": [{"name": name, "description": text} for name, text in rows]})
    display.table(["Recipe", "What it is"], rows)


@app.command()
def show(name: Name, json: Json = False) -> None:
    """Print a recipe. With --json, every key, defaults included."""
    with display.working():
        text, recipe = files.read_text(recipes.recipe_path(name)), recipes.load_recipe(name)
    display.as_json(recipe.model_dump(mode="json")) if json else display.out(text.rstrip())


@app.command()
def copy(
    name: Name, to: Annotated[Path | None, Argument(help="The new file. Default: NAME.toml here.")] = None
) -> None:
    """Copy a recipe to a file that you can edit."""
    with display.working():
        source, to = recipes.recipe_path(name), files.user_path(to or Path())
        to = to / source.name if to.is_dir() else to
        if to.exists():
            raise LongctxError(f"{to} already exists. Name another file.")
        files.write_text(to, files.read_text(source))
    display.out(f"Wrote {to}")


@app.command()
def check(
    name: Name,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key.")] = None,
) -> None:
    """Validate a recipe without loading a model."""
    with display.working():
        recipes.load_recipe(name, overrides or ())
    display.out(f"{name} is valid.")

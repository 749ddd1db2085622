"""The tables of a recipe, one a file. docs/settings.md is generated from the descriptions here."""

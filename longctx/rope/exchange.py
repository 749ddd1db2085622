"""Factors in other tools' files. Those are relative to plain RoPE; ours are relative to the base."""

import json
import math
from pathlib import Path

import numpy as np

from longctx import files
from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import GLOBAL, Geometry


def to_csv(factors: RopeFactors, geometry: Geometry) -> str:
    """One factor a line, as Microsoft's LongRoPE code reads it."""
    return "".join(f"{factor!r}\n" for factor in geometry.compose(factors)[0].tolist())


def _csv_column(path: Path) -> list[float]:
    values: list[float] = []
    lines = [(number, line.strip().rstrip(",;").strip('"')) for number, line in enumerate(_lines(path), 1)]
    cells = [(number, cell) for number, cell in lines if cell and not cell.startswith("#")]
    for index, (number, cell) in enumerate(cells):
        try:
            values.append(float(cell))
        except ValueError:
            if index or not cell[0].isalpha():  # a first line of words is a header
                raise LongctxError(
                    f"{path}, line {number}: {cell[:40]!r} is not a number. Give one factor a line, such as 1.25."
                ) from None
    return values


def _lines(path: Path) -> list[str]:
    return files.read_text(path).splitlines()


def read_factors(path: Path, geometry: Geometry, default_scale: float) -> RopeFactors:
    """Read a one-column CSV, a `longrope` config or its folder, or factors that longctx saved."""
    path = path / "config.json" if path.is_dir() else path
    scale = default_scale
    if path.suffix.lower() != ".json":
        values = _csv_column(path)
    else:
        try:
            record = json.loads(files.read_text(path))
            if "start_tokens" in record:
                saved = RopeFactors.from_dict(record)
                geometry.check(saved)
                return saved
            rope = record.get("rope_parameters") or record["rope_scaling"]
            rope = rope.get(GLOBAL, rope)
            values = [float(value) for value in rope["long_factor"]]
            stated = rope.get("attention_factor") or rope.get("long_mscale")
            scale = stated / geometry.base_scale if stated else default_scale
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise LongctxError(f"{path} is not a config with `longrope` scaling and a `long_factor` list.") from error
    if len(values) != geometry.pairs:
        raise LongctxError(f"{path} has {len(values)} factors, but the model has {geometry.pairs} rotary pairs.")
    for index, value in enumerate(values):
        if not (math.isfinite(value) and value > 0):
            raise LongctxError(f"{path}: factor {index} is {value}; factors must be finite and positive.")
    # Published lists, Phi-3.5's among them, dip here and there.
    return RopeFactors.nearest(np.log(values) - np.log(geometry.long_base), scale)

"""What all tables share."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from longctx.config.lengths import MAX_COUNT

Positive = Annotated[int, Field(gt=0, le=MAX_COUNT, strict=True)]
Whole = Annotated[int, Field(ge=0, le=MAX_COUNT, strict=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class StageSettings(Settings):
    """A recipe table of this class is a kind of stage."""

    PHASES: ClassVar[tuple[str, ...]] = ("train", "gate")
    FOLLOWS: ClassVar[bool] = False
    """It belongs to the model that came last before it, so a longer extension outdates it."""
    UNREAD: ClassVar[tuple[str, ...]] = ()
    """Keys of its shared tables that this kind of stage has no use for."""

    @property
    def wanted(self) -> bool:
        """Whether `longctx run` includes it."""
        return True

    def ignores(self, key: str) -> bool:
        table, _, rest = key.partition(".")
        return key in self.UNREAD or (table == "train" and getattr(self, table).ignores(rest))

    def idle(self, key: str) -> str | None:
        """Why one of its keys does nothing under the others, if so."""
        table, _, rest = key.partition(".")
        if table == "search" and hasattr(self, table):
            return getattr(self, table).idle(rest)
        measurement, _, name = rest.partition(".")
        if table == "gate" and name not in ("", "enabled") and not getattr(getattr(self, table), measurement).enabled:
            return f"gate.{measurement}.enabled is false"
        return None

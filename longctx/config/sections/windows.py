"""How search and training cut a long window."""

from typing import Annotated, Literal

from pydantic import Field

from longctx.config.lengths import Length
from longctx.config.sections.base import Settings

WindowKind = Literal["full", "weighted", "plain"]


class WindowSettings(Settings):
    window: WindowKind = "full"
    """Long windows are `full`, or fewer tokens spread over the target by `weighted` or `plain` skips."""
    skip_tokens: Length = 512
    """Real tokens in a skip window."""
    skip_chunks: Annotated[int, Field(ge=2)] = 4
    """The pieces that a skip window is cut into."""
    skip_layout: Literal["even", "tail"] = "even"
    """`even` pieces are all scored. With `tail`, half the tokens are one last piece, and only its end is scored."""

    def real_tokens(self, span: int) -> int:
        return span if self.window == "full" else min(span, self.skip_tokens)

    def kind(self, span: int) -> WindowKind:
        """A skip window with room for the whole span skips nothing."""
        return self.window if self.real_tokens(span) < span else "full"

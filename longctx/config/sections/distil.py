"""A `train` table's keys for the `distil` objective."""

from typing import Annotated, Self

from pydantic import Field

from longctx.config.sections.base import Fraction, Positive, Settings, Share, Weight, Whole

_LEAST_SCALE = 1 / 3
"""Tried on 480 heads. No larger model has been trained, so the scale falls no further."""
_MOST_FACTS, _MOST_GROWTH = 64, 3
"""A drill's cost grows with its facts. Three times as many have been tried."""
_MOST_HAYSTACK_SCALE, _PRIVATE_SHARE = 8, 0.4
_LONG_TARGET_SHARES = {"private_share": 0.6, "opening_share": 0.25, "ending_share": 0.4}


class DistilSettings(Settings):
    drills: Annotated[int, Field(ge=0, le=_MOST_FACTS)] = 8
    """Named facts in a recall drill. With 0 there are no drills."""
    drill_every: Positive = 1
    """One step in this many has a drill."""
    drill_weight: Weight = 0.007
    """The weight of an answer's loss, beside the attention transfer."""
    first_token_weight: Weight = 1.0
    """The weight of an answer's first token, beside its others. There the model chooses between recall and a guess."""
    lone_share: Share = 0.5
    """The share of drills in which each fact has a wording of its own. In the others, only names tell facts apart."""
    private_share: Share = 0.0
    """The share of drills in which a question sees no fact but its own. `lone_share` divides the others."""
    haystack_scale: Annotated[int, Field(gt=0, le=_MOST_HAYSTACK_SCALE)] = 1
    """A drill's haystack has this many times as many keys, so that each stands for fewer tokens."""
    late_weight: Annotated[float, Field(gt=0, le=100)] = 1.0
    """The weight of a fact at the end of a drill, beside one at its start."""
    opening_share: Share = 0.0
    """The share of a drill's facts that lie among its first few tokens, with nothing stretched before them."""
    ending_share: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Each drill leaves off up to this share of its haystack, so that its questions follow other text."""
    sequel_weight: Weight = 0.04
    """The weight of the KL divergence from the teacher on a far passage's sequel."""
    tuned_heads: Positive | None = None
    """Drills and sequels suit a model with this many query heads in all. One with more gets gentler values."""
    drill_from: Fraction = 0.17
    """Drills and sequels leave this share of the layers, the lowest ones, alone."""
    long_weight: Weight = 1.0
    """The weight of attention transfer beyond the base's window, beside that within it."""
    chat_weight: Weight = 4.0
    """The weight of attention transfer on a chat model's own answers."""
    far_share: Annotated[float, Field(gt=0, le=1)] = 0.06
    """The teacher's total weight for far text besides the passage: this share of three windows, at any target."""
    far_distance: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The teacher reads far text between this share of its window back and half as far."""
    like_crowd: bool = False
    """In a far sample, the keys around a passage are of its own kind: code, or the user's text."""
    tuned_window: Positive | None = None
    """These keys suit a base with this window. A wider one gets larger drills, and a teacher that reads less of it."""
    tuned_target: Positive | None = None
    """Beyond this target, such a wider base gets more drills, with more weight on a value and on a prompt's opening."""
    round_steps: Positive = 60
    """About this many steps use the same recorded rows."""
    text_rows: Annotated[int, Field(gt=0, le=1024)] = 18
    """Rows of text that a round records."""
    drill_rows: Annotated[int, Field(gt=0, le=1024)] = 6
    """Haystacks that a round records. Each drill plants new facts in one."""
    code_share: Share = 0.35
    """The share of passages that are code, from Python's standard library."""
    sample_share: Share = 0.3
    """The share that the base wrote itself. A chat model, which answers built-in prompts, gets twice this."""
    sample_rows: Annotated[Whole, Field(le=2**16)] = 96
    """Texts that the base writes. With 0, the user's data takes their share."""
    sample_tokens: Annotated[int, Field(ge=16, le=4096)] = 128
    """The length of each. A long prompt makes it longer, so that half of this is left for the answer."""

    def for_heads(self, heads: int) -> Self:
        """The settings for a model with this many query heads.

        Attention transfer prices each head's error alone, but a drill moves all heads the same way, and their errors
        add up. Lone facts that share a drill teach a larger model little, so more of its drills have alike ones.
        """
        if self.tuned_heads is None or heads <= self.tuned_heads:
            return self
        scale = max((self.tuned_heads / heads) ** 2, _LEAST_SCALE)
        gentler = {name: scale * getattr(self, name) for name in ("drill_weight", "sequel_weight", "lone_share")}
        gentler["first_token_weight"] = 1 + scale * (self.first_token_weight - 1)
        return self.model_copy(update=gentler | {"tuned_heads": heads})

    def teacher_window(self, window: int) -> int:
        """How much of the base's `window` the student imitates. Beyond `tuned_window`, its weak far end is left out."""
        return min(window, max(self.tuned_window or window, int(self.far_distance * window)))

    def for_window(self, window: int, target: int = 0) -> Self:
        """The settings for a base with this window. Their `far_distance` is a share of `teacher_window`.

        Drills are fewer, larger and more like a real prompt. For a long `target` they are no fewer, and late facts and
        first tokens gain no weight: there, early facts and a value's digits are what a student misses.
        """
        if self.tuned_window is None or window <= self.tuned_window:
            return self
        growth = min(window / self.tuned_window, _MOST_GROWTH)
        wider = {
            "drills": min(round(self.drills * growth), _MOST_FACTS),
            "drill_every": round(self.drill_every * growth**0.5),
            "drill_weight": self.drill_weight * growth**0.5,
            "first_token_weight": self.first_token_weight * growth,
            "haystack_scale": min(round(self.haystack_scale * growth**1.6), _MOST_HAYSTACK_SCALE),
            "private_share": self.private_share or _PRIVATE_SHARE,
            "late_weight": self.late_weight * growth,
            "long_weight": self.long_weight * growth**0.5,
            "far_distance": min(1, self.far_distance * window / self.teacher_window(window)),
        }
        if self.tuned_target is not None and target > self.tuned_target:
            wider |= {name: getattr(self, name) for name in ("drill_every", "first_token_weight", "late_weight")}
            wider |= {name: getattr(self, name) or share for name, share in _LONG_TARGET_SHARES.items()}
            wider["drill_weight"] *= growth
        return self.model_copy(update=wider | {"like_crowd": True, "tuned_window": window})

    def rounds(self, steps: int) -> int:
        return max(1, round(steps / self.round_steps))

"""Code and technical prose that every installation has: Python's standard library and its reference manual."""

from transformers import PreTrainedTokenizerBase

from longctx import files
from longctx.config.sections.data import DataSettings
from longctx.data.corpus import Corpus, prepare
from longctx.data.readers import Document
from longctx.data.sources import Split, open_sources

_SETTINGS = DataSettings(source="builtin")
_TOKENS = {"train": 400_000, "test": 100_000}


def code(tokenizer: PreTrainedTokenizerBase, role: str) -> Corpus:
    """`train` and `test` have no file in common."""
    return prepare(open_sources(_SETTINGS)[0].splits[role], tokenizer, _SETTINGS, _TOKENS[role], chat=False)


def technical_prose(tokenizer: PreTrainedTokenizerBase) -> Corpus:
    """Only ever measured. The `builtin` source leaves it out, so nothing trains on it."""
    from pydoc_data.topics import topics

    split = Split("Python's reference", files.digest(topics), lambda: (Document(k, [v]) for k, v in topics.items()))
    return prepare(split, tokenizer, _SETTINGS, _TOKENS["test"], chat=False)

"""What a folder or hub id holds: plain weights, quantized ones or an adapter. Each is loaded as a plain model."""

import copy
import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, has_file

from longctx import files
from longctx.errors import LongctxError
from longctx.model import build
from longctx.rope.geometry import text_config

LEFT_OUT = "left_out_tensors"
"""A key that longctx adds to a config: the stored tensors that transformers does not load, and so never saves."""
_DEQUANTIZED = ("bitsandbytes", "fp8", "mxfp4")
ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE = "base_model_name_or_path"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TABLE = re.compile(r"\b(embed_tokens|embed_in|lm_head|embed_out)\b")
_GGUF = (
    "longctx cannot train or rescale a GGUF. Name the transformers model that it was made from, and make a GGUF of "
    "the result with longctx export --format gguf."
)


def _file(source: str, name: str) -> Path | None:
    """One file of a folder or, fetched, of a hub repository."""
    found = cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def _has_any(source: str, names: tuple[str, ...]) -> bool:
    return any(has_file(source, name) for name in names)


def _shapes(path: Path | None) -> dict[str, list[int]]:
    if path is None:
        return {}
    with safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _refuse_other_things(name: str) -> None:
    path = Path(name)
    holds_a_model = (path / "config.json").exists() or (path / ADAPTER).exists()
    only_gguf = any(path.glob("*.gguf")) and not _has_any(name, (*_WEIGHTS, ADAPTER))
    if only_gguf or (not path.is_dir() and re.search(r"[.-]gguf(:\w+)?$", name, re.I)):
        raise LongctxError(f"{name} is in GGUF format. {_GGUF}")
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise LongctxError(f"No checkpoint at {name}.")
    if path.is_file() and path.suffix != ".json":
        raise LongctxError(f"{name} is a file. Name the folder that holds the model's config.json and weights.")
    if path.is_dir() and not holds_a_model:
        raise LongctxError(f"{name} is not a checkpoint or a run folder: it has no config.json.")


def _take_quantization(name: str, config: PreTrainedConfig) -> dict[str, Any] | None:
    """Remove the quantization from a config, which then describes the weights as they are once loaded."""
    stated = [vars(part).pop("quantization_config", None) for part in (config, text_config(config))]
    found: dict[str, Any] = next(filter(None, stated), {})
    usual = "bitsandbytes" if found.get("load_in_4bit") or found.get("load_in_8bit") else "an unnamed method"
    method = "MLX" if getattr(config, "quantization", None) else found and found.get("quant_method", usual)
    if method and method not in _DEQUANTIZED:
        raise LongctxError(
            f"{name} is quantized by {method}, and longctx can undo only {', '.join(_DEQUANTIZED)}. Name the "
            "model that it was made from, and quantize the export. To save memory, set runtime.frozen_weights=4bit."
        )
    return found | {"quant_method": method} if method else None


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: PreTrainedConfig
    """Of the plain model that `load` gives."""
    quantization: dict[str, Any] | None = None
    base: "ModelSource | None" = None
    """The model that it is an adapter of."""
    merged: bool = False
    """Whole weights lie beside an adapter. They are taken to hold it already."""

    @classmethod
    def of(cls, name: str, adapters: tuple[str, ...] = ()) -> Self:
        """Reads no weights of a whole model. `adapters` are those that led here by naming their base."""
        _refuse_other_things(name)
        with build.explained(
            f"read the config of {name}" if Path(name).exists() else f"find {name} here or on the hub"
        ):
            config = None
            try:
                config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            except ValueError:  # it states no model type
                if Path(name).is_file() or not _file(name, ADAPTER):
                    raise
            adapter = None if Path(name).is_file() else _file(name, ADAPTER)
            if adapter and name not in adapters:
                stated = json.loads(files.read_text(adapter))
                in_its_base = Path(stated.get(_BASE) or "?").resolve() == Path(name).resolve()
                if in_its_base or not _has_any(name, _WEIGHTS):
                    return cls._of_adapter(name, stated | {_BASE: name} if in_its_base else stated, config, adapters)
            if config is None or (adapter and not _has_any(name, _WEIGHTS)):
                raise LongctxError(f"{name} is an adapter whose base leads back to itself.")
            return cls(name, config, _take_quantization(name, config), merged=bool(adapter))

    @classmethod
    def _of_adapter(
        cls, name: str, stated: dict[str, Any], config: PreTrainedConfig | None, adapters: tuple[str, ...]
    ) -> Self:
        """Its own config wins over the base's: longctx's adapters keep their RoPE there."""
        if stated.get("num_virtual_tokens"):
            raise LongctxError(f"{name} is a {stated['peft_type']} adapter, which cannot be merged into weights.")
        try:
            if not (named := stated.get(_BASE)):
                raise LongctxError("It names none.")
            base = cls.of(named, (*adapters, name))
        except LongctxError as error:
            raise LongctxError(
                f"{name} is an adapter, and its base does not open. {error} To name another, set "
                f"{_BASE} in its {ADAPTER}."
            ) from None
        config = config or copy.deepcopy(base.config)
        _take_quantization(name, config)
        tables = {key: size for key, size in _shapes(_file(name, _ADAPTER_WEIGHTS)).items() if _TABLE.search(key)}
        if rows := [size[0] for key, size in tables.items() if "lora_" not in key]:  # it may have added tokens
            text_config(config).vocab_size = max(rows)
        if tables and not stated.get("ensure_weight_tying"):  # PEFT changes each table apart
            config.tie_word_embeddings = text_config(config).tie_word_embeddings = False
        return cls(name, config, base=base)

    @property
    def is_plain(self) -> bool:
        """Stock transformers loads from it the same weights as `load` does."""
        return not (self.quantization or self.base or self.merged)

    def describe(self) -> str | None:
        if self.base:
            return f"{self.name} is an adapter. It is merged into its base, {self.base.name}."
        if self.merged:
            return f"{self.name} holds whole weights and an adapter. The weights are taken to have it merged in."
        if self.quantization:
            method = self.quantization["quant_method"]
            return f"{self.name} is quantized by {method}. It is dequantized, so results take the full size."
        return None

    def holder_of(self, *names: str) -> str:
        """Where these files are. An adapter without any of them has its base's."""
        return self.base.holder_of(*names) if self.base and not _has_any(self.name, names) else self.name

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.holder_of(*_TOKENIZERS))

    def load(self, config: PreTrainedConfig, dtype: torch.dtype | str, **options: Any) -> PreTrainedModel:
        """`config` is this one's, with any other positions. `options` are for `from_pretrained`."""
        if options and (self.base or self.quantization):
            weights = self.load(config, dtype).state_dict()
            return build.load_model(self.name, None, config, dtype, state_dict=weights, **options)[0]
        if self.base:
            return self._load_adapted(self.base, config, dtype)
        if self.quantization:
            config, options = copy.deepcopy(config), {"device_map": "cpu"}
            config.quantization_config = self.quantization | {"dequantize": True}
        with self._without_adapter() as folder:
            model, unexpected = build.load_model(self.name, folder, config, dtype, **options)
        if self.quantization and self.quantization["quant_method"] == "bitsandbytes":  # which has no such option
            model = model.dequantize()
        if self.quantization:  # transformers 5.17 would undo each step of loading when it saves, and so quantize again
            model._weight_conversions = None
        if left_out := self._left_out(model, unexpected):
            setattr(model.config, LEFT_OUT, left_out)
        return model

    @contextmanager
    def _without_adapter(self) -> Iterator[str]:
        """transformers applies any adapter that it finds beside the weights, and has no switch for that."""
        if not self.merged:
            yield self.name
            return
        folder = Path(self.name if Path(self.name).is_dir() else snapshot_download(self.name)).resolve()
        with tempfile.TemporaryDirectory() as view:
            for path in (path for path in folder.iterdir() if path.name != ADAPTER):
                (Path(view) / path.name).symlink_to(path)
            yield view

    def _load_adapted(self, base: "ModelSource", config: PreTrainedConfig, dtype: torch.dtype | str) -> PreTrainedModel:
        under, tied = copy.deepcopy(config), getattr(config, "tie_word_embeddings", False)
        under.tie_word_embeddings = text_config(under).tie_word_embeddings = base.config.tie_word_embeddings
        text_config(under).vocab_size = text_config(base.config).vocab_size
        model = base.load(under, dtype)
        with build.explained(f"merge the adapter {self.name} into {base.name}"), warnings.catch_warnings():
            import peft

            if (rows := text_config(config).vocab_size) != text_config(under).vocab_size:
                model.resize_token_embeddings(rows, mean_resizing=False)
            if under.tie_word_embeddings and not tied:
                model.get_output_embeddings().weight = copy.deepcopy(model.get_input_embeddings().weight)
                model.config.tie_word_embeddings = text_config(model.config).tie_word_embeddings = False
                model.all_tied_weights_keys = {}
            warnings.filterwarnings("error", "Found missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, self.name, torch_device="cpu").merge_and_unload(
                safe_merge=True
            )
        return model.requires_grad_(True)

    def _left_out(self, model: PreTrainedModel, unexpected: set[str]) -> list[str]:
        """Stored tensors that the model has no module for, such as a head that predicts several tokens."""
        if patterns := "|".join(model._keys_to_ignore_on_load_unexpected or ()):  # transformers does not report these
            index, modules = _file(self.name, _WEIGHTS[1]), dict(model.named_modules())
            stored = json.loads(index.read_bytes())["weight_map"] if index else _shapes(_file(self.name, _WEIGHTS[0]))
            unexpected |= {key for key in stored if re.search(patterns, key) and key.rpartition(".")[0] not in modules}
        names = (key for key in unexpected if not key.endswith(("inv_freq", "_scale", "_scale_inv")))
        return sorted({re.sub(r"(\.\d+)\..*", r"\1.*", key) for key in names})


def load_tokenizer(source: str) -> PreTrainedTokenizerBase:
    with build.explained(f"load the tokenizer of {source}"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.encode("text", add_special_tokens=False):  # with no files, some classes build an empty one
        raise LongctxError(f"{source} has no tokenizer files.")
    return tokenizer

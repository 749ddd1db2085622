"""What a run trained, as a PEFT adapter on its base: the difference of the two, a matrix at a time."""

from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from longctx.errors import LongctxError
from longctx.export.hf import write_config
from longctx.model import build
from longctx.store.checkpoint import Checkpoint
from longctx.store.outcome import resolve_checkpoint

_RANKS_TRIED = (32, 320)
_PREFIX = "base_model.model."


def usage(base: Checkpoint, out: Path) -> str:
    loader = build.auto_class(base.config).__name__
    return (
        f"Load it with its own config, which holds the RoPE settings: base = {loader}.from_pretrained({base.source!r}, "
        f"config=AutoConfig.from_pretrained({str(out)!r})), then peft.PeftModel.from_pretrained(base, {str(out)!r})."
    )


def public_base(own: Checkpoint, source: str | None) -> Checkpoint | None:
    """The model at `source`, if stock transformers still loads from there the weights of the run's `own` copy."""
    with suppress(LongctxError):
        if source and (found := Checkpoint.open(resolve_checkpoint(source))).stored.is_plain:
            ours, theirs = (each.weights().state_dict() for each in (own, found))
            if ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours):
                return found
    return None


def _factored(change: Tensor, rounding: float) -> tuple[Tensor, Tensor]:
    """`B` and `A` with `B @ A` the change, of the lowest rank that leaves out no more than its `rounding`."""
    torch.manual_seed(0)
    for most in (min(rank, *change.shape) for rank in _RANKS_TRIED):
        left, values, right = torch.svd_lowrank(change, most)
        rank = max(int((values.flip(0).square().cumsum(0).sqrt() > rounding).sum()), 1)
        factors = left[:, :rank] * values[:rank], right[:, :rank].T
        if (change - factors[0] @ factors[1]).norm() <= 2 * rounding:
            return factors
    rows, columns = change.shape
    return (torch.eye(rows), change) if rows <= columns else (change, torch.eye(columns))


@torch.no_grad()
def write_adapter(checkpoint: Checkpoint, base: Checkpoint, folder: Path, dtype: torch.dtype) -> bool:
    """Returns whether the attention scale depends on config keys, which some engines ignore."""
    try:
        import peft
    except ImportError as error:
        raise LongctxError("An adapter needs the peft package. Install it with: pip install peft") from error
    model, theirs = checkpoint.weights(), dict(base.weights().named_parameters())
    tensors, ranks, whole = dict[str, Tensor](), dict[str, int](), list[str]()
    biases, tables = False, (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        # A tied head is listed under its table's name.
        before = {key: theirs.get(f"{name}.{key}", theirs.get(_first_name(model, value))) for key, value in own.items()}
        if any(old is None or old.shape != own[key].shape for key, old in before.items()):
            raise LongctxError(
                f"{name} has another shape than in the base, so no adapter can hold it. Use --format hf."
            )
        changed = [
            key for key, old in before.items() if old is not None and not torch.equal(old.to(own[key]), own[key])
        ]
        if changed and not (isinstance(module, nn.Linear) or module in tables):
            raise LongctxError(
                f"This run trained all weights, {name} among them, and no adapter. Use --format hf, or train by the "
                "distil recipe or with lora_rank."
            )
        if changed and module not in tables:
            rounding = torch.finfo(module.weight.dtype).eps * float(module.weight.float().norm()) / 2
            up, down = _factored(module.weight.float() - theirs[f"{name}.weight"].float(), rounding)
            tensors |= {f"{_PREFIX}{name}.lora_A.weight": down, f"{_PREFIX}{name}.lora_B.weight": up}
            tensors |= {f"{_PREFIX}{name}.base_layer.bias": module.bias.clone()} if "bias" in own else {}
            ranks[name], biases = len(down), biases or "bias" in changed
        elif changed:
            tensors |= {f"{_PREFIX}{name}.{key}": value.clone() for key, value in own.items()}
            whole.append(name)
    if not ranks:
        raise LongctxError("No matrix differs from the base's by an adapter, so there is none. Use --format hf.")
    folder.mkdir()
    tensors = {key: tensor for key, tensor in tensors.items() if biases or not key.endswith(".base_layer.bias")}
    stored = {key: tensor.to(dtype).contiguous() for key, tensor in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base.source,
        r=max(ranks.values()),
        lora_alpha=max(ranks.values()),
        rank_pattern=ranks,
        alpha_pattern=ranks,
        target_modules=list(ranks),
        bias="lora_only" if biases else "none",
        modules_to_save=whole or None,
    ).save_pretrained(folder)
    return write_config(checkpoint, folder, dtype, two_sets=False, fold=False) != 1


def _first_name(model: nn.Module, parameter: Tensor) -> str:
    return next(name for name, each in model.named_parameters() if each is parameter)

"""A script: load a folder with stock transformers and save its logits on given inputs.

It runs in a process of its own and imports nothing from longctx, so that none of longctx's patches can help it.
"""

import sys

import torch
import transformers


def widen_layer_by_layer(model: torch.nn.Module, device: str) -> None:
    """Compute in fp32 on `device`, with only the running layer there."""
    stacks = [module for name, module in model.named_modules() if name.endswith("layers")]
    waiting = {id(parameter): parameter.data for stack in stacks for parameter in stack.parameters()}

    def move(module: torch.nn.Module, there: bool) -> None:
        for parameter in module.parameters():
            parameter.data = waiting[id(parameter)].to(device, torch.float32) if there else waiting[id(parameter)]

    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in waiting:
            tensor.data = tensor.data.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)
    for layer in (layer for stack in stacks for layer in stack.children()):
        layer.register_forward_pre_hook(lambda module, _: move(module, True))
        layer.register_forward_hook(lambda module, *_: move(module, False))


if __name__ == "__main__":
    folder, exchange = sys.argv[1:]
    request = torch.load(exchange)
    model = (
        getattr(transformers, request["class"]).from_pretrained(folder, dtype="auto", trust_remote_code=False).eval()
    )
    widen_layer_by_layer(model, request["device"])
    logits = []
    for case in request["cases"]:
        ids, positions, columns = (tensor.to(request["device"]) for tensor in case)
        with torch.no_grad():
            # Without a mask, a gap in the positions would be taken for the start of another document.
            inputs = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "logits_to_keep": columns}
            found = model(input_ids=ids, use_cache=False, **inputs).logits
            logits.append((found if found.shape[1] == len(columns) else found[:, columns]).cpu())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    torch.save({"logits": logits, "ids": tokenizer.encode(request["text"])}, exchange)

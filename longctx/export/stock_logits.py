"""A script: load a folder with stock transformers and save its logits on given inputs.

It runs in a process of its own and imports nothing from longctx, so that none of longctx's patches can help it.
"""

import sys

import torch
import transformers


def widen_layer_by_layer(model: torch.nn.Module) -> None:
    """Compute in fp32, with a wide copy of only the running layer."""
    layers = [layer for name, stack in model.named_modules() if name.endswith("layers") for layer in stack.children()]
    stored = {id(parameter): parameter.data for module in layers for parameter in module.parameters()}

    def convert(module: torch.nn.Module, wide: bool) -> None:
        for parameter in module.parameters():
            parameter.data = stored[id(parameter)].float() if wide else stored[id(parameter)]

    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in stored and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    for module in layers:
        module.register_forward_pre_hook(lambda module, _: convert(module, True))
        module.register_forward_hook(lambda module, *_: convert(module, False))


if __name__ == "__main__":
    folder, exchange = sys.argv[1:]
    request = torch.load(exchange)
    model = (
        getattr(transformers, request["class"]).from_pretrained(folder, dtype="auto", trust_remote_code=False).eval()
    )
    widen_layer_by_layer(model)
    logits = []
    for ids, positions, columns in request["cases"]:
        with torch.no_grad():
            # Without a mask, a gap in the positions would be taken for the start of another document.
            inputs = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "logits_to_keep": columns}
            found = model(input_ids=ids, use_cache=False, **inputs).logits
            logits.append(found if found.shape[1] == len(columns) else found[:, columns])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    torch.save(
        {"logits": logits, "ids": tokenizer.encode(request["text"]), "templates": tokenizer.chat_template}, exchange
    )

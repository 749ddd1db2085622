"""A script: load a folder with stock transformers and save its logits on given inputs.

It runs in a process of its own and imports nothing from longctx, so that none of longctx's patches can help it.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    folder, exchange = sys.argv[1:]
    request = torch.load(exchange)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(request["device"]).eval()
    logits = []
    for case in request["cases"]:
        ids, positions, columns = (tensor.to(request["device"]) for tensor in case)
        with torch.no_grad():
            # Without a mask, a gap in the positions would be taken for the start of another document.
            inputs = {"attention_mask": torch.ones_like(ids), "position_ids": positions, "logits_to_keep": columns}
            logits.append(model(ids, use_cache=False, **inputs).logits.cpu())
    torch.save({"logits": logits, "ids": AutoTokenizer.from_pretrained(folder).encode(request["text"])}, exchange)

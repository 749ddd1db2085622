"""Distillation from the base model into adapters on its queries and keys. `docs/methods.md` gives the method.

In reading order:

- `adapters` is what trains, and `heads` finds where they go in a layer.
- `dataset` draws rows of text, and `qkv_cache` keeps each layer's queries, keys and values for them.
- `samples` picks cached tokens and gives them `positions`, so that a few hundred stand for a long prompt.
- `needles` and `retrieval` write the recall drills.
- `losses` scores a sample, with head errors weighed by `fisher`.
- `objective` is one training step, and `shampoo` its optimizer.
- `adaptation` scores a search's candidate after a few such steps.
"""

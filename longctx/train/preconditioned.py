"""The optimizer of the head mixers: momentum, whitened on the output side by each head's own gradients."""

from typing import Any

import torch

from longctx.model.mixers import inverse_root

_MOMENTUM, _MOMENTS = 0.7, 0.95
_DAMPING = 0.01
_REFRESH_EVERY = 4
_FOCUS = 1.5


class Preconditioned(torch.optim.Optimizer):
    """Parameters are [heads, width, width]. A head's step has a root mean square singular value of about `lr`.

    Slow rotary pairs are nearly collinear over any distance, so plain gradient steps crawl. In a group with
    `focused` set, each head's step also grows with its gradient: the few heads that look facts up learn, and
    the many that have no part in it are not shaken by noise.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "focused": False})

    def _direction(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient, state = parameter.grad, self.state[parameter]
        assert gradient is not None
        if not state:
            zeros = {name: torch.zeros_like(gradient) for name in ("momentum", "moments")}
            state.update(zeros, count=0, size=gradient.new_zeros(len(gradient), 1, 1))
        count = state["count"] = state["count"] + 1
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        state["moments"].lerp_(gradient @ gradient.mT, 1 - _MOMENTS)
        if count <= _REFRESH_EVERY or count % _REFRESH_EVERY == 0:
            scale = state["moments"].diagonal(dim1=1, dim2=2).mean(-1)[:, None, None]
            unit = torch.eye(gradient.shape[1], device=gradient.device)
            root = inverse_root(torch.where(scale > 0, state["moments"] / scale, unit), _DAMPING, 0.25)
            state["whitening"] = root @ root.mT
        state["size"].lerp_((state["whitening"] @ gradient).square().sum((1, 2), keepdim=True), 1 - _MOMENTS)
        size = (state["size"] / (1 - _MOMENTS**count) / gradient.shape[1]).sqrt()
        return state["whitening"] @ state["momentum"] / (1 - _MOMENTUM**count) / (size + 1e-30)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            directions = {each: self._direction(each) for each in group["params"] if each.grad is not None}
            if group["focused"] and directions:
                usual = torch.cat([self.state[each]["size"] for each in directions]).mean() + 1e-30
                directions = {
                    each: step * (self.state[each]["size"] / usual) ** (_FOCUS / 2) for each, step in directions.items()
                }
            for parameter, direction in directions.items():
                parameter.sub_(direction, alpha=group["lr"])

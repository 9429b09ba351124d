"""Parameter groups that regularise only the weights."""

from typing import Any

from torch import Tensor, nn

_OFF = {"weight_decay": 0.0, "l1": 0.0, "max_weight_norm": None}


def param_groups(model: nn.Module, **regularisers: float | None) -> list[dict[str, Any]]:
    """Groups that apply `weight_decay`, `l1` and `max_weight_norm` to the model's weights alone.

    Biases, norm scales and PReLU slopes get none of the three, whatever the optimizer's own settings. The
    weights of transposed convolutions form a group of their own, because their outputs lie along dim 1.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups: expected a torch.nn.Module, but got {type(model).__name__}")
    for name in regularisers.keys() - _OFF.keys():
        raise TypeError(f"param_groups: expected one of {list(_OFF)}, but got {name!r}")
    weights: dict[str, Any] = {"params": [], **regularisers}
    transposed: dict[str, Any] = {"params": [], **regularisers, "max_weight_norm_dim": 1}
    spared: dict[str, Any] = {"params": [], **_OFF}
    seen: set[Tensor] = set()
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if param in seen:
                continue
            seen.add(param)
            if (
                param.dim() < 2
                or name.startswith("bias")
                or name.endswith("bias")
                or isinstance(module, nn.LayerNorm | nn.RMSNorm)
            ):
                spared["params"].append(param)
            elif isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
                transposed["params"].append(param)
            else:
                weights["params"].append(param)
    return [group for group in (weights, transposed, spared) if group["params"]]

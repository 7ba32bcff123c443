"""Refuses a model with a LoRA or another adapter that the kernels would not run."""

from torch import nn

from yue2_kernels.layerwise.state import base_class

_READ_BY_KERNELS = ("_proj", "lm_head", "embed_tokens")
_KNOWN_PACKAGES = ("torch.nn.modules.", "orbitquant.", "yue2_kernels.")


def check_no_adapter(root: nn.Module) -> None:
    """Raise ValueError if a module inside `root` computes more than its weights say.

    The kernels read weights and call no module. So they would skip a wrapper such as PEFT's, a
    subclass of a linear layer, a parametrization, a hook and a replaced `forward`.
    """
    for name, module in root.named_modules():
        kind = base_class(module)
        if name.endswith(_READ_BY_KERNELS) and not kind.__module__.startswith(_KNOWN_PACKAGES):
            found = f"is a {kind.__module__}.{kind.__name__}"
        elif name and (module._forward_hooks or module._forward_pre_hooks):
            found = "has a forward hook"
        elif name and "forward" in vars(module):
            found = "has a replaced forward"
        else:
            continue
        raise ValueError(
            f"{name} {found}, which the kernels would ignore. If that is a LoRA, merge it into the "
            "BF16 weights before you use yue2_kernels; with PEFT, write pipe._model = "
            "PeftModel.from_pretrained(pipe._load_model(), folder).merge_and_unload()"
        )

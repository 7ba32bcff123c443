"""Each way of attaching a LoRA is refused with the way to merge it."""

import copy
import functools

import pytest
import torch
import yue2_model
from support import yue2  # noqa: F401 - installs the wheel
from torch import nn

import yue2_kernels as yk


class Wrapper(nn.Module):
    """As PEFT's, it shows the weight of the layer that it wraps."""

    def __init__(self, base_layer):
        super().__init__()
        self.base_layer, self.weight, self.bias = base_layer, base_layer.weight, None


class Subclass(nn.Linear):
    """As loralib's."""


WAYS = {
    "is a .*Wrapper": lambda mlp: setattr(mlp, "up_proj", Wrapper(mlp.up_proj)),
    "is a .*Subclass": lambda mlp: setattr(mlp.up_proj, "__class__", Subclass),
    "is a .*ParametrizedLinear": lambda mlp: nn.utils.parametrize.register_parametrization(
        mlp.up_proj, "weight", nn.Identity()
    ),
    "has a forward hook": lambda mlp: mlp.up_proj.register_forward_hook(print),
    "has a forward hoo.": lambda mlp: mlp.up_proj.register_forward_pre_hook(print),
    "has a replaced forward": lambda mlp: setattr(mlp.up_proj, "forward", torch.sin),
}


@functools.cache
def stock():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 8, "max_latent_frames": 8}
    return yue2_model.random_model("cpu", num_hidden_layers=1, **sizes)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("half", ["mlp", "nar_mlp"])
@pytest.mark.parametrize(
    "use",
    [
        lambda model: yk.install(model, "fast"),
        yk.quantize_model,
        lambda model: yk.quantize_model(model, w4a8=True),
        lambda model: yk.GraphDecoder(model, [[1]], 1),
    ],
)
def test_an_unmerged_lora_is_refused(way, half, use):
    model = copy.deepcopy(stock())
    WAYS[way](getattr(model.model.layers[0], half))
    with pytest.raises(ValueError, match=rf"layers\.0\.{half}\.up_proj {way}.*merge_and_unload"):
        use(model)

"""Writes this folder's files. Run it with the yue2_kernels wheel of commit 46859d1 installed.

The model has one layer in the mode `w4a8_small`. Its weights repeat, and most rows of its head and
of its embedding are zero, so that 830 MB compress to almost nothing.
"""

import json
import lzma
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from yue2.modeling_yue2 import YuE2Config, YuE2ForCausalLM

import yue2_kernels
from yue2_kernels import modes

HERE = Path(__file__).parent
torch.set_grad_enabled(False)
torch.manual_seed(0)
config = YuE2Config(num_hidden_layers=1, max_latent_frames=1)
with torch.device("meta"):
    model = YuE2ForCausalLM(config).bfloat16().eval()
for tensor in model.to_empty(device="cpu").state_dict().values():
    rows = tensor.zero_().view(-1, tensor.shape[-1])
    pattern = torch.randn(3, 384).repeat(1, 16)[:, : rows.shape[1]] / 40 + (tensor.dim() == 1)
    used = torch.arange(151850, 151870) if len(rows) == config.vocab_size else range(len(rows))
    rows[used] = pattern.bfloat16()[torch.as_tensor(used) % 3]
yue2_kernels.quantize_model(model, w4a8=True)
modes.convert(model, yue2_kernels.MODES["w4a8_small"])

config.to_json_file(HERE / "config.json")
pipe = SimpleNamespace(_model=model, model_dir=HERE, vae_dir=HERE, weights={"mot": "hashes"})
with tempfile.TemporaryDirectory() as scratch:
    yue2_kernels.save_quantized(pipe, saved := Path(scratch, "saved"))
    with saved.open("rb") as plain, lzma.open(HERE / "saved.safetensors.xz", "w", preset=2) as out:
        shutil.copyfileobj(plain, out)

model.lm_head._semantic_phase = True
tokens = torch.tensor([[151860, 151861, 151865]])
outputs = {
    "logits": model(tokens, use_cache=False).logits[0, :, 151852:151855],
    "nar_mlp": model.model.layers[0].nar_mlp(model.model.embed_tokens(tokens) * 40)[0, :, :3],
}
(HERE / "outputs.json").write_text(json.dumps({k: v.tolist() for k, v in outputs.items()}) + "\n")

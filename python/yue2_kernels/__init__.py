"""CUDA kernels for the YuE2 music model, and the runtime that uses them.

Most programs need only `accelerate`. docs/reference/yue2.md describes every name.
"""

from yue2_kernels import reference
from yue2_kernels.decode.decoder import GraphDecoder
from yue2_kernels.decode.generation import generate_tokens
from yue2_kernels.kernels.loading import (
    acoustic_kernel,
    decode_kernel,
    fused_kernel,
    kernel,
    kernel_dir,
    rms_kernel,
)
from yue2_kernels.layerwise.heads import (
    head_forward,
    install_int8_embed,
    install_int8_heads,
    install_w4_heads,
    use_w8a8_head_kernel,
)
from yue2_kernels.layerwise.nar_compile import install_nar_compile
from yue2_kernels.layerwise.profiles import (
    PROFILES,
    install,
    mlp_forward,
    norm_forward,
    project_qkv,
    project_qkv_cache,
)
from yue2_kernels.layerwise.projections import (
    down_project,
    install_epi_add,
    install_fused_gemv,
    install_triton_quant,
    install_wq,
    oproj_project,
    plain_project2,
    plain_project_fused,
    rms_project,
    rms_project2,
    rms_project_add,
    rms_project_fused,
)
from yue2_kernels.pipeline.acceleration import accelerate
from yue2_kernels.pipeline.conversion import quantize_model
from yue2_kernels.pipeline.modes import MODES, AppliedFlags, apply_mode
from yue2_kernels.pipeline.saved_models import save_quantized
from yue2_kernels.pipeline.songs import generate_songs
from yue2_kernels.vocabulary import ABC_END, CODEC_OFFSET, CODEC_SIZE, EOD, MUSIC_END

__all__ = [
    "ABC_END",
    "CODEC_OFFSET",
    "CODEC_SIZE",
    "EOD",
    "MODES",
    "MUSIC_END",
    "PROFILES",
    "AppliedFlags",
    "GraphDecoder",
    "accelerate",
    "acoustic_kernel",
    "apply_mode",
    "decode_kernel",
    "down_project",
    "fused_kernel",
    "generate_songs",
    "generate_tokens",
    "head_forward",
    "install",
    "install_epi_add",
    "install_fused_gemv",
    "install_int8_embed",
    "install_int8_heads",
    "install_nar_compile",
    "install_triton_quant",
    "install_w4_heads",
    "install_wq",
    "kernel",
    "kernel_dir",
    "mlp_forward",
    "norm_forward",
    "oproj_project",
    "plain_project2",
    "plain_project_fused",
    "project_qkv",
    "project_qkv_cache",
    "quantize_model",
    "reference",
    "rms_kernel",
    "rms_project",
    "rms_project2",
    "rms_project_add",
    "rms_project_fused",
    "save_quantized",
    "use_w8a8_head_kernel",
]

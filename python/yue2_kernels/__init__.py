"""CUDA kernels for the YuE2 music model, and the runtime that uses them.

Most programs need only `accelerate`. docs/reference/yue2.md describes every name.
"""

from yue2_kernels import reference as reference
from yue2_kernels.decode.decoder import GraphDecoder as GraphDecoder
from yue2_kernels.decode.generation import generate_tokens as generate_tokens
from yue2_kernels.kernels.loading import acoustic_kernel as acoustic_kernel
from yue2_kernels.kernels.loading import decode_kernel as decode_kernel
from yue2_kernels.kernels.loading import fused_kernel as fused_kernel
from yue2_kernels.kernels.loading import kernel as kernel
from yue2_kernels.kernels.loading import kernel_dir as kernel_dir
from yue2_kernels.kernels.loading import rms_kernel as rms_kernel
from yue2_kernels.layerwise.heads import head_forward as head_forward
from yue2_kernels.layerwise.heads import install_int8_embed as install_int8_embed
from yue2_kernels.layerwise.heads import install_int8_heads as install_int8_heads
from yue2_kernels.layerwise.heads import install_w4_heads as install_w4_heads
from yue2_kernels.layerwise.heads import use_w8a8_head_kernel as use_w8a8_head_kernel
from yue2_kernels.layerwise.nar_compile import install_nar_compile as install_nar_compile
from yue2_kernels.layerwise.profiles import PROFILES as PROFILES
from yue2_kernels.layerwise.profiles import install as install
from yue2_kernels.layerwise.profiles import mlp_forward as mlp_forward
from yue2_kernels.layerwise.profiles import norm_forward as norm_forward
from yue2_kernels.layerwise.profiles import project_qkv as project_qkv
from yue2_kernels.layerwise.profiles import project_qkv_cache as project_qkv_cache
from yue2_kernels.layerwise.projections import down_project as down_project
from yue2_kernels.layerwise.projections import install_epi_add as install_epi_add
from yue2_kernels.layerwise.projections import install_fused_gemv as install_fused_gemv
from yue2_kernels.layerwise.projections import install_triton_quant as install_triton_quant
from yue2_kernels.layerwise.projections import install_wq as install_wq
from yue2_kernels.layerwise.projections import oproj_project as oproj_project
from yue2_kernels.layerwise.projections import plain_project2 as plain_project2
from yue2_kernels.layerwise.projections import plain_project_fused as plain_project_fused
from yue2_kernels.layerwise.projections import rms_project as rms_project
from yue2_kernels.layerwise.projections import rms_project2 as rms_project2
from yue2_kernels.layerwise.projections import rms_project_add as rms_project_add
from yue2_kernels.layerwise.projections import rms_project_fused as rms_project_fused
from yue2_kernels.pipeline.acceleration import accelerate as accelerate
from yue2_kernels.pipeline.conversion import quantize_model as quantize_model
from yue2_kernels.pipeline.modes import MODES as MODES
from yue2_kernels.pipeline.modes import AppliedFlags as AppliedFlags
from yue2_kernels.pipeline.modes import apply_mode as apply_mode
from yue2_kernels.pipeline.saved_models import save_quantized as save_quantized
from yue2_kernels.pipeline.songs import generate_songs as generate_songs
from yue2_kernels.pipeline.start_up import quick_start as quick_start
from yue2_kernels.vocabulary import ABC_END as ABC_END
from yue2_kernels.vocabulary import CODEC_OFFSET as CODEC_OFFSET
from yue2_kernels.vocabulary import CODEC_SIZE as CODEC_SIZE
from yue2_kernels.vocabulary import EOD as EOD
from yue2_kernels.vocabulary import MUSIC_END as MUSIC_END

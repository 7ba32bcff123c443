"""Lists the FlashInfer modules that vLLM loads by default for each kind of model.

These follow the order in which vLLM 0.22, 0.30 and 0.35 try their kernels.
"""

from enginekiln.engines import flashinfer
from enginekiln.engines.engine import ModuleSet
from enginekiln.engines.flashinfer import (
    DATACENTER_BLACKWELL,
    DESKTOP_BLACKWELL,
    HOPPER,
    THOR,
    TURING,
)
from enginekiln.gpu.arch import Arch

Release = tuple[int, ...]

# The last release that is known to make the older choices below.
_OLD = (0, 22)
_GEMM = "flashinfer.jit.gemm.core.gen_gemm_sm100_module_cutlass_{}()"
# Its DeepGEMM kernels are compiled for each shape at run time, by nvcc.
_BLOCK_FP8_SM90 = "fp8_blockscale_gemm_sm90"
# For BF16 queries, pages of 16 tokens, heads of size 128, and 4 or 8 query heads for each KV head.
_XQA = tuple(
    "flashinfer.jit.xqa.gen_xqa_module"
    f"(torch.bfloat16, torch.float8_e4m3fn, 16, 128, {ratio}, False, torch.bfloat16)"
    for ratio in (4, 8)
)


def _fp8(arch: Arch, _release: Release) -> tuple[str, ...]:
    # On Blackwell, the autotuner tries both CUTLASS and cuBLAS for per-tensor scales.
    return {
        HOPPER: (_BLOCK_FP8_SM90,),
        DATACENTER_BLACKWELL: (_GEMM.format("fp8"), flashinfer.CUBLAS_GEMM),
        THOR: (_GEMM.format("fp8"), flashinfer.CUBLAS_GEMM),
        DESKTOP_BLACKWELL: ("gemm_sm120", flashinfer.CUBLAS_GEMM),
    }.get(arch.major, ())


def _fp8_kv(arch: Arch, release: Release) -> tuple[str, ...]:
    # These read an FP8 cache with FlashAttention 3, and with kernels that FlashInfer downloads.
    # Turing has no BF16, which these modules are for.
    if arch.major in (HOPPER, DATACENTER_BLACKWELL) or arch.major <= TURING:
        return ()
    decodes_with_xqa = arch.major == DESKTOP_BLACKWELL and release > _OLD
    return (flashinfer.FP8_KV_PREFILL, *(_XQA if decodes_with_xqa else ()))


def _nvfp4(arch: Arch, release: Release) -> tuple[str, ...]:
    # Older GPUs use Marlin, and later releases use the CuTe DSL on sm100.
    return {
        DATACENTER_BLACKWELL: () if release > _OLD else (_GEMM.format("fp4"),),
        DESKTOP_BLACKWELL: (flashinfer.FP4_GEMM_SM120, flashinfer.FUSED_MOE_SM120),
    }.get(arch.major, ())


def _moe(arch: Arch, release: Release) -> tuple[str, ...]:
    # On Hopper, later releases try FlashInfer's CUTLASS kernels last for BF16 and block FP8.
    return {
        HOPPER: () if release > _OLD else (flashinfer.FUSED_MOE_SM90,),
        DESKTOP_BLACKWELL: (flashinfer.FUSED_MOE_SM120,),
    }.get(arch.major, ())


def _deepseek_v4(arch: Arch, release: Release) -> tuple[str, ...] | None:
    # FlashMLA, which is in vLLM's own wheel, runs only on sm90 and sm100.
    return {
        HOPPER: (_BLOCK_FP8_SM90,),
        DATACENTER_BLACKWELL: (),
        DESKTOP_BLACKWELL: (flashinfer.SPARSE_MLA_SM120,) if release > _OLD else None,
    }.get(arch.major)


SETS: dict[str, ModuleSet] = {
    "fp8": _fp8,
    "fp8-kv": _fp8_kv,
    "nvfp4": _nvfp4,
    "moe": _moe,
    "deepseek-v4": _deepseek_v4,
}

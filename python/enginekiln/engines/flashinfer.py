"""Describes FlashInfer, which compiles its kernels at run time from the sources in its wheel."""

from enginekiln.engines.engine import Engine, Jit, StartupCompile
from enginekiln.gpu.arch import Arch

NAME = "flashinfer-python"
SAMPLING = StartupCompile("FlashInfer's sampling", ("sampling",))
ATTENTION = StartupCompile("FlashInfer's attention", ("batch_prefill*", "batch_decode*"))
# The runtime's packages that prebuilding reads: those that generators import, and those with
# headers. Without them, a lane's FlashInfer is too old to prebuild for.
GENERATOR_TOOLS = ("filelock", "jinja2", "markupsafe", "packaging")
HEADER_TOOLS = ("apache-tvm-ffi", "nvidia-curand")
# These are large downloads, and no module that is prebuilt by default needs their headers.
MORE_HEADER_TOOLS = ("nvidia-cublas", "nvidia-cuda-nvrtc")
# The major numbers of the architectures.
TURING, HOPPER, DATACENTER_BLACKWELL, THOR, DESKTOP_BLACKWELL = 7, 9, 10, 11, 12

# Modules that both engines' sets hold.
CUBLAS_GEMM = "gemm"
FP4_GEMM_SM120 = "flashinfer.jit.gemm.core.gen_gemm_sm120_module_cutlass_fp4()"
FP8_KV_PREFILL = "batch_prefill_bf16_e4m3_128"  # With an FP8 cache, decoding uses it too.
FUSED_MOE_SM90, FUSED_MOE_SM120 = "cutlass_fused_moe_sm90", "cutlass_fused_moe_sm120"
SPARSE_MLA_SM120 = "sparse_mla_sm120"


def downloaded_attention(arch: Arch | None) -> list[StartupCompile]:
    """Report TensorRT-LLM's attention where engines default to it, as it cannot be prebuilt."""
    is_default = arch and arch.major == DATACENTER_BLACKWELL
    return [StartupCompile(f"the default attention of {arch}")] if is_default else []


def _affects_jit(path: str, data: bytes | None) -> bool:
    """Say whether a patched file, or a deleted one, can change the compiled kernels."""
    generates = path.startswith(("flashinfer/jit/", "flashinfer/data/"))
    return generates or not path.endswith(".py") or data is None or b"gen_jit_spec" in data


ENGINE = Engine(
    NAME,
    "flashinfer",
    aliases=("flashinfer",),
    moved=(("csrc/", "flashinfer/data/csrc/"), ("include/", "flashinfer/data/include/")),
    isolation="isolate_flashinfer({patch_set!r}, changes_kernels={changes_kernels})",
    affects_jit=_affects_jit,
    jit=Jit(
        "flashinfer_describer",
        shared_headers=tuple(f"flashinfer/data/{name}/" for name in ("cccl", "cutlass", "spdlog")),
    ),
    compiles_at_launch=lambda _launch: [SAMPLING],
)

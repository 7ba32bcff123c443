"""Describes SGLang: its layout, its server, and the kernels that it compiles at start-up."""

from collections.abc import Iterator

from enginekiln.engines import flashinfer
from enginekiln.engines.api import ALTERNATIVES, Api, FlagValue, Post, Reply, Token
from enginekiln.engines.engine import (
    CacheFiles,
    Engine,
    Jit,
    JitModules,
    Launch,
    ModuleSet,
    Server,
    StartupCompile,
)
from enginekiln.gpu.arch import Arch

_HEAD_SIZES = (64, 128)
_ATTENTION = (
    *(f"batch_{phase}_bf16_{size}" for phase in ("prefill", "decode") for size in _HEAD_SIZES),
    "cascade",
)
# On these, the default attention is FlashAttention 3 or TensorRT-LLM's, and not FlashInfer's.
_OWN_ATTENTION = (9, 10)
# KV heads times their size, for the common models and their tensor-parallel shares.
_CACHE_ROWS = (64, 128, 192, 256, 320, 512, 1024, 2048, 4096)
_KERNELS = (
    "activation_bf16",
    "clamp_position_i64",
    "clamp_position_i32",
    *(f"{kind}_bf16_{size}" for kind in ("rope", "qknorm") for size in _HEAD_SIZES),
    *(f"kvcache_bf16_{row}" for row in _CACHE_ROWS),
)


def _flashinfer_modules(arch: Arch) -> tuple[str, ...]:
    return ("sampling", *(() if arch.major in _OWN_ATTENTION else _ATTENTION))


def _nvfp4(arch: Arch, _release: tuple[int, ...]) -> tuple[str, ...]:
    # Older GPUs use Marlin. sm100 uses the CuTe DSL, and kernels that it downloads.
    modules = (flashinfer.FP4_GEMM_SM120, "fp4_quantization_sm120f", flashinfer.FUSED_MOE_SM120)
    return modules if arch.major == flashinfer.DESKTOP_BLACKWELL else ()


def _deepseek_v4(arch: Arch, _release: tuple[int, ...]) -> tuple[str, ...] | None:
    # Its MXFP4 experts run on FlashInfer's fused MoE, which on sm120 takes MXFP8 activations.
    desktop = (flashinfer.SPARSE_MLA_SM120, flashinfer.FUSED_MOE_SM120, "mxfp8_quantization_sm100")
    return {
        flashinfer.HOPPER: (flashinfer.FUSED_MOE_SM90,),
        flashinfer.DATACENTER_BLACKWELL: (),
        flashinfer.DESKTOP_BLACKWELL: desktop,
    }.get(arch.major)


# These hold FlashInfer's modules only. SGLang's own kernels depend on the model's shapes.
_SETS: dict[str, ModuleSet] = {
    "fp8": lambda arch, _: (flashinfer.CUBLAS_GEMM,) if arch.major >= flashinfer.HOPPER else (),
    "fp8-kv": lambda arch, _: () if arch.major in _OWN_ATTENTION else (flashinfer.FP8_KV_PREFILL,),
    "nvfp4": _nvfp4,
    "moe": lambda _arch, _: (),  # BF16 and FP8 experts run on Triton.
    "deepseek-v4": _deepseek_v4,
}


def _compiles_at_launch(launch: Launch) -> Iterator[StartupCompile]:
    if "sglang-prebuilt" not in launch.packages:
        yield StartupCompile("SGLang's own kernels")
    if flashinfer.NAME in launch.packages:
        yield flashinfer.SAMPLING
        yield from flashinfer.downloaded_attention(launch.arch)
        if launch.arch and launch.arch.major not in _OWN_ATTENTION:
            yield flashinfer.ATTENTION


def _tokens(listed: list[tuple[float | None, int, None]]) -> list[Token]:
    return [Token(token, logprob) for logprob, token, _text in listed]


def _complete(post: Post, prompt: str, length: int) -> Reply:
    greedy = {"temperature": 0, "max_new_tokens": length}
    fields = {"return_logprob": True, "top_logprobs_num": ALTERNATIVES}
    about = (reply := post("/generate", text=prompt, sampling_params=greedy, **fields))["meta_info"]
    steps = list(map(_tokens, about["output_top_logprobs"]))
    return Reply(reply["text"], _tokens(about["output_token_logprobs"]), steps)


def _score(post: Post, text: str) -> list[Token]:
    greedy = {"temperature": 0, "max_new_tokens": 1}
    fields = {"return_logprob": True, "logprob_start_len": 0}
    reply = post("/generate", text=text, sampling_params=greedy, **fields)
    return _tokens(reply["meta_info"]["input_token_logprobs"][1:])


def _benchmark_arguments(_value_of: FlagValue) -> list[str]:
    # Its dataset `random` downloads conversations. With this ratio, all lengths are as given.
    return ["--backend=sglang", "--dataset-name=random-ids", "--random-range-ratio=1"]


_API = Api(
    _complete,
    _score,
    ("sglang.benchmark.serving", "sglang.bench_serving"),
    _benchmark_arguments,
    "--output-file",
    memory_flag="--mem-fraction-static",
    memory_shares=(0.4, 0.7),  # Each is a fraction of the memory that is free at the launch.
)
ENGINE = Engine(
    "sglang",
    "sglang",
    serves=True,
    repository="https://github.com/sgl-project/sglang",
    moved=(("python/sglang/kernels/aot/", "sgl-kernel/"), ("python/sglang/", "sglang/")),
    native=("sgl-kernel/", "rust/", "proto/", "sgl-model-gateway/"),
    other_devices=("sgl-kernel/csrc/cpu/",),
    image_paths=("/sgl-workspace/sglang/python", "/opt/sglang/python"),
    image_folders={"lmsysorg/sglang": "/sgl-workspace/sglang"},
    isolation="isolate_sglang({patch_set!r})",
    jit=Jit(
        "sglang_describer",
        read=("kernels/", "srt/environ"),
        has_small_modules=True,
        wheel="sglang_prebuilt",
        lookup="sglang_lookup",
        flag_sources="kernels/jit/utils/**/*.py",
    ),
    prebuild=(
        JitModules(flashinfer.NAME, _flashinfer_modules),
        JitModules("sglang", lambda _arch: _KERNELS),
    ),
    module_sets=_SETS,
    compiles_at_launch=_compiles_at_launch,
    cache_files=CacheFiles(r"cute_aot/.*|flashinfer/autotune/.*", r"torch_compile_cache/.*"),
    server=Server(
        ("python3", "-m", "sglang.launch_server"),
        30000,
        runs_commands=True,
        model_flag=("--model-path",),
        api=_API,
        other_commands=(("sglang", "serve"),),
    ),
)

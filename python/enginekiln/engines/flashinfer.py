"""FlashInfer, which compiles its kernels at run time from the sources in its wheel."""

from enginekiln.engines.engine import Compile, Engine, Generators
from enginekiln.gpu.arch import Arch

NAME = "flashinfer-python"
SAMPLING = Compile("FlashInfer's sampling", ("sampling",))
ATTENTION = Compile("FlashInfer's attention", ("batch_prefill*", "batch_decode*"))
# Without these, a lane's FlashInfer is too old to prebuild for.
TOOLS = (
    "apache-tvm-ffi",
    "filelock",
    "jinja2",
    "markupsafe",
    "ninja",
    "nvidia-curand",
    "packaging",
)
_DATACENTER_BLACKWELL = 10


def downloaded_attention(arch: Arch | None) -> list[Compile]:
    """TensorRT-LLM's, where the engines default to it. It cannot be prebuilt."""
    is_default = arch and arch.major == _DATACENTER_BLACKWELL
    return [Compile(f"the default attention of {arch}")] if is_default else []


def _steers_jit(path: str, data: bytes | None) -> bool:
    generates = path.startswith(("flashinfer/jit/", "flashinfer/data/"))
    return generates or not path.endswith(".py") or data is None or b"gen_jit_spec" in data


ENGINE = Engine(
    NAME,
    "flashinfer",
    aliases=("flashinfer",),
    moved=(("csrc/", "flashinfer/data/csrc/"), ("include/", "flashinfer/data/include/")),
    isolation="isolate_flashinfer({patch_set!r}, changes_kernels={changes_kernels})",
    steers_jit=_steers_jit,
    generators=Generators(
        TOOLS,
        tools_for_listed=("nvidia-cublas", "nvidia-cuda-nvrtc"),
        shared_headers=tuple(f"flashinfer/data/{name}/" for name in ("cccl", "cutlass", "spdlog")),
    ),
    compiles_at_launch=lambda _launch: [SAMPLING],
)

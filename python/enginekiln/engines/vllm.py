"""Describes vLLM: its layout, its server, and what it compiles or works out at start-up."""

import re
from collections.abc import Iterator

from enginekiln.engines import flashinfer, vllm_modules
from enginekiln.engines.api import ALTERNATIVES, Api, FlagValue, Post, Reply, Token
from enginekiln.engines.engine import (
    CacheFiles,
    Engine,
    JitModules,
    Launch,
    OptionalPart,
    Server,
    StartupCompile,
    WarmCache,
)
from enginekiln.engines.external import FLASH_ATTENTION

_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
_COMPLETIONS = "/v1/completions"
_TOKENIZER_FLAGS = ("--tokenizer", "--tokenizer-mode")


def _samples_with_flashinfer(launch: Launch) -> bool:
    if _SAMPLER in launch.variables:
        return launch.variables[_SAMPLER].strip() != "0"
    # Older releases do so only on request.
    return not re.search(rf"{_SAMPLER}:.*= (None|False)$", launch.text_of("envs.py"), re.M)


def _compiles_at_launch(launch: Launch) -> Iterator[StartupCompile]:
    if flashinfer.NAME in launch.packages:
        yield from [flashinfer.SAMPLING] if _samples_with_flashinfer(launch) else []
        yield from flashinfer.downloaded_attention(launch.arch)


def _complete(post: Post, prompt: str, length: int) -> Reply:
    def token(name: str, logprob: float | None) -> Token:
        return Token(int(name.removeprefix("token_id:")), logprob)

    # A model's generation_config.json may set a penalty, which even a greedy reply obeys.
    fields = {"temperature": 0, "repetition_penalty": 1, "return_tokens_as_token_ids": True}
    reply = post(_COMPLETIONS, prompt=prompt, max_tokens=length, logprobs=ALTERNATIVES, **fields)
    listed = (choice := reply["choices"][0])["logprobs"]
    return Reply(
        choice["text"],
        list(map(token, listed["tokens"], listed["token_logprobs"])),
        [[token(*item) for item in step.items()] for step in listed["top_logprobs"]],
    )


def _score(post: Post, text: str) -> list[Token]:
    reply = post(_COMPLETIONS, prompt=text, max_tokens=1, temperature=0, prompt_logprobs=0)
    # At each step, the prompt's own token is the first.
    steps = (next(iter(step.items())) for step in reply["choices"][0]["prompt_logprobs"][1:])
    return [Token(int(token), listed["logprob"]) for token, listed in steps]


def _benchmark_arguments(value_of: FlagValue) -> list[str]:
    words = ["bench", "serve", "--dataset-name=random", "--ignore-eos", "--temperature=0"]
    words += [f"{flag}={value_of(flag)}" for flag in _TOKENIZER_FLAGS if value_of(flag)]
    trusts = value_of("--trust-remote-code") is not None
    return [*words, "--save-result", *["--trust-remote-code"] * trusts]


_API = Api(
    _complete,
    _score,
    ("vllm.entrypoints.cli.main",),
    _benchmark_arguments,
    "--result-filename",
    memory_flag="--gpu-memory-utilization",
    memory_shares=(0.4, 0.4),
    key_variable="VLLM_API_KEY",
)
_RUST = OptionalPart(
    "Rust frontend and tool parsers",
    "vllm-rs",
    ("rust/", "rust-toolchain.toml", "build_rust.sh"),
    r"vllm/(vllm-rs|_rust_[^/]*\.so)",
)
ENGINE = Engine(
    "vllm",
    "vllm",
    serves=True,
    native=("csrc/", "cmake/", "CMakeLists.txt", FLASH_ATTENTION.folder, *_RUST.sources),
    optional=(_RUST,),
    repository="https://github.com/vllm-project/vllm",
    other_devices=(
        *("csrc/cpu/", "cmake/cpu_extension.cmake"),
        *("csrc/rocm/", "csrc/quickreduce/", "cmake/hipify.py"),
    ),
    uses_sdist=True,
    compiles=True,
    externals=(FLASH_ATTENTION,),
    requirements=tuple(
        f"requirements{joint}{name}.txt" for joint in "/-" for name in ("cuda", "common")
    ),
    tested_locks=("requirements/test/cuda.txt", "requirements/test.txt"),
    image_folders={"vllm/vllm-openai": "/vllm-workspace"},
    isolation="isolate_vllm({patch_set!r}, [gpu.arch for gpu in GPUS])",
    prebuild=(
        JitModules(flashinfer.NAME, lambda _arch: ("sampling",)),
        WarmCache("vllm_prebuilt", collector="model_infos", installer="vllm_warm_cache"),
    ),
    module_sets=vllm_modules.SETS,
    compiles_at_launch=_compiles_at_launch,
    cache_files=CacheFiles(
        for_any_launch=r"flashinfer_autotune_cache/.*|modelinfos/[^.].*|.*/inductor_cache/.*",
        # The file of factors lists the launch's variables, and nothing reads it.
        for_this_launch=r"startup_plan/.*|torch_compile_cache/(?!.*cache_key_factors).*",
        # The engine's process need not import everything again, or profile the memory again.
        variables={"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ENABLE_STARTUP_PLAN": "1"},
    ),
    server=Server(
        ("vllm", "serve"),
        8000,
        api=_API,
        other_commands=(("python3", "-m", "vllm.entrypoints.openai.api_server"),),
    ),
)

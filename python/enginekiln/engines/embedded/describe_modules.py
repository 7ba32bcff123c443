"""Asks an unpacked FlashInfer or SGLang how it would compile its JIT modules.

It runs in a process of its own, in a scratch folder with the packages in `site`, and writes
`answer.json` there. The package's own generators run. Whatever else they import, torch above all,
is replaced by stubs, because it takes gigabytes and they read only a few names from it.
"""

import ast
import dataclasses
import importlib
import importlib.abc
import importlib.machinery
import inspect
import json
import os
import re
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SITE = Path("site").resolve()
_DTYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "e4m3": "float8_e4m3fn",
    "i32": "int32",
    "i64": "int64",
}
_ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8, "uint8": 1}
_ITEM_SIZES |= {"float8_e4m3fn": 1, "float8_e5m2": 1}
# Their `__init__` would import the whole package, so it is not run.
_EMPTY_PACKAGES = re.compile(r"flashinfer|sglang|sglang\.srt|sglang\.kernels(\.ops(\.\w+)?)?")
_REAL_SGLANG = re.compile(r"sglang\.(srt\.environ|kernels\.(jit|ops)\b.*)")
_ATTENTION = re.compile(
    r"batch_(prefill|decode)_(bf16|f16)(?:_(e4m3))?_(64|128|256)(_swa)?(_softcap)?(_fa3)?"
)
_ATTENTION_FORM = "batch_{prefill,decode}_{bf16,f16}[_e4m3]_{64,128,256}[_swa][_softcap][_fa3]"
_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")

Answer = dict[str, str]


class AbsentError(Exception):
    """This release has no such module."""


class Stub(types.ModuleType):
    """Acts as any module, value, decorator or base class. It is false, and prints as `<stub`."""

    __path__: list[str] = []  # noqa: RUF012 - as a package's

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return stub(f"{self.__name__}.{name}")

    def __call__(self, *arguments: object, **_: object) -> object:
        decorates = len(arguments) == 1 and isinstance(arguments[0], types.FunctionType | type)
        return arguments[0] if decorates else self

    def __mro_entries__(self, _: object) -> tuple[()]:
        return ()

    def _itself(self, _: object) -> "Stub":
        return self

    __getitem__ = __or__ = __ror__ = _itself

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"<stub {self.__name__}>"


class Dtype(Stub):
    """A stub that prints as torch's types do, because FlashInfer's file names hold that text."""

    def __repr__(self) -> str:
        return self.__name__


_STUBS: dict[str, Any] = {}


def stub(name: str) -> Any:  # noqa: ANN401 - it stands for anything
    """Return the one stub for a dotted name."""
    return _STUBS.setdefault(name, Stub(name))


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that returns a stub for every module which the generators can do without."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        top, folder = name.partition(".")[0], SITE / name.replace(".", "/")
        if _EMPTY_PACKAGES.fullmatch(name) and folder.is_dir():
            spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder)]
            return spec
        # FlashInfer asks whether its optional parts are installed.
        is_real = top in sys.stdlib_module_names or top.startswith(("_", "flashinfer"))
        is_real |= top in ("filelock", "jinja2", "markupsafe", "packaging", "sglang_prebuilt")
        is_real |= top == "org" or bool(_REAL_SGLANG.fullmatch(name))
        return None if is_real else importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        module: types.ModuleType = stub(spec.name)
        return module

    def exec_module(self, module: types.ModuleType) -> None:
        pass


class Struct:
    """As much of msgspec's Struct as SGLang's build description uses."""

    def __init_subclass__(cls, **_: object) -> None:
        dataclasses.dataclass(cls)


def _install_stubs(capabilities: list[tuple[int, int]], cuda: str) -> None:
    """Install the import hook, and make the stub of torch report these GPUs and this CUDA."""
    torch, paths = stub("torch"), stub("tvm_ffi.libinfo")
    for name, size in _ITEM_SIZES.items():
        dtype = Dtype(f"torch.{name}")
        vars(dtype)["itemsize"] = size
        setattr(torch, name, dtype)
    torch.half, torch.float, torch.int = torch.float16, torch.float32, torch.int32
    torch.dtype, torch.Tensor = Dtype, type("Tensor", (), {})
    torch._C._GLIBCXX_USE_CXX11_ABI = True
    torch.version.cuda, torch.version.hip, torch.version.musa = cuda, None, None
    torch.cuda.device_count = lambda: len(capabilities)
    torch.cuda.get_device_capability = lambda index=0: capabilities[index or 0]
    paths.find_include_path = paths.find_dlpack_include_path = lambda: f"{SITE}/tvm_ffi/include"
    paths.find_libtvm_ffi = lambda: f"{SITE}/tvm_ffi/lib/libtvm_ffi.so"
    stub("msgspec").Struct = Struct
    stub("sglang.srt.utils.common").get_cuda_version = lambda: tuple(map(int, cuda.split(".")))
    sys.path.insert(0, str(SITE))
    sys.meta_path.insert(0, Finder())


def _dtype(short: str) -> object:
    return getattr(sys.modules["torch"], _DTYPES[short])


def _call(module: str, functions: Sequence[str], *arguments: object) -> Any:  # noqa: ANN401
    """Call the first of these functions that the release has and that takes these arguments."""
    path = SITE / module.replace(".", "/")
    if path.is_dir() or path.with_suffix(".py").exists():
        loaded = importlib.import_module(module)
        for function in filter(None, (vars(loaded).get(name) for name in functions)):
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                continue
            return function(*arguments)
    raise AbsentError(f"{module} has no {functions[-1]} for it")


def _plain_generators() -> dict[str, str]:
    """Find FlashInfer's `gen_NAME_module` functions that need no arguments, and their modules."""
    found = {}
    for path in sorted(SITE.glob("flashinfer/jit/**/*.py")):
        module = ".".join(path.relative_to(SITE).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.parse(path.read_bytes()).body:
            is_plain = isinstance(node, ast.FunctionDef) and len(node.args.args) == len(
                node.args.defaults
            )
            if is_plain and (match := re.fullmatch(r"gen_(\w+)_module", getattr(node, "name", ""))):
                found[match[1]] = module
    return found


def _flashinfer_spec(name: str, plain: dict[str, str]) -> Any:  # noqa: ANN401
    """Return FlashInfer's build description for one of our module names."""
    if name in plain:
        return _call(plain[name], [f"gen_{name}_module"])
    if name in _ACTIVATIONS:
        kind = name.removesuffix("_and_mul")
        return _call("flashinfer.jit.activation", ["gen_act_and_mul_module"], kind)
    match = _ATTENTION.fullmatch(name)
    if not match or (match[1] == "decode" and match[7]):
        known = " ".join([*sorted([*plain, *_ACTIVATIONS]), _ATTENTION_FORM])
        raise AbsentError(f"FlashInfer has no module of that name. It has: {known}")
    phase, query, cache, size, window, softcap, hopper = match.groups()
    types = map(_dtype, (query, cache or query, query, "i32"))
    shape = (*types, int(size), int(size), 0, bool(window), bool(softcap))
    module = "flashinfer.jit.attention.modules"
    if phase == "decode":
        return _call(module, ["gen_batch_decode_module"], *shape)
    # From 0.7 on, FlashInfer loads FlashAttention 2 in parts, of which this is the usual one.
    functions = ["_gen_batch_prefill_primary_module"] * (not hopper) + ["gen_batch_prefill_module"]
    return _call(module, functions, "fa3" if hopper else "fa2", *shape, False)


def flashinfer_describer() -> Callable[[str], Answer]:
    """Return a function that writes a FlashInfer module's ninja file, and says where it is."""
    plain = _plain_generators()

    def describe(name: str) -> Answer:
        spec = _flashinfer_spec(name, plain)
        spec.write_ninja()
        library = f"flashinfer/data/aot/{spec.name}/{spec.name}.so"
        return {"library": library, "ninja": str(spec.ninja_path)}

    return describe


def _load_sglang_kernel(name: str) -> None:
    """Make SGLang start to load the kernel that one of our module names means."""
    kind, short, size = re.findall(r"^(\w+?)_(bf16|f16|i32|i64)_?(\d*)$", name)[0]
    dtype: Any = _dtype(short)
    width = int(size or 0)
    module, function, *arguments = {
        "activation": ("activation.activation", "activation_module", dtype),
        "clamp_position": ("attention.clamp_position", "_jit_clamp_position_module", dtype),
        "rope": ("attention.rope", "_jit_fused_rope_module", True, width, dtype, dtype),
        "qknorm": ("layernorm.norm", "_jit_qknorm_module", width, dtype),
        "kvcache": ("kvcache.kvcache", "_jit_kvcache_module", *[width * dtype.itemsize] * 2, 0),
    }[kind]
    _call(f"sglang.kernels.ops.{module}", [function], *arguments)


def sglang_describer() -> Callable[[str], Answer]:
    """Return a function that writes an SGLang kernel's ninja file, and says where it is."""

    class DescribedError(Exception):
        """Ends `load_jit` where it would look for a build."""

    def stop(spec: object, *, build_file: str) -> None:
        raise DescribedError(spec, build_file)

    def describe(name: str) -> Answer:
        lookup = importlib.import_module("sglang_prebuilt")
        if not (SITE / lookup.LOADER.replace(".", "/")).with_suffix(".py").exists():
            raise AbsentError(f"there is no {lookup.LOADER}")
        importlib.import_module(lookup.LOADER).cache.compute_build_key = stop
        try:
            _load_sglang_kernel(name)
        except DescribedError as described:
            spec, build_file = described.args
        else:
            raise AbsentError("SGLang does not compile it")
        folder = Path("generated", name).resolve()
        folder.mkdir(parents=True)
        (folder / "build.ninja").write_text(build_file)
        for unit in spec.translation_units():
            if unit.source is not None:
                (folder / unit.filename).write_text(unit.source)
        library, key = f"sglang_prebuilt/{name}.so", lookup.key_of(spec, SITE)
        return {"library": library, "ninja": str(folder / "build.ninja"), "key": key}

    return describe


def main(describer: str, capabilities: str, cuda: str, *names: str) -> None:
    """Describe each module with the function named `describer`, and record any failure."""
    os.environ |= {"HOME": os.getcwd(), "CUDA_HOME": os.path.abspath("cuda")}
    _install_stubs([divmod(int(number), 10) for number in capabilities.split(",")], cuda)
    importlib.import_module("torch")
    describe = globals()[describer]()
    answers = {}
    for name in names:
        try:
            answers[name] = describe(name)
        except AbsentError as error:
            answers[name] = {"absent": str(error)}
        except Exception as error:
            answers[name] = {"failed": f"{type(error).__name__}: {error}"}
    Path("answer.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Asks an unpacked FlashInfer or SGLang how it would compile its JIT modules.

It runs in a process of its own, in a scratch folder with the packages in `site`. It reads a list of
modules from `request.json`, and writes `answer.json`. The package's own generators run. Whatever
else they import, torch above all, is replaced by stubs, because it takes gigabytes and they read
only a few names from it.

A module is a short name, or a call in Python's syntax, which is parsed and never evaluated:

    flashinfer.jit.activation.gen_act_and_mul_module('silu')
    sglang.kernels.ops.layernorm.norm._jit_qknorm_module(128, torch.bfloat16)
    sglang.kernels.jit.utils.compile.loader.load_jit('qknorm', '128', 'true', 'bf16_t',
        cuda_files=['elementwise/qknorm.cuh'],
        cuda_wrappers=[('qknorm', 'QKNormKernel<128, true, bf16_t>::run')])

The function has its full dotted name. FlashInfer's must be named `gen_*` or `_gen_*`, and SGLang's
must be under `sglang.kernels`. An argument, positional or by keyword, is a literal, `torch.DTYPE`,
the full dotted name of a member of one of the package's enums, or a list, tuple or dict of those.
In a string, `{site}` stands for the site-packages folder, as in `'{site}/sglang/kernels/jit/a.cuh'`
or `'-I{site}/sglang/kernels'`. `load_jit` takes just what the kernel passes to it: its positional
arguments as strings or numbers, and paths as strings. It adds the architecture's flags itself.
"""

import ast
import dataclasses
import enum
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
_ITEM_SIZES |= {"float8_e4m3fn": 1, "float8_e5m2": 1, "float8_e8m0fnu": 1, "float4_e2m1fn_x2": 1}
_ITEM_SIZES |= {"bool": 1, "int8": 1, "int16": 2, "uint16": 2, "uint32": 4, "uint64": 8}
_ITEM_SIZES |= {"float64": 8}
# Their `__init__` would import the whole package, so it is not run.
_EMPTY_PACKAGES = re.compile(r"flashinfer|sglang|sglang\.srt|sglang\.kernels(\.ops(\.\w+)?)?")
_REAL_SGLANG = re.compile(r"sglang\.(srt\.environ|kernels\.(jit|ops)\b.*)")
_ATTENTION = re.compile(
    r"batch_(prefill|decode)_(bf16|f16)(?:_(e4m3))?_(64|128|256)(_swa)?(_softcap)?(_fa3)?"
)
_ATTENTION_FORM = "batch_{prefill,decode}_{bf16,f16}[_e4m3]_{64,128,256}[_swa][_softcap][_fa3]"
_GENERATOR = re.compile(r"flashinfer\.[\w.]+\._?gen_\w+|flashinfer\._?gen_\w+|sglang\.kernels\..+")
_ACTIVATIONS = ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")

Answer = dict[str, str]


class AbsentError(Exception):
    """The text names no module of this release."""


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


def _resolve(node: ast.expr, package: str) -> object:
    """Return what a dotted name in a package means, or None."""
    parts = ast.unparse(node).split(".")
    if parts[0] != package or not all(map(str.isidentifier, parts)):
        raise AbsentError(f"{ast.unparse(node)} is no literal, torch dtype or name in {package}")
    for length in range(len(parts) - 1, 0, -1):
        path = SITE.joinpath(*parts[:length])
        if path.is_dir() or path.with_suffix(".py").exists():
            found: object = importlib.import_module(".".join(parts[:length]))
            for part in parts[length:]:
                found = getattr(found, part, None)
            return found
    return None


def _argument(node: ast.expr, package: str) -> object:
    """Return the value of one argument of a call."""
    match node:
        case ast.Constant(str(text)):
            return text.replace("{site}", str(SITE))
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
        case ast.List(items) | ast.Tuple(items):
            values = [_argument(item, package) for item in items]
            return values if isinstance(node, ast.List) else tuple(values)
        case ast.Dict(keys, items) if all(keys):
            pairs = zip(filter(None, keys), items, strict=True)
            return {_argument(key, package): _argument(item, package) for key, item in pairs}
        case ast.Attribute(ast.Name("torch"), name):
            if not isinstance(dtype := getattr(stub("torch"), name, None), Dtype):
                raise AbsentError(f"torch.{name} is none of the dtypes {' '.join(_ITEM_SIZES)}")
            return dtype
    if not isinstance(member := _resolve(node, package), enum.Enum):
        raise AbsentError(f"{ast.unparse(node)} is no member of an enum")
    return member


def _generators_of(module: str) -> str:
    """List the functions of a Python module that may describe a JIT module."""
    names = vars(sys.modules[module]) if module in sys.modules else ()
    return " ".join(sorted(name for name in names if re.match(r"_?gen_|\w+_module$", name)))


def _run_call(text: str, package: str) -> Any:  # noqa: ANN401 - the package's own
    """Parse a call of one of the package's generators, and make that call."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise AbsentError(f"it is no call in Python's syntax: {error}") from None
    if not (isinstance(call, ast.Call) and _GENERATOR.fullmatch(name := ast.unparse(call.func))):
        raise AbsentError("it is no call of FlashInfer's gen_* or of a function in sglang.kernels")
    function = _resolve(call.func, package)
    if not callable(function) or not str(function.__module__).startswith(f"{package}."):
        known = _generators_of(module := name.rpartition(".")[0])
        raise AbsentError(f"there is no {name}" + f". {module} has: {known}" * bool(known))
    arguments = [_argument(node, package) for node in call.args]
    keywords = {each.arg or "**": _argument(each.value, package) for each in call.keywords}
    try:
        (signature := inspect.signature(function)).bind(*arguments, **keywords)
    except TypeError as error:
        raise AbsentError(f"{error}. It takes: {', '.join(signature.parameters)}") from None
    return function(*arguments, **keywords)


def _plain_generators(start: str = "") -> dict[str, str]:
    """Find FlashInfer's `gen_NAME_module` functions that need no arguments, and their modules.

    A `start` of the name saves parsing the files that cannot have it.
    """
    found = {}
    for path in sorted(SITE.glob("flashinfer/jit/**/*.py")):
        module = ".".join(path.relative_to(SITE).with_suffix("").parts).removesuffix(".__init__")
        source = path.read_bytes()
        for node in (
            ast.parse(source).body if f"def gen_{start}".encode(errors="replace") in source else ()
        ):
            is_plain = isinstance(node, ast.FunctionDef) and len(node.args.args) == len(
                node.args.defaults
            )
            if is_plain and (match := re.fullmatch(r"gen_(\w+)_module", getattr(node, "name", ""))):
                found[match[1]] = module
    return found


def _flashinfer_spec(name: str) -> Any:  # noqa: ANN401
    """Return FlashInfer's build description for a call or a short name."""
    if "(" in name:
        return _run_call(name, "flashinfer")
    if name in _ACTIVATIONS:
        kind = name.removesuffix("_and_mul")
        return _call("flashinfer.jit.activation", ["gen_act_and_mul_module"], kind)
    match = _ATTENTION.fullmatch(name)
    if not match and name in (plain := _plain_generators(name)):
        return _call(plain[name], [f"gen_{name}_module"])
    if not match or (match[1] == "decode" and match[7]):
        known = " ".join([*sorted([*_plain_generators(), *_ACTIVATIONS]), _ATTENTION_FORM])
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

    def refuse_download(*_: object, **__: object) -> None:
        raise RuntimeError("it downloads files")

    if (SITE / "flashinfer/jit/cubin_loader.py").exists():
        loader: Any = importlib.import_module("flashinfer.jit.cubin_loader")
        loader.download_file = refuse_download

    def describe(name: str) -> Answer:
        spec = _flashinfer_spec(name)
        if not hasattr(spec, "write_ninja") or not re.fullmatch(r"\w[\w.+-]*", spec.name):
            raise RuntimeError("it describes no library that nvcc builds")
        spec.write_ninja()
        library = f"flashinfer/data/aot/{spec.name}/{spec.name}.so"
        return {"library": library, "ninja": str(spec.ninja_path)}

    return describe


def _load_sglang_kernel(name: str) -> None:
    """Make SGLang start to load the kernel that a call or a short name means."""
    if "(" in name:
        _run_call(name, "sglang")
        return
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
        key = lookup.key_of(spec, SITE)
        # The key holds these paths, so the installed SGLang would never ask for such a build.
        if re.search(r"'(-[IL])?/", repr(vars(spec)).replace(f"{SITE}/", "")):
            raise RuntimeError("it names a path outside site-packages")
        if not all(map(os.path.exists, (*spec.include_paths, *spec.sources))):
            raise RuntimeError("it needs files that are not among SGLang's kernels")
        folder = Path("generated", key).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text(build_file)
        for unit in spec.translation_units():
            if unit.source is not None:
                (folder / unit.filename).write_text(unit.source)
        kind = re.sub(r"\W", "_", "_".join(spec.module_args[:1]), flags=re.A)
        library = f"sglang_prebuilt/{f'{kind}_{key[:12]}' if '(' in name else name}.so"
        return {"library": library, "ninja": str(folder / "build.ninja"), "key": key}

    return describe


def main(describer: str, capabilities: str, cuda: str) -> None:
    """Describe each module with the function named `describer`, and record any failure.

    The answer also lists the files of `site` that were opened, as only those can change it.
    """
    opened: set[str] = set()
    sys.addaudithook(lambda event, given: opened.add(str(given[0])) if event == "open" else None)
    os.environ |= {"HOME": os.getcwd(), "CUDA_HOME": os.path.abspath("cuda")}
    _install_stubs([divmod(int(number), 10) for number in capabilities.split(",")], cuda)
    importlib.import_module("torch")
    describe = globals()[describer]()
    answers = {}
    for name in json.loads(Path("request.json").read_bytes()):
        try:
            answers[name] = describe(name)
        except AbsentError as error:
            answers[name] = {"absent": str(error)}
        except Exception as error:
            answers[name] = {"failed": f"{type(error).__name__}: {error}"}
    read = sorted(path.removeprefix(f"{SITE}/") for path in opened if path.startswith(f"{SITE}/"))
    Path("answer.json").write_text(json.dumps({"modules": answers, "read": read}))


if __name__ == "__main__":
    main(*sys.argv[1:])

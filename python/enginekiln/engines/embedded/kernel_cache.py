"""Fills an engine's caches from a recipe's kernel cache, as far as that fits this launch.

A kernel cache is a zip file with an index and one folder for each part. Every part needs the GPU
and the packages that it was recorded with, and the same patches as far as they bear on it. The
part `launch` also needs the same arguments. What does not fit is compiled as usual.

Built wheels carry a copy of this file, so it imports nothing from enginekiln.
"""

import fcntl
import hashlib
import json
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = "enginekiln_kernel_caches"  # In site-packages.
INDEX, FORMAT = "index.json", 1
SKIP_VARIABLE = "ENGINEKILN_SKIP_KERNEL_CACHE"
# What the engine traced or measured for these very arguments. It goes into the engine's cache.
LAUNCH = "launch"
# In some files and variables, these stand for the folders of the machine that recorded them.
HERE, SITE = "{enginekiln:cache}", "{enginekiln:site}"
# The engine's Python decides what these parts hold, and their own keys do not cover all of it.
_FROM_THE_ENGINES_CODE = ("engine", "inductor", LAUNCH)
# These say that a cache's entry is complete, so they are written last.
_COMMITS = re.compile(r"(.*/)?(\.committed|__grp__.*|meta\.json)")
# No kernel and no measurement depends on these.
_NEUTRAL_FLAGS = re.compile(
    r"--(host|port|uds|root-path|api-key|admin-api-key|hf-token|served-model-name|download-dir"
    r"|ssl-.*|allow(ed)?-.*|.*log-.*|.*chat-template.*|tool-call-parser|enable-auto-tool-choice)"
)
# Inductor's key has the C++ compiler's name.
_SETTINGS = re.compile(r"(VLLM|SGLANG|PYTORCH)_.*|CXX")
_NEUTRAL_VARIABLES = re.compile(
    r".*_(DIR|ROOT|PATH|KEY|PORT|HOST|IP|LOG|LOGGING|USAGE|TRACK|TIMEOUT|NVML_BASED|MULTIPROC"
    r"|STARTUP_PLAN|HAS_FLASHINFER_CUBIN|BUILD|IMAGE_TAG)(_|$)"
)

Index = dict[str, Any]
Caches = Mapping[str, tuple[Path, str]]  # As `jit_isolation.place_caches` returns them.


class Launch(NamedTuple):
    """What a server was started with, less what has no bearing on its kernels or its memory."""

    arguments: list[list[str]]  # Each flag with its values.
    variables: dict[str, str]

    @classmethod
    def of(cls, words: Iterable[str], variables: Mapping[str, str]) -> "Launch":
        """Describe a launch from the server's arguments and its environment."""
        groups = [["--model"]]
        for word in words:
            if re.match(r"--?[a-zA-Z]", word):
                flag, has_value, value = word.partition("=")
                flag = flag.replace("_", "-").replace("--model-path", "--model")
                groups.append([flag, *[value] * bool(has_value)])
            else:
                groups[-1].append(word)
        kept = [each for each in groups if each != ["--model"]]
        names = (name for name in variables if _SETTINGS.fullmatch(name))
        return cls(
            # The sort keeps the order of a repeated flag, of which the last one counts.
            sorted((g for g in kept if not _NEUTRAL_FLAGS.fullmatch(g[0])), key=lambda g: g[0]),
            {name: variables[name] for name in sorted(names) if not _NEUTRAL_VARIABLES.match(name)},
        )

    def difference(self, recorded: "Launch") -> str:
        """Say how this launch differs from the recorded one, or return "" if it does not."""
        if ["--config"] in (group[:1] for group in self.arguments):
            return "the file of --config may have changed"
        for group in (*self.arguments, *recorded.arguments):
            own, other = (
                [g for g in each.arguments if g[0] == group[0]] for each in (self, recorded)
            )
            if own != other:
                return f"{group[0]} differs from the recorded launch's"
        if changed := self.variables.items() ^ recorded.variables.items():
            return f"{min(changed)[0]} differs from the recorded launch's"
        return ""


def installed_packages(site: Path) -> dict[str, str]:
    """Identify each installed package's release, whatever patches and GPUs it was built for."""
    found = {}
    for folder in site.glob("*.dist-info"):
        name, _, version = folder.name.removesuffix(".dist-info").partition("-")
        with suppress(FileNotFoundError):
            manifest = json.loads((folder / "enginekiln.json").read_bytes())
            version = f"{manifest['upstream_version']} ({manifest['upstream'][0]['sha256'][:12]})"
        if not re.search(r"_prebuilt$|_kernel_cache_", name):
            found[name.lower()] = version
    return found


def python_digest(package: Path) -> str:
    """Hash a package's Python files as they are now, which a mount or an edit may have changed."""
    digest = hashlib.sha256()
    for folder, folders, files in os.walk(package):
        folders.sort()
        for name in sorted(files):
            if name.endswith(".py") and not name.startswith("_enginekiln_"):
                digest.update(Path(folder, name).read_bytes() + b"\0")
    return digest.hexdigest()


def read_index(path: Path) -> Index:
    """Read a kernel cache's index. Raise ValueError if the file is damaged or of a later format."""
    try:
        with zipfile.ZipFile(path) as archive:
            index: Index = json.loads(archive.read(INDEX))
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError):
        raise ValueError(f"{path.name} is damaged") from None
    if index["format"] != FORMAT:
        raise ValueError(f"{path.name} is from a later enginekiln")
    return index


def choose(site: Path, gpus: Iterable[str]) -> tuple[Path, Index] | str | None:
    """Find the kernel cache for these GPUs and packages, or say why none fits.

    Return None if none is installed.
    """
    reason, names = None, sorted(set(gpus))
    for path in sorted((site / FOLDER).glob("*.zip")):
        try:
            index = read_index(path)
        except ValueError as error:
            reason = str(error)
            continue
        if names != [index["gpu"]]:
            here = " and ".join(names) or "no GPU"
            reason = reason or f"it is for the {index['gpu']}, and this machine has {here}"
            continue
        installed = installed_packages(site)
        if not (changed := index["packages"].items() - installed.items()):
            return path, index
        name, version = min(changed)
        return f"it is for {name} {version}, and {installed.get(name, 'none')} is installed"
    return reason


def _cache_of(part: str, caches: Caches) -> tuple[Path, str]:
    return caches["engine" if part == LAUNCH else part]


def obstacles(index: Index, package: Path, caches: Caches, launch: Launch | None) -> dict[str, str]:
    """Say for each part why it does not fit, or give "" for one that does."""
    found = {
        part: "" if _cache_of(part, caches)[1] == entry["key"] else "the patches have changed"
        for part, entry in index["parts"].items()
    }
    traced = [part for part in _FROM_THE_ENGINES_CODE if found.get(part) == ""]
    if traced and python_digest(package) != index["python"]:
        found |= dict.fromkeys(traced, f"a file of {package.name} was changed after its install")
    if found.get(LAUNCH) == "":
        found[LAUNCH] = launch.difference(Launch(*index[LAUNCH])) if launch else "no server starts"
    return found


def explain(found: Mapping[str, str]) -> str:
    """Put the result of `obstacles` into a sentence, which is empty if every part fits."""
    causes = dict.fromkeys(filter(None, found.values()))
    parts = {cause: ", ".join(part for part in found if found[part] == cause) for cause in causes}
    return "; ".join(f"{parts[cause]}: {cause}" for cause in causes)


def cute_digest(files: Sequence[str], site: Path) -> str:
    """Hash a CuTe DSL kernel's sources as FlashInfer does, which is with their absolute paths."""
    paths = sorted(str(site / file) for file in files)
    return hashlib.sha256(b"".join(p.encode() + Path(p).read_bytes() for p in paths)).hexdigest()


def _unpack(path: Path, index: Index, part: str, folder: Path, site: Path) -> None:
    """Write one part into its cache, once, with this machine's paths in place of the recorded."""
    identity = hashlib.sha256(repr((index["id"], part, folder, site)).encode()).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f".unpacked-{identity[:12]}").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if os.fstat(stamp.fileno()).st_size:
            return
        replaced = {HERE: json.dumps(str(folder))[1:-1]}
        if part == "flashinfer":
            replaced |= {old: cute_digest(files, site) for old, files in index["cute"].items()}
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.startswith(f"{part}/")]
            # All are read first, so that a damaged file leaves nothing behind.
            files = {name.partition("/")[2]: archive.read(name) for name in names}
        for name in sorted(files, key=lambda name: bool(_COMMITS.fullmatch(name))):
            data, target = files[name], folder / name
            if ".." in target.parts[len(folder.parts) :] or name.startswith("/"):
                raise zipfile.BadZipFile(name)
            for old, new in replaced.items() if name.endswith(".json") else ():
                data = data.replace(old.encode(), new.encode())
            target.parent.mkdir(parents=True, exist_ok=True)
            (scratch := target.with_name(f".{os.urandom(8).hex()}")).write_bytes(data)
            scratch.replace(target)
        stamp.write(path.name)


def hide_toolkit(variables: MutableMapping[str, str]) -> None:
    """Name the CUDA toolkit by other variables, as vLLM's key for torch.compile has CUDA_HOME."""
    if toolkit := variables.pop("CUDA_HOME", ""):
        variables["CUDA_PATH"] = toolkit
        variables.setdefault("TRTLLM_DG_NVCC_COMPILER", f"{toolkit}/bin/nvcc")


def _this_launch() -> Launch | None:
    """Describe this process if it is a server's first one. Its children inherit what it sets."""
    words = sys.orig_argv
    start = next((at for at, word in enumerate(words) if word.endswith(".launch_server")), None)
    if start is None and sys.argv[1:2] == ["serve"]:
        start = words.index("serve") if "serve" in words else None
    return None if start is None else Launch.of(words[start + 1 :], os.environ)


def install(caches: Caches, gpus: Iterable[str]) -> None:
    """Unpack each part that fits, and say in a server's log which do not."""
    package = Path(__file__).parent
    if os.environ.get(SKIP_VARIABLE, "") not in ("", "0"):
        return
    if not (chosen := choose(site := package.parent, gpus)):
        return
    launch = _this_launch()
    if isinstance(chosen, str):
        message = f"the kernel cache is not used, because {chosen}"
    else:
        path, index = chosen
        found = obstacles(index, package, caches, launch)
        for part in [part for part, cause in found.items() if not cause]:
            try:
                _unpack(path, index, part, _cache_of(part, caches)[0], site)
            except (zipfile.BadZipFile, zlib.error, EOFError):
                found[part] = f"{path.name} is damaged"
            except OSError as error:
                found[part] = f"{error.filename or 'its folder'}: {error.strerror}"
            else:
                for name, value in index["parts"][part]["variables"].items():
                    os.environ.setdefault(name, value.replace(SITE, str(site)))
        if "" in (found.get("engine"), found[LAUNCH]):
            hide_toolkit(os.environ)
        message = f"using the kernel cache of {index['recipe']}"
        message += f", except for {unused}" if (unused := explain(found)) else ""
    if launch:
        print(f"enginekiln: {message}", file=sys.stderr, flush=True)

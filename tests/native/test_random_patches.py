"""A wheel with a random C++ patch answers as the patched sources do when all are compiled.

Set JOIN_EXAMPLES for more examples than the quick share.
"""

import os
import random
import re
import subprocess
import sys
import zipfile
from collections import Counter

import pytest
from support import toy
from support.random_extension import MAIN, SOURCES, files_of, random_extension, random_patch
from support.toy_extension import LIBRARY

from enginekiln import cli
from enginekiln.base.derived import sha256_of
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import installed
from enginekiln.lanes.lane import LANES, Lane, Release

PATCHES_OF_EACH = 10
EXTENSIONS = int(os.environ.get("JOIN_EXAMPLES", "30")) // PATCHES_OF_EACH
# ctypes binds every symbol at once, as Python's import does.
ASK = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"


def compiled_whole(files, folder, level):
    """With none of our commands. Gives None if the sources do not compile or link."""
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    gcc = installed("gcc")
    command = [gcc / "bin/x86_64-conda-linux-gnu-gcc", "-std=c++17", "-fPIC", "-shared"]
    command += [*level.split(), *SOURCES, MAIN, gcc / "lib/libstdc++.so.6", "-o", "whole.so"]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return None if done.returncode else folder / "whole.so"


def answer(library):
    """Gives None if it does not load."""
    command = [sys.executable, "-IS", "-c", ASK, library]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 or "undefined symbol" in done.stderr, done
    return done.stdout or None


def write_lane(root, files, library):
    toy.publish(root, sdist_only=files)
    wheel = toy.write_wheel(root, toy.PACKAGE | {LIBRARY: library.read_bytes()})
    pins = (
        Pin("vllm", "9.0", path.name, sha256_of(path), origin="path", location=str(path))
        for path in (wheel, root / "vllm-9.0.tar.gz")
    )
    LANES.mkdir(parents=True)
    path = LANES / "toy.json"
    path.write_bytes(Lane(path, Release(*pins), "3.12", (), (), {}).render())
    (root / "patches/toy").mkdir(parents=True)
    (root / "patches/toy/series").write_text("mine.patch\n")


def included(files):
    read, waiting = set(), [*SOURCES]
    while waiting:
        read.add(path := waiting.pop())
        waiting += {f"csrc/{name}" for name in re.findall('#include "(.*)"', files[path])} - read
    return sorted(read)


def built(folder):
    """Gives the wheel's way and its answer, or None for both if the build stops."""
    if cli.main(["build", "toy", "--arch", "sm120", "-o", str(folder)]):
        return None, None
    (wheel,) = folder.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder)
    said = answer(folder / LIBRARY)
    assert said, "the wheel's library does not load"
    return toy.manifest(wheel)["rebuilt"][0]["way"], said


@pytest.fixture(scope="module")
def ways(compiler_cache):
    yield (taken := Counter())
    print("ways:", dict(taken))
    assert taken["joined"] > taken.total() / 4, "too few patches were joined to test joining"


@pytest.mark.parametrize("seed", range(EXTENSIONS))
def test_a_join_gives_what_a_whole_compile_gives(seed, ways, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw, done = random.Random(seed), 0
    stock = files_of(entities := random_extension(draw))
    # Upstream's compiler inlines otherwise than ours.
    level = draw.choice(["-O2", "-O3", "-O2 -fno-inline", "-O1 -falign-functions=16"])
    write_lane(tmp_path, stock, compiled_whole(stock, tmp_path / "stock", level))
    while done < PATCHES_OF_EACH:
        files = files_of(random_patch(draw, entities))
        # A patch to a header that no source includes is refused, which is not what is tested.
        changed = [path for path in included(files) if files[path] != stock.get(path)]
        if not changed:
            continue
        text = "".join(toy.diff(path, stock.get(path), files[path]) for path in changed)
        (tmp_path / "patches/toy/mine.patch").write_text(text)
        whole = compiled_whole(files, tmp_path / f"whole{done}", "-O2")
        way, got = built(tmp_path / f"out{done}")
        assert got == (whole and answer(whole)), f"{way}:\n{text}"
        ways[way] += 1
        done += 1

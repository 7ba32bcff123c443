"""Patches to a small extension, through the command line, and what its ops then give."""

import json
import re
import struct
import zipfile

import pytest
from support import toy
from support.toy_extension import FILES, LIBRARY, SOURCES, STOCK, patch
from support.toy_patches import (
    ALL_OURS,
    CMAKE,
    COMPILED_WHOLE,
    EVERY_CALLER,
    JOINED,
    LEFT,
    REFUSED,
    RIGHT,
    SCALE,
    STATE,
    TRIPLED,
    more_cmake,
)

from enginekiln.gpu import elf
from enginekiln.gpu.nvidia import fatbin

CHECK = ("check", "vllm==9.0", "--patches", "patches")


def build(project, edits, *options, arch="sm90", files=FILES):
    project.write_series(mine=patch(edits, files))
    return project.wheel("vllm==9.0", "--patches", "patches", *options, arch=arch)


def refusal(project, edits, files=FILES):
    project.write_series(mine=patch(edits, files))
    said = project.refusal("vllm==9.0", "--patches", "patches")
    assert "mine.patch" in said
    assert not list(project.root.glob("no/*"))
    return said


def reason(wheel):
    (rebuilt,) = toy.manifest(wheel)["rebuilt"]
    assert rebuilt["way"] == "whole"
    return rebuilt["reason"]


def kept(wheel):
    (data,) = (data for name, data in toy.members(wheel).items() if ".kept-" in name)
    return data


def with_code(library):
    return [bool(container.images) for container in fatbin.containers(library, "a library")]


@pytest.mark.parametrize(("edits", "compiled", "changed"), JOINED.values(), ids=JOINED)
def test_a_patch_compiles_only_what_it_reaches(release, upstream, edits, compiled, changed):
    wheel = build(release, edits)
    assert upstream.results(wheel) == STOCK | changed
    (rebuilt,) = toy.manifest(wheel)["rebuilt"]
    assert (rebuilt["way"], rebuilt["sources"]) == ("joined", compiled)


def test_the_old_kernels_leave_the_wheel(release):
    wheel = build(release, {"csrc/kernels.cu": ("* N", "* 2 * N")})
    assert with_code(kept(wheel)) == [True, True, False, True]


def test_a_removed_source_takes_its_ops_and_kernels(release, upstream):
    wheel = build(release, {CMAKE: ("  csrc/launcher.cu\n", ""), "csrc/launcher.cu": None})
    assert upstream.results(wheel) == {k: v for k, v in STOCK.items() if k != "product"}
    assert with_code(kept(wheel)) == [True, True, True, False]


def test_a_source_for_another_gpu_brings_only_its_host_code(release, upstream):
    wheel = build(release, {RIGHT: ("return last_launch()", "return 7")}, arch="sm120")
    assert upstream.results(wheel)["right"] == 7
    assert with_code(toy.members(wheel)[LIBRARY]) == [False]


def test_one_wheel_serves_several_gpus_with_no_ptx(release):
    library = toy.members(build(release, {LEFT: ("= 1;", "= 2;")}, arch="sm86,sm120"))[LIBRARY]
    (container,) = fatbin.containers(library, LIBRARY)
    assert set(map(str, container.images)) == {"sm_80", "sm_120"}


def test_check_and_inspect_say_the_way(release):
    wheel = build(release, TRIPLED)
    said = "1 source is compiled, and joined to upstream's _C"
    assert f"{said}\n    {SCALE}\n" in release.run("inspect", wheel).stdout
    assert f"{SCALE}: {said}" in release.run(*CHECK).stdout
    (verdict,) = json.loads(release.run(*CHECK, "--json").stdout)["patches"]
    assert [way["way"] for way in verdict["ways"][SCALE]] == ["joined"]


def test_a_build_file_that_changes_no_command_compiles_nothing(release):
    release.write_series(mine=patch(more_cmake("set(UNUSED 1)")))
    done = release.run("build", "vllm==9.0", "--patches", "patches", "--arch", "sm90", "-o", "out")
    assert "changes no source, and no command" in done.stderr
    assert "rebuilt" not in toy.manifest(release.root / done.stdout.strip())


def _across_sources(upstream):
    objects = [upstream.compile(s, "-flto") if s.endswith(".cpp") else f"{s}.o" for s in SOURCES]
    return upstream.link(objects, "-O2", "-flto")


def _with_a_third_twin(upstream):
    (upstream.folder / "twin.cu").write_text("static __global__ void third() {}\n")
    return upstream.link([*upstream.objects, upstream.compile("twin.cu")])


def _objcopied(upstream, option):
    upstream.link(upstream.objects)
    upstream.run(upstream.tool("objcopy"), option, "out.so")
    return (upstream.folder / "out.so").read_bytes()


def _without_its_entry(upstream):
    (upstream.folder / "hide.lds").write_text("{ local: PyInit__C; };")
    return upstream.link(upstream.objects, "-Wl,--version-script=hide.lds")


def _read_only(upstream):
    data = bytearray(upstream.link(upstream.objects))
    struct.pack_into("<I", data, elf.segments(data)[-1].header + 4, 4)
    return bytes(data)


FALLBACKS = {
    "has no symbol table": lambda u: u.link(u.objects, "-s"),
    "was optimized across its sources": _across_sources,
    "was not linked as its build files say": lambda u: u.link(u.objects[::-1]),
    "named twin.cu cannot be told apart": _with_a_third_twin,
    "links GPU code across": lambda u: _objcopied(u, "--rename-section=.nv_fatbin=__nv_relfatbin"),
    "has packed relocations": lambda u: u.link(u.objects, "-Wl,-z,pack-relative-relocs"),
    "has no PyInit__C": _without_its_entry,
    "does not end in writable memory": _read_only,
}


@pytest.mark.parametrize("cause", FALLBACKS)
def test_a_binary_that_cannot_be_joined_is_compiled_whole(release, upstream, cause):
    upstream.publish(release, FALLBACKS[cause](upstream))
    wheel = build(release, TRIPLED)
    assert upstream.results(wheel) == STOCK | EVERY_CALLER | ALL_OURS
    (rebuilt,) = toy.manifest(wheel)["rebuilt"]
    assert (rebuilt["way"], rebuilt["sources"]) == ("whole", SOURCES)
    assert cause in rebuilt["reason"]
    assert not [name for name in toy.members(wheel) if ".kept-" in name]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("target_compile_definitions(_C PRIVATE EXTRA=1)", "every source of it changes"),
        (f"set_source_files_properties({LEFT} PROPERTIES COMPILE_FLAGS -rdc=true)", "each other"),
    ],
)
def test_flags_can_call_for_the_whole_extension(release, line, cause):
    release.write_series(mine=patch(more_cmake(line)))
    said = release.run("check", "vllm==9.0", "--patches", "patches").stdout
    assert "_C is compiled whole, because" in said
    assert cause in said


def test_the_whole_extension_can_be_asked_for(release, upstream):
    wheel = build(release, TRIPLED, "--compile-extensions")
    assert ".compiled-" in wheel.name
    assert upstream.results(wheel) == STOCK | EVERY_CALLER | ALL_OURS


def test_a_library_that_binds_its_own_functions_is_joined_too(release, upstream):
    upstream.publish(release, upstream.link(upstream.objects, "-Wl,-Bsymbolic-functions"))
    wheel = build(release, {"csrc/offset.cpp": ("x + kFactor", "x + 7")})
    assert upstream.results(wheel) == STOCK | {"offset": 17, "total": 13}


@pytest.mark.parametrize("cause", COMPILED_WHOLE)
def test_what_cannot_be_proven_is_compiled_whole(release, upstream, cause):
    edits, changed = COMPILED_WHOLE[cause]
    release.write_series(mine=patch(edits))
    done = release.run("build", *CHECK[1:], "--arch", "sm90", "-o", "out")
    assert re.search(rf"compiled whole, because .*{cause}.* 9 sources, .* minutes", done.stderr)
    assert cause in reason(wheel := release.root / done.stdout.strip())
    assert upstream.results(wheel) == STOCK | ALL_OURS | changed


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_built_is_refused(release, cause):
    assert cause in refusal(release, REFUSED[cause])


def _replacing(upstream, project, source, text, *flags):
    (upstream.folder / "other").mkdir(exist_ok=True)
    (upstream.folder / (other := source.replace("csrc", "other"))).write_text(text)
    objects = [upstream.compile(other, *flags) if s == source else f"{s}.o" for s in SOURCES]
    upstream.publish(project, upstream.link(objects), {source: text})
    return FILES | {source: text}


def test_a_function_with_no_room_for_a_jump_is_compiled_whole(release, upstream):
    text = "int brief() { return 0; }\n" + FILES[SCALE]
    files = _replacing(upstream, release, SCALE, text, "-falign-functions=1")
    assert "brief is too short" in reason(build(release, TRIPLED, files=files))


def test_two_functions_in_one_place_are_compiled_whole_if_they_part(release, upstream):
    alias = 'int same(int x) __attribute__((alias("_Z5scalei")));\n'
    files = _replacing(upstream, release, SCALE, FILES[SCALE] + alias)
    edits = {SCALE: (alias, "int same(int x) { return x; }\n")}
    assert "shares its code with" in reason(build(release, edits, files=files))


def test_a_variable_that_upstream_bound_to_itself_is_compiled_whole(release, upstream):
    upstream.publish(release, upstream.link(upstream.objects, "-Wl,-Bsymbolic"))
    wheel = build(release, {"csrc/offset.cpp": ("20", "30")})
    assert "their own exported_limit" in reason(wheel)
    assert upstream.results(wheel) == STOCK | ALL_OURS | {"limits": 130}


@pytest.mark.parametrize(
    "line",
    [
        '\ufeff#include "factor.h"',
        '/* a comment */ #include "factor.h"',
        '# /* one\nmore */ inc\\\nlude "factor.h"',
        '%:include "factor.h"',
    ],
)
def test_every_form_of_include_counts(release, upstream, line):
    text = f"{line}\n" + FILES[SCALE].replace('#include "factor.h"\n', "")
    upstream.publish(release, files={SCALE: text})
    release.write_series(mine=patch({"csrc/factor.h": ("2", "3")}))
    (verdict,) = json.loads(release.run(*CHECK, "--json").stdout)["patches"]
    assert SCALE in verdict["ways"]["csrc/factor.h"][0]["sources"]


def test_a_header_that_only_the_compiler_sees_reaches_its_sources(release, upstream):
    # glibc's <assert.h> includes <features.h>, which is looked for in csrc first.
    text = FILES[STATE].replace(
        "int hidden_limit = 100;", "#include <assert.h>\nint hidden_limit = 100;"
    )
    text = text.replace("return 0;", "\n#ifdef MINE\nreturn MINE;\n#endif\nreturn 0;")
    files = _replacing(upstream, release, STATE, text)
    edits = {
        "csrc/features.h": "#include_next <features.h>\n#define MINE 5\n",
        SCALE: ("#include <stdexcept>", "#include <features.h>\n#include <stdexcept>"),
    }
    assert upstream.results(build(release, edits, files=files))["limits"] == 125


def test_a_missing_cutlass_blocks_no_other_source(release, upstream):
    text = f'#if 0\n#include "cutlass/half.h"\n#endif\n{FILES[STATE]}'
    upstream.publish(release, files={STATE: text})
    assert upstream.results(build(release, TRIPLED)) == STOCK | EVERY_CALLER


def test_no_whole_compile_drops_another_repositorys_ops(release, upstream):
    text = 'cuda_archs_loose_intersection(A "12.0f" x)\ntarget_sources(_C PRIVATE more.cu)\n'
    upstream.publish(release, files={"cmake/external_projects/other.cmake": text})
    lost, unproven = "it would be without the ops of other on sm120", {STATE: ("100", "200")}
    assert lost in refusal(release, unproven)
    assert lost in release.refusal("vllm==9.0", "--compile-extensions")
    assert upstream.results(build(release, unproven, arch="sm90"))["limits"] == 220
    assert upstream.results(build(release, TRIPLED, arch="sm120"))["scale"] == 3


def test_an_import_leaves_out_a_source_that_nothing_compiles_only_by_force(release, upstream):
    # A header that a macro names could be any file.
    plain = FILES["csrc/offset.cpp"].replace("#include FACTOR", '#include "factor.h"')
    upstream.publish(release, files={"csrc/offset.cpp": plain})
    added = {"vllm/packing.py": "PACKED = True\n", "csrc/apart/pack.cu": "void pack() {}\n"}
    (release.root / "pack.diff").write_text(patch(added))
    words = ("import", "vllm==9.0", "pack.diff", "--patches", "patches")
    assert re.search(r"pack\.cu, which no extension.*--force", release.run(*words, expect=1).stderr)
    assert "pack.cu is left out" in release.run(*words, "--force").stderr
    assert toy.members(release.build())["vllm/packing.py"] == b"PACKED = True\n"


def test_a_release_for_an_older_cuda_is_refused_as_such(release, upstream):
    (upstream.folder / "old.so").write_bytes(upstream.link(["-Wl,-soname,libcudart.so.12"]))
    upstream.publish(release, upstream.link(upstream.objects, "-Wl,--no-as-needed", "old.so"))
    assert "no compiler for CUDA 12" in refusal(release, TRIPLED)


def test_no_patch_is_blamed_for_the_releases_own_build_files(release, upstream):
    upstream.publish(release, files={CMAKE: 'message(FATAL_ERROR "too old")\n'})
    said = refusal(release, TRIPLED)
    assert "cannot run its own build files" in said
    assert "Correct" not in said


def test_a_compile_error_shows_the_patch_the_file_and_the_compilers_lines(release):
    said = refusal(release, {LEFT: ("*out = 1", "*out = nothing")})
    assert f"with mine.patch, {LEFT} does not compile" in said
    assert f'{LEFT}(3): error: identifier "nothing" is undefined' in said


def test_ptx_becomes_cubins_in_its_own_place(release):
    wheel = release.wheel("vllm==9.0", "--compile-ptx")
    assert wheel.name.startswith("vllm-9.0+sm120.stock.cubins-")
    library = zipfile.ZipFile(wheel).read(LIBRARY)
    images = [list(map(str, c.images)) for c in fatbin.containers(library, LIBRARY)]
    assert images == [["sm_120"], [], ["sm_120"], ["sm_120"]]

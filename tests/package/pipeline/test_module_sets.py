"""A set means other modules for each engine and GPU, and the built-in recipes can be read."""

from pathlib import Path

import pytest

from enginekiln.engines.flashinfer import NAME
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.recipe import Recipe, find, find_lane, recipe_files
from enginekiln.pipeline.graph.module_choice import ModuleChoice


def choice(lane, name):
    return ModuleChoice(find_lane(lane), Recipe(Path("a.yaml"), lane, modules={name: "a.yaml:3"}))


@pytest.mark.parametrize(
    ("lane", "name", "arch", "expected"),
    [
        ("vllm", "fp8", "sm89", []),
        ("vllm", "fp8", "sm90", ["fp8_blockscale"]),
        ("vllm", "fp8-kv", "sm86", ["prefill_bf16_e4m3"]),
        ("vllm", "fp8-kv", "sm90", []),
        ("vllm_0_35", "fp8-kv", "sm121", ["prefill_bf16_e4m3", "xqa", "xqa"]),
        ("vllm_0_22", "fp8-kv", "sm120", ["prefill_bf16_e4m3"]),
        ("vllm", "moe", "sm90", []),
        ("vllm_0_22", "moe", "sm90", ["fused_moe_sm90"]),
        ("vllm", "nvfp4", "sm120", ["fused_moe_sm120", "sm120_module_cutlass_fp4"]),
        ("sglang", "moe", "sm120", []),
        ("sglang", "deepseek-v4", "sm120", ["fused_moe_sm120", "mxfp8", "sparse_mla"]),
    ],
)
def test_a_set_holds_what_the_engine_loads_there(lane, name, arch, expected):
    wanted = choice(lane, name).wanted(NAME, (parse_arch(arch),))
    added = [module for module, reason in wanted.items() if not reason.is_default]
    assert all(part in module for part, module in zip(expected, added, strict=True))


def test_a_set_that_the_gpu_cannot_run_is_refused():
    assert not list(choice("vllm", "deepseek-v4").refusals(parse_arch("sm120")))
    assert list(choice("vllm_0_22", "deepseek-v4").refusals(parse_arch("sm120"))) == [
        "a.yaml:3: vllm cannot run deepseek-v4 models on sm120. Build for one of: sm90 sm100"
    ]


def test_each_patch_of_ours_has_a_recipe_on_a_lane_that_holds_it():
    recipes = [find(name) for name in recipe_files()]
    for lane, recipe in recipes:
        assert recipe.model
        assert recipe.modules.keys() <= ModuleChoice(lane, recipe).sets.keys()
    patches = {path.stem for lane, _ in recipes for path in Path(lane.patches).glob("*.patch")}
    assert len(patches) >= 4
    for patch in patches:
        (lane,) = [lane for lane, recipe in recipes if patch in recipe.path.read_text()]
        assert Path(lane.patches, f"{patch}.patch").exists()


def test_an_unusual_architecture_gets_the_default_modules():
    archs = (parse_arch("sm103"),)
    assert "sampling" in ModuleChoice(find("vllm")[0], None, archs).wanted(NAME, archs)


def test_turing_gets_no_bf16_module_and_thor_gets_the_fp8_products():
    lane = find("vllm")[0]._replace(modules=("fp8", "fp8-kv"))
    turing, thor = archs = parse_arch("sm75"), parse_arch("sm110")
    choice = ModuleChoice(lane, None, archs)
    assert list(choice.wanted(NAME, (turing,))) == ["sampling"]
    assert "gemm" in choice.wanted(NAME, (thor,))

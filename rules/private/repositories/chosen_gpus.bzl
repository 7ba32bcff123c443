"""Chooses the GPU tests to run: those for GPU_ARCHS or, without it, for this machine's GPUs."""

load("//rules/private:architectures.bzl", "ARCHITECTURES", "canonical_arch")
load(":download.bzl", "abandon", "run_python")

_DETECT = "from enginekiln.gpu.arch import visible_gpus; print(*(gpu.arch for gpu in visible_gpus()), sep=',')"

def _chosen_gpus_impl(ctx):
    # With no GPU the tests still run, so that they fail and say what they need.
    listed = ctx.getenv("GPU_ARCHS") or run_python(ctx, ["-c", _DETECT]) or "sm120"
    archs = sorted({canonical_arch(text): None for text in listed.split(",")})
    for arch in archs:
        if arch not in ARCHITECTURES:
            return abandon(ctx, "there are no tests for %s. Set --repo_env=GPU_ARCHS to some of: %s" % (arch, ",".join(ARCHITECTURES)))
    suites = [str(Label("//tests:gpu_" + arch)) for arch in archs]
    return ctx.file("BUILD.bazel", "test_suite(name = 'tests', tests = %r, visibility = ['//visibility:public'])" % suites)

chosen_gpus = repository_rule(implementation = _chosen_gpus_impl, local = True)

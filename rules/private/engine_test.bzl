"""Declares the test of a lane's or a recipe's patches, which `enginekiln test` runs outside Bazel."""

load("@enginekiln_lanes//:architectures.bzl", "EXTRA_ARCHS")
load(":architectures.bzl", "ARCHITECTURES", "as_manual")
load(":declared.bzl", "declared")
load(":engine_wheels.bzl", "last_step")
load(":gpu_properties.bzl", "gpu_properties")
load(":product.bzl", "product")
load(":python.bzl", "python_test")
load(":variants.bzl", "COMPARISON")

def engine_test(name, recipe, arch, model = None, data = [], options = [], server_args = [], **kwargs):
    """Compares the patched engine with the unpatched one on a GPU, as `enginekiln test` does.

    The test asks an executor for a worker with that GPU. That machine is x86_64, and has a C
    compiler, which Triton needs. The test is tagged `manual`, so `//...` leaves it out.

    Args:
      name: The test's name.
      recipe: A recipe or a lane, as for `engine_wheels`.
      arch: The GPU's architecture, such as `sm120`.
      model: Any one file in a model's folder, such as its `config.json`. It takes the place of the
        recipe's model, so that the test needs no network. List the other files in `data`.
      data: More files that the test reads, such as your prompts.
      options: The options of `enginekiln test` that say what to measure and what to allow.
        `$(rootpath ...)` in them names a file of `data`.
      server_args: More arguments for both servers.
      **kwargs: Common attributes of tests, such as `tags` and `timeout`.
    """
    if arch not in ARCHITECTURES + EXTRA_ARCHS:
        fail("unknown architecture %r. Add it to --repo_env=EXTRA_ARCHS, or choose one of: %s" % (arch, " ".join(ARCHITECTURES)))
    folder = name + "_bundles"
    product(name = folder, is_input = True, step = last_step(recipe, "x86_64", COMPARISON, arch), tags = ["manual"])
    words = ["$(rootpath :%s)" % folder, "--arch=" + arch] + (["--model-file=$(rootpath %s)" % model] if model else [])
    attributes = {"size": "enormous"} | as_manual(kwargs)
    attributes["exec_properties"] = gpu_properties(arch, "test") | kwargs.get("exec_properties", {})
    attributes["tags"] = attributes["tags"] + ["resources:gpu:1"]
    python_test(
        name = name,
        module = "enginekiln.cli.engine_test",
        # The launcher puts each one in single quotes.
        arguments = [word.replace("'", "'\\''") for word in words + options + ["--"] + server_args],
        data = [":" + folder, declared("@enginekiln_python//:headers")] + data + ([model] if model and model not in data else []),
        deps = [Label("//python:enginekiln")],
        **attributes
    )

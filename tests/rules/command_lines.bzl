"""Records the CudaCompile actions of a target, as built for one architecture."""

load("//rules/private:cuda_arch.bzl", "for_arch")

_ActionsInfo = provider(doc = "A target's compile actions.", fields = ["actions"])

def _collect_impl(target, _ctx):
    compiles = [action for action in target.actions if action.mnemonic == "CudaCompile"]
    return [_ActionsInfo(actions = [
        {"argv": a.argv, "env": a.env, "inputs": [file.path for file in a.inputs.to_list() if file.extension == "cu"]}
        for a in compiles
    ])]

_collect = aspect(implementation = _collect_impl)

def _command_lines_impl(ctx):
    out = ctx.actions.declare_file(ctx.label.name + ".json")
    ctx.actions.write(out, json.encode(ctx.attr.target[0][_ActionsInfo].actions))
    return [DefaultInfo(files = depset([out]))]

command_lines = rule(
    implementation = _command_lines_impl,
    attrs = {"arch": attr.string(), "target": attr.label(aspects = [_collect], cfg = for_arch)},
)

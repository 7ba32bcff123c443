"""The PTX in a lane's wheels, as a file for each container."""

load("//rules/private:architectures.bzl", "CHOICES")
load(":download.bzl", "download", "read_document")
load(":native.bzl", "folder_of", "run_with_libraries")
load(":release.bzl", "call")
load(":series.bzl", "build_file")

def _ptx_repository_impl(ctx):
    release = folder_of(ctx, ctx.attr.lane + "_release")
    lock = release.get_child("lane.json")
    lane = read_document(ctx, lock)
    pins = {pin["name"]: pin for pin in lane.get("runtime", []) if pin["name"] in lane.get("pruned", [])}
    if not download(ctx, pins.values(), lock, "wheels"):
        return None
    wheels = {"release": release.get_child(lane["wheel"]["file"])} | {name: "wheels/" + pin["file"] for name, pin in pins.items()}
    text = ""
    for name, wheel in wheels.items():
        ctx.report_progress("Looking for PTX")
        listed = run_with_libraries(ctx, ["-m", "enginekiln.bazel.actions", "list_ptx", wheel, name])
        if listed == None:
            return None
        for arch in CHOICES:
            text += call("cubins", {"arch": arch, "name": "%s_%s" % (name, arch), "ptx": json.decode(listed)})
    ctx.delete("wheels")
    return build_file(ctx, {"cubins.bzl": "cubins"}, text)

ptx_repository = repository_rule(implementation = _ptx_repository_impl, attrs = {"lane": attr.string(mandatory = True)})

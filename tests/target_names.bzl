"""Lists a package's targets. A query would fetch all that they depend on."""

def _listing_impl(ctx):
    file = ctx.actions.declare_file(ctx.label.name + ".txt")
    ctx.actions.write(file, "\n".join(ctx.attr.names))
    return [DefaultInfo(files = depset([file]))]

_listing = rule(implementation = _listing_impl, attrs = {"names": attr.string_list()})

def target_names(name):
    """Declares a file with the names of the targets above it."""
    _listing(name = name, names = native.existing_rules().keys())

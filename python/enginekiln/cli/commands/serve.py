"""`enginekiln serve`: build, install, check and start an engine's server."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.lanes.specs import Spec
from enginekiln.serving.foreground import Request, serve
from enginekiln.serving.settings import Settings
from enginekiln.steps.image.settings import server_of


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The words after `--` go to the engine's server, after a recipe's own. If the first is no "
        "flag, it is the model. The server listens on 127.0.0.1 unless they have --host."
    )
    options.add_build_options(parser)
    text = "restart the server whenever a work tree, a patch, the lock or the recipe is saved"
    parser.add_argument("--watch", action="store_true", help=text)
    # The output is the server's, so there is no result to print as JSON.
    parser.set_defaults(run=_serve)
    output.add_output_options(parser, has_json=False)


def _serve(arguments: Namespace) -> int:
    options.require_gpu(arguments)
    first, archs = options.chosen_build(arguments, options.IndexUse.RUNTIME)

    def request_for(spec: Spec) -> Request:
        spec = spec._replace(patches=arguments.patches or spec.patches)
        if arguments.watch and not spec.patches:
            raise UsageError("there are no patches to watch. Name a lane, or give --patches.")
        settings = Settings.of(
            server_of(spec.release), spec.recipe, arguments.rest, spec.launch_variables()
        )
        return Request(options.edited_series(spec, arguments), settings.on_this_machine())

    def read_again() -> Request:
        spec = options.chosen_spec(arguments, index_use=options.IndexUse.RUNTIME)
        return request_for(options.for_build(spec, arguments, archs))

    return serve(request_for(first), archs, read_again if arguments.watch else None)

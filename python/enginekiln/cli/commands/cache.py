"""`enginekiln cache` and `enginekiln cache prune`: show the cache's size, and free space in it."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.folders import cache_folder
from enginekiln.base.size import format_size
from enginekiln.cli import output
from enginekiln.pipeline import caching


def configure(parser: ArgumentParser) -> None:
    text = "remove the downloads, derived files and tools that no lane here needs"
    actions = parser.add_subparsers(metavar="ACTION")
    pruner = actions.add_parser("prune", help=text, description=text)
    pruner.add_argument("--all", action="store_true", help="remove all but the tools that run now")
    pruner.add_argument("--dry-run", action="store_true", help="only say how much would go")
    pruner.set_defaults(needs_cache_alone=True)
    output.set_runner(pruner, prune)


def _table(sizes: dict[str, int]) -> list[str]:
    rows = sizes | {"total": sum(sizes.values())}
    return [f"  {section:<10} {format_size(size):>13}" for section, size in rows.items()]


def run(arguments: Namespace) -> None:
    folder, sizes = cache_folder(), caching.sizes()
    fields = {"path": folder, "bytes": sum(sizes.values()), "parts": sizes}
    output.report(arguments, fields, folder, *_table(sizes))


def prune(arguments: Namespace) -> None:
    freed = caching.prune(arguments.all, arguments.dry_run)
    fields = {"bytes": sum(freed.values()), "parts": freed, "dry_run": arguments.dry_run}
    heading = "Would remove:" if arguments.dry_run else "Removed:"
    output.report(arguments, fields, heading, *_table(freed))

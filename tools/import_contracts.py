"""A kind of contract for import-linter, whose own cannot tell the standard library from others."""

import sys

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    modules = fields.ListField(subfield=fields.StringField())
    allowed = fields.ListField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        options = self.contract_options
        allowed = {*sys.stdlib_module_names, *options["allowed"]}
        held = {*options["modules"]}.union(*map(graph.find_descendants, options["modules"]))
        found = [
            f"{module} imports {imported}"
            for module in sorted(held)
            for imported in sorted(graph.find_modules_directly_imported_by(module))
            if allowed.isdisjoint([imported, imported.partition(".")[0]])
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["found"]:
            output.print_error(line)

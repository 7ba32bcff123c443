"""Holds the patches that an import adds to a series in memory, and proves that each one builds."""

from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.transaction import Writes
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.source import SourceTree
from enginekiln.importer.change import listing
from enginekiln.lanes.lane import Release
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.differ import diff_files
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.patches.series import Patch, read_series_if_any
from enginekiln.patches.series_writer import new_name, rewrite, with_header
from enginekiln.steps.plan import Outcome, Plan, check_imports, make_plan


class DraftSeries:
    """One package's series, with the patches that this import adds to it."""

    def __init__(self, release: Release, source: SourceTree, folder: Path, target: Target) -> None:
        self.release, self.folder, self._target = release, folder, target
        self.earlier = read_series_if_any(folder)
        # `start` has the series as it was found, and `tree` also has the new patches.
        self.start, self.tree = PatchedTree(source), PatchedTree(source)
        for patch in self.earlier:
            self.start.apply(patch)
        self.tree.changes.update(self.start.changes)
        self.added: dict[Patch, bytes] = {}

    def add(
        self,
        after: Files,
        title: str,
        header: str,
        source: str,
        force: bool = False,
        *,
        is_script: bool = False,
    ) -> Path:
        """Add a patch that turns the tree's files into `after`, and return its future path.

        `source` names the patch in messages. `force` leaves out new C++ that nothing compiles and,
        as a script has no hunks to remove, its edits of sources that cannot be compiled.
        """

        def add_without(paths: list[str]) -> Path:
            rest = {path: file for path, file in after.items() if path not in paths}
            return self.add(rest, title, header, source, force, is_script=is_script)

        taken = {*(path.name for path in self.folder.glob("*")), *(p.name for p in self.added)}
        before = {path: self.tree.get(path) for path in after}
        data = with_header(header, diff_files(self.tree.source.engine, before, after))
        patch = Patch(new_name(title, taken), source, read_diff(data, source))
        # A plan applies the whole series, so only a patch of native code gets one of its own.
        role = self.tree.source.engine.role
        compiled = [path for path in after if role(path) in (Role.NATIVE, Role.OTHER_DEVICE)]
        plan = self._plan(patch) if compiled or any(map(is_cmake_source, after)) else None
        native = plan.native if plan else None
        unused = sorted(native.unused & after.keys()) if native else []
        if unused and len(unused) < len(after):
            if not force:
                raise InputError(
                    f"{source} adds {listing(unused)}, which no extension lists or includes. Add "
                    "it to CMakeLists.txt. If you compile it apart from the engine, add --force."
                )
            warn(f"{listing(unused)} is left out: nothing compiles it, so no wheel takes it")
            return add_without(unused)
        outcome = plan.outcomes[-1] if plan else Outcome(patch)
        if is_script and len(compiled) < len(after) and outcome.refused_file in compiled:
            if not force:
                fix = "To take the script's other edits alone, add --force."
                raise InputError(f"{outcome.refusal}\n{fix}")
            warn(f"what {source} does to {listing(compiled)} is left out: it cannot be compiled")
            return add_without(compiled)
        self.tree.changes.update(after)
        self.added[patch] = data
        return self.folder / patch.name

    def _plan(self, *more: Patch) -> Plan:
        patches = [*self.earlier, *self.added, *more]
        return make_plan(self.tree.source, patches, self._target, is_complete=False)

    def _prove(self, plan: Plan) -> None:
        """Check that a build accepts the added patches, and gets the tree's files from them."""
        tree, outcomes = self.tree, plan.outcomes[len(self.earlier) :]
        if refusal := next((outcome.refusal for outcome in outcomes if outcome.refusal), ""):
            raise InputError(refusal)
        # The plan has applied the very bytes that will be stored, in the same way as a build.
        paths = sorted({*tree.changes, *plan.tree.changes})
        if lost := listing([path for path in paths if plan.tree.get(path) != tree.get(path)]):
            name = outcomes[0].patch.source if len(outcomes) == 1 else "the import"
            raise InputError(f"a diff cannot hold what {name} does to {lost}. Leave that out.")
        for path, reason in (item for outcome in outcomes for item in outcome.left_out.items()):
            warn(f"{path} is in the patch, but {reason}")

    def _check_imports(self, plan: Plan, force: bool) -> None:
        """Refuse the added patches if, taken together, they leave a module that cannot import."""
        outcomes = check_imports(plan).outcomes[len(self.earlier) :]
        for refusal in filter(None, (outcome.refusal for outcome in outcomes)):
            if not force:
                raise InputError(
                    f"{refusal}\nIf it was made for another release, import it on that one, and "
                    "then upgrade. If your next import mends it, add --force."
                )
            warn(f"{refusal}\nUntil then, a build refuses the series.")

    def writes(self, force: bool) -> Writes:
        """Return the files to write for the whole series. `force` accepts a broken import."""
        if self.added:
            self._prove(plan := self._plan())
            self._check_imports(plan, force)
        # Our lock on the folder does not stop an editor, or git.
        is_taken = any((self.folder / patch.name).exists() for patch in self.added)
        if read_series_if_any(self.folder) != self.earlier or is_taken:
            raise InputError(f"{self.folder} changed while this command ran. Run it again.")
        files = {patch.name: (self.folder / patch.name).read_bytes() for patch in self.earlier}
        return rewrite(self.folder, files | {p.name: data for p, data in self.added.items()})

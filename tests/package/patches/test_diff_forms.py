"""Random edits in every form that git and diff write: the wheel is git's result, or is refused.

ENGINEKILN_DIFF_EXAMPLES sets how many are tried.
"""

import os
import quopri
import random
import re
import shutil
import subprocess
import zipfile
from collections import Counter

from support import toy

from enginekiln.base.errors import InputError
from enginekiln.engines.source import open_tree
from enginekiln.gpu.arch import parse_archs
from enginekiln.lanes.target import Target
from enginekiln.patches.series import read_series
from enginekiln.steps.assembly import patch_wheel, prune_wheel
from enginekiln.steps.overlay import make_overlay
from enginekiln.steps.plan import make_plan
from enginekiln.wheels.wheel import Wheel

EXAMPLES = int(os.environ.get("ENGINEKILN_DIFF_EXAMPLES", "110"))
NAMES = ["a", "b.txt", "c/d.txt", "c/two words", "é/ü.txt", 'q"uote', "-dash", "end ", "z b/a"]
LINES = [
    *[b"\n", b"\n", b"same\n", b"same\n", b" \n", b"dos\r\n", b"\xff\x0c\n", b"x=3D\n", b"\ttab\n"],
    *[b"- \n", b"-\n", b"--\n", b"-- a\n", b"++ b\n", b"@@ -1 +1 @@\n", b"\\ No\n", b"From me\n"],
    *[b"diff --git a/x b/x\n", b"Subject: x\n", b"Binary files a and b differ\n"],
]
MESSAGES = [
    "Plain",
    "Fix\n\nBinary files a and b differ",
    "Fix\n\nIt was:\n@@ -1 +1 @@\n-a\n+b",
    "Fix\n\n- a list\n+ more\n-- \nFrom here on",
    "Füx",
]
MAILS = "git format-patch --stdout"
# From the commit `base` to `last`, or from the folder `old` to `new`.
ORDINARY = [
    "git diff base last",
    "git diff -U0 base last",
    "git diff -U1 --inter-hunk-context=3 base last",
    "git diff -U9 --patience base last",
    "git diff -W --full-index --binary base last",
    "git diff -M30% -C30% --find-copies-harder base last",
    "git diff -U0 -C30% --find-copies-harder base last",
    "git diff --no-renames --stat --summary -p base last",
    "git diff --no-prefix base last",
    "git diff --src-prefix=before/ --dst-prefix=after/ base last",
    "git diff -R last base",
    "git -c core.quotePath=false -c diff.suppressBlankEmpty=true diff base last",
    "git log -p --reverse -C --find-copies-harder base..last",
    "git log -p --reverse --oneline -C --find-copies-harder base..last",
    f"{MAILS} base..last",
    f"{MAILS} -U0 base..last",
    f"{MAILS} -C30% --find-copies-harder --signature='(my team)' base..last",
    f"{MAILS} --no-signature --no-stat --base=base base..last",
    f"{MAILS} --cover-letter --signature='- me' base..last",
    f"{MAILS} --attach base..last",
    "git format-patch -q -o patches base..last",
    "diff -Naur old new",
    "diff -NarU1 -p --suppress-blank-empty old new",
    "ln -s old a; ln -s new b; TZ=America/Lima diff -Naur a/ b/",
]
# With the causes for which each may be refused.
UNUSUAL = {
    "diff -NarU0 old new": "no context",
    "diff -Narc old new": "no unified diff",
    "diff -Nar old new": "no unified diff",
    "git diff --color base last": "colour",
    "git diff -D --no-renames base last": "deletes this file",
    "git diff -B1%/1% -M30% base last": "each other's places|exists already",
}
FORMS = [*ORDINARY, *UNUSUAL]
SAVED = {
    "as written": lambda text: text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "no final newline": lambda text: text.removesuffix(b"\n"),
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text,
}


def shell(command, folder, stdin=b""):
    settings = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
    environment = os.environ | toy.GIT_USER | settings
    return subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=environment,
        input=stdin,
        capture_output=True,
        check=False,
    )


def some_lines(dice, most):
    return [
        dice.choice(LINES) if dice.random() < 0.5 else b"line %d\n" % dice.randrange(99)
        for _ in range(dice.randint(0, most))
    ]


def edited(dice, data):
    lines = [line + b"\n" for line in data.removesuffix(b"\n").split(b"\n")] if data else []
    for _ in range(dice.randint(1, 3)):
        at = dice.randint(0, len(lines))
        lines[at : at + dice.randint(0, 2)] = some_lines(dice, 3)
    text = b"".join(lines)
    return text.removesuffix(b"\n") if dice.random() < 0.15 else text


def new_file(dice):
    return edited(dice, b"".join(some_lines(dice, 30))), dice.random() < 0.2


def changed(dice, tree):
    """A tree gives each path its bytes, and whether it is executable."""
    tree = dict(tree)
    for _ in range(dice.randint(1, 3)):
        source, target = dice.choice(sorted(tree)), f"vllm/{dice.choice(NAMES)}"
        data, executable = tree[source]
        kind = dice.choice(["edit", "edit", "edit", "add", "copy", "move", "swap", "mode", "drop"])
        if kind == "add":
            tree[target] = dice.choice([new_file(dice), new_file(dice), (b"", False)])
        elif kind == "mode":
            tree[source] = data, not executable
        elif kind == "drop" and len(tree) > 1:
            del tree[source]
        elif kind == "swap" and target in tree:
            tree[source], tree[target] = tree[target], tree[source]
        elif kind in ("copy", "move"):
            if kind == "move":
                del tree[source]
            tree[target] = dice.choice([data, edited(dice, data)]), executable
        else:
            tree[source] = edited(dice, data), executable
    return tree


def commit_all(folder, trees, dice):
    stream = b""
    for number, tree in enumerate(trees, 1):
        message = dice.choice(MESSAGES).encode()
        stream += b"commit refs/heads/last\nmark :%d\ncommitter model <m> 1 +0000\n" % number
        stream += b"data %d\n%s\ndeleteall\n" % (len(message), message)
        for path, (data, executable) in tree.items():
            name, mode = path.replace('"', '\\"').encode(), b"755" if executable else b"644"
            stream += b'M %s inline "%s"\ndata %d\n%s\n' % (mode, name, len(data), data)
    stream += b"reset refs/heads/base\nfrom :1\n"
    shell("git init -q --template= && git fast-import", folder, stream).check_returncode()


def write_tree(folder, tree):
    for path, (data, executable) in tree.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
        (folder / path).chmod(0o755 if executable else 0o644)


def git_applied(folder, tree, text, options):
    write_tree(folder, tree)
    if shell(f"git init -q --template= && git apply {options}", folder, text).returncode:
        return None
    files = filter(os.path.isfile, folder.glob("vllm/**/*"))
    return {
        str(p.relative_to(folder)): (p.read_bytes(), bool(p.stat().st_mode & 0o100)) for p in files
    }


def built(folder, tree):
    """The tree in the wheel that the folder's patches give."""
    files = {"vllm/__init__.py": ""}
    for path, (data, executable) in tree.items():
        entry = zipfile.ZipInfo(path)
        entry.external_attr = (0o100755 if executable else 0o100644) << 16
        files[entry] = data
    with open_tree(toy.write_wheel(folder, files), None) as source:
        overlay = make_overlay(
            make_plan(source, read_series(folder / "patches"), Target()).accepted()
        )
        with Wheel(prune_wheel(source.wheel, parse_archs("sm120"), folder / "pruned", [])) as base:
            wheel = patch_wheel(base, overlay, [], folder / "out", overlay.patch_set)
    with zipfile.ZipFile(wheel) as archive:
        return {
            entry.filename: (archive.read(entry), bool(entry.external_attr >> 16 & 0o100))
            for entry in archive.infolist()
            if entry.filename.startswith("vllm/") and not entry.filename.startswith("vllm/_")
        }


def quoted_printable(mails):
    text = b""
    for mail in mails.split(b" Mon Sep 17 00:00:00 2001\n")[1:]:
        head, _, body = mail.rpartition(b"\nFrom ")[0].partition(b"\n\n")
        head = head.replace(b"\nContent-Transfer-Encoding: 8bit", b"")
        body = b"=0D".join(map(quopri.encodestring, (body + b"\n").split(b"\r")))
        text += b"From 0 Mon Sep 17 00:00:00 2001\n%s\n" % head
        text += b"Content-Transfer-Encoding: quoted-printable\n\n" + body
    return text


def try_example(seed, folder):
    dice, form = random.Random(seed), FORMS[seed % len(FORMS)]
    trees = [{f"vllm/{name}": new_file(dice) for name in dice.sample(NAMES, dice.randint(1, 4))}]
    for _ in range(dice.randint(1, 3)):
        while (tree := changed(dice, trees[-1])) in trees:
            pass
        trees.append(tree)
    base, expected = trees[0], trees[-1]
    (folder / "patches").mkdir(parents=True)
    if "git " in form:
        commit_all(folder, trees, dice)
    else:  # Such a diff has no modes, and cannot tell an empty file from a missing one.
        base = {path: (data or b"old\n", False) for path, (data, _) in base.items()}
        expected = {path: (data or b"new\n", False) for path, (data, _) in expected.items()}
        expected["vllm/more"] = b"more\n", False
        write_tree(folder / "old", base)
        write_tree(folder / "new", expected)
    written = shell(form, folder)
    assert not written.stderr
    if text := written.stdout:
        is_mail = form == f"{MAILS} base..last" and dice.random() < 0.5
        saved = quoted_printable(text + b"\nFrom ") if is_mail else text
        (folder / "patches/it.patch").write_bytes(dice.choice(list(SAVED.values()))(saved))
    causes = UNUSUAL.get(form)
    if "git diff" in form and not causes and dice.random() < 0.4:
        # The release has moved on, so only git can say what the diff gives.
        base = {path: (edited(dice, data), mode) for path, (data, mode) in base.items()}
        options = "--unidiff-zero" * ("-U0" in form) + " -p0" * ("no-prefix" in form)
        expected = git_applied(folder / "moved", base, text, options)
        causes = "context|would join two lines" if expected else "does not apply"
        # Without context, git also finds a file's unended last line in one that has an end.
        causes += "|does not apply" * ("-U0" in form and b"\n\\ No newline" in text)
    try:
        result = built(folder, base)
    except InputError as error:
        result = str(error)
    if causes and isinstance(result, str) and re.search(causes, result):
        return "refused"
    assert result == expected
    return "equal"


def test_the_wheel_is_gits_result_or_is_refused_with_the_cause(tmp_path):
    outcomes = Counter()
    for seed in range(EXAMPLES):
        try:
            outcomes[try_example(seed, tmp_path / str(seed))] += 1
        except AssertionError as error:
            error.add_note(f"Example {seed}, in {tmp_path}: {FORMS[seed % len(FORMS)]}")
            raise
        shutil.rmtree(tmp_path / str(seed))
    print(outcomes)
    assert outcomes["equal"] > 2 * outcomes["refused"] > 0

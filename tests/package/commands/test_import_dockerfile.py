"""Tests the import of a Dockerfile's steps as patches, which git then applies as a check."""

import os
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy
from support.dockerfiles import FROM, SITE, engine_with, sed

from enginekiln.importer.dockerfiles.parsing import Variables, version_in

ENGINE = "vllm/engine.py"
SCRIPT = """import pathlib, vllm
path = pathlib.Path(vllm.__file__).with_name("engine.py")
path.write_text(path.read_text().replace("return 1\\n", "return 100\\n"))
"""
USUAL = f"""ARG TAG=v9.0
FROM vllm/vllm-openai:${{TAG}}
LABEL by=me
RUN apt-get update && apt-get install -y ffmpeg && rm -rf /var/lib/apt/lists/*
ENV HF_HOME=/models
WORKDIR /opt/fixes
COPY fix_one.py two.diff ./
RUN python3 fix_one.py
RUN patch -p1 -d {SITE} \\
    # A comment, and a hunk that needs the line above.
    < two.diff
COPY overlay/ {SITE}/vllm/
RUN python3 -c "import vllm.engine as e; assert e.step_1() == 200"
RUN rm {SITE}/vllm/vendored.py && echo done > /etc/marker
COPY serve.sh /
CMD ["/serve.sh"]
"""


def test_each_step_that_changes_the_engine_is_a_patch_in_order(importer, docker):
    second = toy.engine_diff("return 100", "return 200", engine_with((1, 100)))
    files = {
        "fix_one.py": SCRIPT,
        "two.diff": second,
        "serve.sh": "",
        "overlay/a/new.py": "N = 1\n",
    }
    importer.write(files)
    rows = docker.run(USUAL)
    by_status = {
        "not needed": [1, 2, 13],
        "left to you": [3, 4, 5, 6, 7, 15, 16],
        "carried over": [8, 9, 12, 14],
    }
    assert {n: row["status"] for n, row in rows.items()} == {
        line: status for status, lines in by_status.items() for line in lines
    }
    assert "ffmpeg" in rows[4]["reason"]
    assert "/etc/marker" in rows[14]["left"][0]
    names = ["fix-one.patch", "two.patch", "copy-overlay.patch", "edit-vendored.patch"]
    assert (importer.patches / "series").read_text().split() == names
    assert docker.result["patches"] == [f"patches/{name}" for name in names]
    assert "warning" not in docker.said
    assert "imported already, as patches/fix-one.patch" in docker.refusal(USUAL)
    assert importer.changes() == {
        ENGINE: engine_with((1, 200)),
        "vllm/a/new.py": "N = 1\n",
        "vllm/vendored.py": None,
    }


def test_the_report_has_a_line_for_each_instruction_and_no_login(project):
    text = FROM + f"RUN {sed(1, 7)}\nADD https://me:hunter2@files.invalid/m.bin /m\nEXPOSE 1\n"
    result = project.import_text("x.Dockerfile", text)
    assert [line[:18].split(None, 1)[1].strip() for line in result.stdout.splitlines()] == [
        *("not needed", "carried over", "left to you", "left to you")
    ]
    assert "hunter2" not in result.stdout + result.stderr
    assert project.changed_files() == {ENGINE: engine_with((1, 7))}


def test_heredocs_as_a_windows_editor_saves_them(importer, docker):
    text = f"""\ufeff# escape=`
{FROM}ARG N=40
SHELL ["/bin/bash", "-eo", "pipefail", `
  "-c"]
RUN <<EOF
[[ $N == 41 ]]
sed -i "s/return 1$/return $N/" {SITE}/vllm/engine.py
EOF
RUN python3 - <<'A' && cat <<-B >>{SITE}/vllm/vendored.py
open("{SITE}/vllm/one.py", "w").write("X = '$N'\\n")
A
\tY = $N
\tB
RUN <<EOF
#!/usr/bin/env python3
open("{SITE}/vllm/two.py", "w").write("Z = 2\\n")
EOF
COPY <<three.py <<"four.py" {SITE}/vllm/
W = "$N"
three.py
V = "$N"
four.py
RUN ["sed", "-i", "s/return 2$/return '$N'/", "{SITE}/vllm/engine.py"]
"""
    docker.run(text.replace("\n", "\r\n"), "--build-arg", "N=41", name="Containerfile")
    assert importer.changes() == {
        ENGINE: engine_with((1, 41), (2, "'$N'")),
        "vllm/vendored.py": "VENDORED = 1\nY = 41\n",
        "vllm/one.py": "X = '$N'\n",
        "vllm/two.py": "Z = 2\n",
        "vllm/three.py": 'W = "41"\n',
        "vllm/four.py": 'V = "$N"\n',
    }


def test_variables_have_dockers_scopes(importer, docker):
    text = f"""ARG OUTER=o HIDDEN=h
{FROM[:-1]} AS base
ARG OUTER TARGETARCH UNSET
ENV A=1 PATH=/opt/tools:$PATH
ENV A=2 B=$A C="x  y"
ENV D two words
FROM base
COPY --chmod=755 tool /opt/tools/
WORKDIR $ROOT
WORKDIR vllm
RUN tool "$OUTER,$UNSET,$TARGETARCH,$A,$B,$C,$D" > seen.txt
"""
    importer.write({"tool": '#!/bin/sh\necho "$1"\n'})
    assert "--env ROOT=VALUE" in docker.refusal(text)
    assert "reads $HIDDEN" in docker.refusal(
        text.replace("$UNSET", "$HIDDEN"), "--env", "ROOT={site}"
    )
    docker.run(text, "--env", "ROOT={site}", "--build-arg", "TYPO=1")
    assert "no ARG TYPO" in docker.said
    assert importer.changes() == {"vllm/seen.txt": "o,,amd64,2,1,x  y,two words\n"}


NAMES = st.sampled_from(["FULL", "EMPTY", "UNSET"])
PLAIN = st.text("ab./-", min_size=1, max_size=3)
REFERENCES = st.recursive(
    st.builds("${}.".format, NAMES)
    | st.builds("${{{}}}".format, NAMES)
    | st.builds(
        "${{{}{}{}}}".format,
        NAMES,
        st.sampled_from(["#", "##", "%", "%%"]),
        st.text("ab./*?", min_size=1, max_size=3),
    ),
    lambda inner: st.builds(
        "${{{}{}{}}}".format, NAMES, st.sampled_from([":-", "-", ":+", "+"]), inner | PLAIN
    ),
    max_leaves=3,
)
PIECES = PLAIN | REFERENCES | st.just(r"\$FULL")


@given(st.lists(PIECES | PIECES.map('"{} "'.format) | PIECES.map("'{} '".format), max_size=4))
def test_a_value_expands_as_in_a_shell(pieces):
    word, known = "".join(pieces), {"FULL": "a/b.a b/.b", "EMPTY": ""}
    variables = Variables("\\", known)
    variables.assign(["X", word, "="])
    expected = subprocess.check_output(["/bin/sh", "-c", f'X={word}; printf %s "$X"'], env=known)
    assert variables.values["X"] == expected.decode()


STAGES = f"""{FROM[:-1]} AS base
RUN {sed(1, 10)}
FROM alpine AS maker
RUN mkdir /out && echo 'MADE = 1' > /out/made.py
FROM base AS side
RUN {sed(2, 20)} && echo 'SIDE = 1' > {SITE}/vllm/side.py
FROM base AS broken
RUN false
FROM base AS final
COPY --from=maker /out/ {SITE}/vllm/
COPY --from=2 {SITE}/vllm/side.py {SITE}/vllm/
FROM final
RUN {sed(3, 30)}
"""


def test_only_the_stages_that_the_target_needs_count(importer, docker):
    rows = docker.run(STAGES, "--target", "final")
    assert list(rows) == list(range(1, 14))
    assert [line for line, row in rows.items() if "does not use" in row["reason"]] == [7, 8, 12, 13]
    assert importer.changes() == {
        ENGINE: engine_with((1, 10)),
        "vllm/made.py": "MADE = 1\n",
        "vllm/side.py": "SIDE = 1\n",
    }
    assert "base maker side" in docker.refusal(STAGES, "--target", "none", expect=2)


def test_an_environment_that_is_built_in_one_stage_and_copied(importer, docker):
    text = f"""FROM python:3.12 AS builder
RUN python3 -m venv /opt/env && /opt/env/bin/pip install vllm==9.0 plugin==2
RUN {sed(1, 10, '"$(pip show vllm | sed -n "s/^Location: //p")/vllm/engine.py"')}
FROM python:3.12-slim
COPY --from=builder /opt/env /opt/env
"""
    docker.run(text)
    assert docker.result["command"].endswith("--with plugin==2")
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


def test_the_context_its_ignore_file_and_mounts_are_followed(importer, docker):
    files = {
        f"over/{name}": f"# {name}\n" for name in ("a.py", "b.py", "c.txt", "no/d.py", "no/e.py")
    }
    diff = toy.engine_diff("return 5", "return 55")
    importer.write(
        files | {".dockerignore": "**/b.py\nover/no\n!over/no/e.py\n", "p/5.diff": diff}, "r"
    )
    with tarfile.open(importer.root / "r/more.tgz", "w:gz") as archive:
        archive.add(importer.root / "r/over/b.py", "packed/b.py")
    text = f"""{FROM}WORKDIR {SITE}
COPY --exclude=*.txt over vllm/all
COPY over/*.py vllm/some/
COPY over/a.py vllm/renamed.py
COPY --parents over/./no/e.py vllm/
ADD more.tgz vllm
RUN --mount=type=cache,target=/c --mount=source=p,target=/p,rw patch -p1 </p/5.diff && rm /p/*
RUN test ! -e /p
"""
    docker.run(text, name="r/docker/Dockerfile.x")
    assert (importer.root / "r/p/5.diff").exists()
    origins = {"all/a": "a", "all/no/e": "no/e", "some/a": "a", "renamed": "a", "no/e": "no/e"}
    copied = {
        f"vllm/{to}.py": f"# {name}.py\n" for to, name in (origins | {"packed/b": "b"}).items()
    }
    assert importer.changes() == copied | {ENGINE: engine_with((5, 55))}
    assert "the context has no over/b.py" in docker.refusal(
        FROM + "COPY over/b.py /", name="r/Dockerfile"
    )
    docker.run(FROM + f"COPY b.py {SITE}/vllm/", "--context", "r/over")
    assert importer.changes() == {"vllm/b.py": "# b.py\n"}


def test_links_mean_what_they_mean_in_the_image(importer, docker):
    outside = importer.root / "outside"
    importer.write({"outside/key": "private", "app/new.py": "N = 1\n"})
    os.symlink(outside / "key", importer.root / "app/key")
    text = f"""{FROM}RUN ln -s {SITE}/vllm /engine && ln -s {outside} /way
COPY new.py /engine/
COPY new.py /way/
"""
    docker.run(text, name="app/Dockerfile")
    assert os.listdir(outside) == ["key"]
    assert importer.changes() == {"vllm/new.py": "N = 1\n"}
    assert "has no key" in docker.refusal(FROM + f"COPY key {SITE}/vllm/", name="app/Dockerfile")


def test_an_engine_that_is_not_in_site_packages(importer, docker):
    text = f"FROM mine\nRUN {sed(1, 10, '/src/vllm/engine.py')}\n"
    assert "add --site /src." in docker.refusal(text)
    docker.run(text, "--site", "/src")
    assert importer.changes() == {ENGINE: engine_with((1, 10))}
    importer.write({"engine.py": "NEW = 1\n"})
    text = "FROM mine\nCOPY engine.py /app/vllm/\n"
    assert "add --site /app." in docker.refusal(text)
    docker.run(text, "--site", "/app")
    assert importer.changes() == {ENGINE: "NEW = 1\n"}
    docker.run(f"{text}RUN cp /app/vllm/engine.py {SITE}/vllm/copy.py\n")
    assert importer.changes() == {"vllm/copy.py": "NEW = 1\n"}


def test_sglangs_image_starts_in_its_checkout(importer, docker):
    importer.wheel = toy.write_wheel(importer.root, {"sglang/a.py": "A = 1\n"}, "sglang")
    importer.stock = {"python/sglang/a.py": "A = 1\n"}
    importer.write({"a.diff": toy.diff("python/sglang/a.py", "A = 1\n", "A = 2\n")})
    text = "FROM lmsysorg/sglang:v9.1\nCOPY a.diff .\nRUN git apply a.diff && git diff --check\n"
    assert "it starts from sglang 9.1, and SPEC is sglang 9.0" in docker.refusal(text)
    docker.run(text, "--force")
    assert importer.changes() == {"python/sglang/a.py": "A = 2\n"}
    text = "FROM lmsysorg/sglang:v9.0\nRUN git log -1 > python/sglang/commit.txt\n"
    assert "needs the repository's history (git log)" in docker.refusal(text)


@pytest.mark.parametrize(
    ("image", "version"),
    [
        ("vllm/vllm-openai:v0.28.0-cu130@sha256:0", "0.28.0"),
        ("team/runner:cuda13.0-vllm0.10.1.post1", "0.10.1.post1"),
        ("host:5000/vllm:2026-08-16-v0.27.1", "0.27.1"),
        ("nvidia/vllm:25.09-py3", None),
        ("vllm/vllm-openai:latest", None),
        ("nvidia/cuda:13.0.2", None),
    ],
)
def test_the_release_is_read_from_an_images_tag(image, version):
    assert version_in(image, "vllm") == version


URL = "https://files.invalid"
FETCH = f"import urllib.request as u; u.urlretrieve('{URL}/e', '{SITE}/vllm/engine.py')"


@pytest.mark.parametrize(
    ("steps", "line"),
    [
        (f"RUN curl -sL {URL}/1.diff | patch -p1 -d {SITE}", 3),
        (f"RUN wget -O /tmp/1.diff {URL}/1\nRUN cat /tmp/1.diff | patch -p1 -d {SITE}", 4),
        (f"RUN curl -o /tmp/a.py {URL}/fix.py\nRUN python3 /tmp/a.py", 4),
        (f"RUN git clone /none /src\nRUN cp /src/engine.py {SITE}/vllm/", 4),
        (f"ADD {URL}/engine.py {SITE}/vllm/", 3),
        (f"COPY --from=team/fixes /engine.py {SITE}/vllm/", 3),
        (f"FROM vllm/vllm-openai:v8.0\n{FROM}COPY --from=1 {SITE}/vllm {SITE}/vllm", 5),
    ],
)
def test_a_step_that_needs_the_network_to_change_the_engine_is_refused(docker, steps, line):
    error = docker.refusal(f"{FROM}RUN {sed(1, 10)}\n{steps}\n")
    assert error.startswith(f"Dockerfile:{line}: it ")
    assert "\n  docker build -t patched -f Dockerfile .\n" in error
    assert "\n  enginekiln import mine oci:patched\n" in error


def test_an_edit_that_lacks_its_download_is_refused_until_it_is_skipped(importer, docker):
    text = f'{FROM}RUN python3 -c "{FETCH}" || true\nRUN {sed(1, 10)}\n'
    assert "needs the network" in docker.refusal(text)
    assert docker.run(text, "--skip", "2")[2]["status"] == "left to you"
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


def test_a_check_that_needs_the_image_does_not_stop_an_edit(importer, docker):
    text = f"{FROM}RUN {sed(1, 10)} && python3 -c 'import only_in_the_image' && echo $NAME\n"
    assert "checks cannot run here" in docker.run(text, name="image.txt")[2]["reason"]
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


def test_an_edit_that_stops_for_want_of_the_image_is_taken_by_force(importer, docker):
    text = f"{FROM}RUN {sed(1, 10)} && only-in-the-image\n"
    assert "needs the base image's only-in-the-image" in docker.refusal(text)
    assert "stopped there" in docker.run(text, "--force")[2]["left"][0]
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


def test_a_backup_stays_out_until_a_step_uses_it(importer, docker):
    text = f"""{FROM}WORKDIR {SITE}/vllm
RUN cp engine.py engine_old.py && cp vendored.py vendored.py.bak
RUN echo 'from .engine_old import *' > engine.py
"""
    assert "vendored.py.bak" in docker.run(text)[3]["reason"]
    expected = {ENGINE: "from .engine_old import *\n", "vllm/engine_old.py": toy.ENGINE}
    assert importer.changes() == expected


def test_a_package_that_is_deleted_and_filled_again(importer, docker):
    importer.wheel = toy.write_wheel(importer.root, toy.PACKAGE)
    importer.write({"__init__.py": "NEW = 1\n"})
    docker.run(f"{FROM}RUN rm -r {SITE}/vllm\nCOPY __init__.py {SITE}/vllm/\n")
    assert importer.changes() == {"vllm/__init__.py": "NEW = 1\n", ENGINE: None}


def test_other_steps_that_cannot_run_here_are_left_to_the_user(importer, docker):
    steps = {
        f"curl -o /model.bin {URL}/model.bin": "needs the network",
        "useradd me": "useradd",
        "git clone /none /front": "needs the network",
        "python3 -c \"open('/front/a', 'a')\"": "line 4 may make",
    }
    rows = docker.run(FROM + "".join(f"RUN {step}\n" for step in steps) + f"RUN {sed(1, 10)}")
    for line, words in enumerate(steps.values(), 2):
        assert words in rows[line]["left"][0]
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no FROM"),
        ("RUN true\n" + FROM, ":1: RUN comes before the first FROM"),
        (FROM + "RNU true", ":2: unknown instruction"),
        (FROM + "RUN <<EOF\ntrue", ":2: unterminated heredoc"),
        (FROM + "ONBUILD RUN true\nFROM 0", ":2: a later stage"),
        (FROM + "COPY <<a.sh /usr/bin/\npatch\na.sh\nRUN sh /usr/bin/a.sh", "the sandbox shows"),
        (FROM + "ENV HF_TOKEN=abc", ":2: HF_TOKEN is a secret"),
        (FROM + "EXPOSE 99999", ":2: there is no port"),
        (FROM + "COPY one", ":2: COPY takes a source and a destination"),
        (FROM + "ENV A=${B", ":2: failed to process"),
        (FROM + "COPY --from=0 /a /b", ":2: the stage 0 does not end before"),
        (FROM + f"RUN {sed(1, 10)}\nRUN grep -q MARK {SITE}/vllm/engine.py", ":3: it failed"),
        (FROM + f"RUN {sed(1, 10, f'{SITE}/vllm/gone.py')}", "No such file"),
        (FROM + f"RUN echo '(' >> {SITE}/vllm/engine.py", "invalid as Python"),
        (FROM + f"RUN head -c9 /dev/zero > {SITE}/vllm/k.bin", ":2: vllm/k.bin is a binary"),
        (FROM + "RUN pip install vllm==8.0", ":2: it installs vllm==8.0"),
        (FROM + "RUN pip install /s/vllm", ":2: it installs /s/vllm"),
        (FROM + f"RUN {sed(1, 10)}\nRUN pip install --force-reinstall vllm==9.0", "undoes"),
    ],
)
def test_bad_input_names_its_line_and_changes_nothing(docker, text, words):
    assert words in docker.refusal(text)


def test_options_that_do_not_fit_the_input_are_refused(importer, docker):
    assert "need the sandbox" in docker.refusal(FROM, "--no-sandbox", expect=2)
    assert "in line 1" in docker.refusal(FROM, "--skip", "1", expect=2)
    assert "--target is for" in importer.text("a.sh", "true", "--target", "x", expect=2)


def test_a_diff_that_half_applies_is_refused_although_its_step_succeeds(importer, docker):
    half = toy.engine_diff("return 5", "return 55") + toy.diff("vllm/vendored.py", "A\n", "B\n")
    importer.write({"half.diff": half})
    text = f"{FROM}COPY half.diff /\nRUN patch -fs -p1 -d {SITE} </half.diff >/dev/null || true\n"
    assert "only in part" in docker.refusal(text)
    docker.run(text, "--force")
    assert importer.changes() == {ENGINE: engine_with((5, 55))}


def test_a_long_chain_of_stages_works_or_is_refused(importer, docker):
    first = f"{FROM.strip()} AS s0\nRUN {sed(1, 10)}\n"
    docker.run(first + "".join(f"FROM s{n} AS s{n + 1}\n" for n in range(1100)))
    assert importer.changes() == {ENGINE: engine_with((1, 10))}
    copies = (f"FROM scratch AS s{n + 1}\nCOPY --from=s{n} /opt /opt\n" for n in range(300))
    assert "stages copy from each other" in docker.refusal(first + "".join(copies))

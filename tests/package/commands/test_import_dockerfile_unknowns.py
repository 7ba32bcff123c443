"""Tests that a Dockerfile's replay refuses what it cannot know, and separates a step's diffs."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy
from support.dockerfiles import FROM, SITE, engine_with, sed

from enginekiln.importer.dockerfiles.instructions.code import Code
from enginekiln.importer.shell import Script

ENGINE, EDIT = "vllm/engine.py", sed(1, 10)
WRITE = f"open('{SITE}/vllm/new.py', 'w').write"


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (f'RUN echo "N = ${{CUDA:-1}}" > {SITE}/vllm/new.py', "reads $CUDA"),
        (f"RUN python3 -c \"import os; {WRITE}(os.getenv('CUDA', ''))\"", "reads $CUDA"),
        ("ENV MINE=cu$CUDA", "reads $CUDA"),
        (f"RUN if [ -d /usr/local/cuda ]; then {EDIT}; fi", "looks for /usr/local/cuda"),
        (f"RUN if grep -q avx /proc/cpuinfo; then {EDIT}; fi", "/proc/cpuinfo"),
        (f"RUN echo N = $(nproc) > {SITE}/vllm/new.py", "the base image's nproc"),
        (f"RUN {EDIT} && rm -f {SITE}/other/a.py", "looks for other in site-packages"),
        (f"RUN grep -rl 'return 1' {SITE} | xargs sed -i s/1/2/", "searches all of site-packages"),
        (f"RUN python3 -c \"import os; {WRITE}(str(os.listdir('{SITE}')))\"", "searches all"),
        ("RUN curl -s https://files.invalid/a | sh", "needs the network (curl)"),
        ("RUN wget https://files.invalid/a && pip install later", "needs the network (wget)"),
        ("RUN rm -rf /usr/local/cuda/compat", "looks for /usr/local/cuda/compat"),
        ("RUN echo /x >> /etc/ld.so.conf", "appends to /etc/ld.so.conf"),
        ("RUN ln -s a /usr/lib/libcuda.so || true", "changes /usr/lib/libcuda.so"),
        (f"RUN rm -rf {SITE} && git clone /none {SITE}", "such as a clone"),
        ("COPY Dockerfile /opt/venv/lib/python3.12/site-packages/vllm/", "add --site /opt/venv/"),
        ("RUN python3 -m venv /tools && /tools/bin/pip install a", "second Python environment"),
    ],
)
def test_a_step_whose_effect_is_not_known_is_refused(docker, step, words):
    error = docker.refusal(f"{FROM}{step}\n")
    assert error.startswith("Dockerfile:2: it ")
    assert words in error
    assert "\n  enginekiln import mine oci:patched\n" in error


def test_what_is_known_is_answered_as_in_the_image(importer, docker):
    text = f"""{FROM}RUN for site in /opt/venv/lib/python3.12/site-packages {SITE}; do \\
    if [ -d $site/vllm ]; then echo "A = '$(uname -m) $CUDA'" > $site/vllm/a.py; fi; done \\
  && python3 -c "import platform; {WRITE}('B = %r' % platform.machine())" \\
  && find {SITE} -name __pycache__ -delete && rm -rf /root/.cache /var/lib/apt/lists/* /tmp/x
"""
    importer.wheel = toy.write_wheel(importer.root, importer.stock, cpu="aarch64")
    assert not docker.run(text, "--cpu", "aarch64", "--env", "CUDA=13")[2]["left"]
    assert importer.changes() == {"vllm/a.py": "A = 'aarch64 13'\n", "vllm/new.py": "B = 'aarch64'"}


def test_the_first_step_shows_where_an_unknown_image_has_the_engine(importer, docker):
    path = "/opt/venv/lib/python3.12/site-packages/vllm/engine.py"
    docker.run(f"FROM mine\nRUN {sed(1, 10, path)} && /opt/venv/bin/python -c 'import vllm'\n")
    assert importer.changes() == {ENGINE: engine_with((1, 10))}


def test_each_diff_of_a_step_is_a_patch(importer, docker):
    names = ("cache", "router", "sampler", "worker")
    diffs = {
        f"fixes/{n}.diff": toy.engine_diff(f"return {2 * i}\n", f"return '{n}'\n")
        for i, n in enumerate(names, 1)
    }
    importer.write(diffs)
    text = f"""{FROM}COPY fixes /fixes
RUN cd {SITE} && {EDIT} && for n in cache router; do patch -p1 < /fixes/$n.diff; done \\
  && git apply /fixes/sampler.diff /fixes/worker.diff && touch vllm/last.py && rm -r /fixes
"""
    docker.run(text)
    patches = [f"{name}.patch" for name in ("edit-engine", *names, "edit-last")]
    assert (importer.patches / "series").read_text().split() == patches
    for name in names:
        added = [line for line in (importer.patches / f"{name}.patch").open() if line[:2] == "+ "]
        assert added == [f"+    return '{name}'\n"]
    edits = [(1, 10), *((2 * number, f"'{name}'") for number, name in enumerate(names, 1))]
    assert importer.changes() == {ENGINE: engine_with(*edits), "vllm/last.py": ""}


def test_a_file_that_the_context_lacks_is_blamed_on_the_context(importer, docker):
    text = f"{FROM}COPY . /project\nRUN cd {SITE} && git apply /project/fixes/a.diff\n"
    assert "Give --context" in docker.refusal(text, name="docker/Dockerfile")


def test_the_series_is_applied_once_however_many_steps_there_are(importer, docker, monkeypatch):
    from enginekiln.patches import patching

    calls, apply = [], patching.git_apply
    monkeypatch.setattr(patching, "git_apply", lambda *given: calls.append(1) or apply(*given))
    importer.write({"a.py": "A = 1\n"})
    docker.run(FROM + "".join(f"COPY a.py {SITE}/vllm/a{n}.py\n" for n in range(12)))
    assert len(calls) == 12


NAMES = st.sampled_from("ABC")
STATEMENTS = st.one_of(
    *(NAMES.map(form.format) for form in ("{}=1", "export {}=1", "for {} in 1; do :; done")),
    *(NAMES.map(form.format) for form in (": ${}", ': "a ${{{}}}"', ": '${}'", r": \${}")),
    NAMES.map(": <<'E'\n${}\nE".format),
    st.builds("{}=${}".format, NAMES, NAMES),
)


@given(st.lists(STATEMENTS, max_size=5).map("\n".join))
def test_a_variable_comes_from_outside_if_bash_finds_it_unset(text):
    unset = []
    for name in "ABC":
        others = {other: "1" for other in "ABC" if other != name}
        failed = subprocess.run(
            ["/bin/bash", "-uc", text], env=others, capture_output=True, check=False
        )
        unset += [name] if failed.returncode else []
    assert sorted(Script(text).variables_from_outside) == unset


@pytest.mark.parametrize(
    ("work", "checks"),
    [
        ("sed -i s/a/b/ f && ", "grep -q b f && echo 'a && b' 2>/dev/null"),
        ("grep -q a f && rm f; ", "python3 - <<'E'\nimport vllm\nE"),
        ("grep -q a f && echo b >> f", ""),
        ("grep -q a f || rm f", ""),
        ("rm f || grep -q a f", ""),
        ("echo $(rm f)", ""),
        ("true && python3 - <<'E'\nopen('f', 'w')\nE", ""),
        ("python3 unseen.py", ""),
    ],
)
def test_only_the_last_commands_that_cannot_write_are_checks(work, checks):
    code = Code(work + checks, {}, {})
    assert code.scripts[0].split_off_end(code.is_a_check) == (work, checks)

"""Tests the import of what a Dockerfile installs, and of its edits to the engine's companions."""

import json
import shlex

import pytest
from support import images, toy
from support.dockerfiles import FROM, SITE, engine_with, sed

from enginekiln.cli import main
from enginekiln.lanes.image_settings import ImageFile, ImageSettings

MODELS = f"{SITE}/transformers/models.py"


@pytest.fixture
def index(project, importer):
    needs = ["transformers==5.0", "spare", "kept<2", 'sound; extra == "audio"']
    toy.publish(project.index, requires=needs)
    for version in ("5.0", "6.0"):
        files = {"transformers/models.py": f"def f():\n    return 1\n# {version}\n"}
        toy.write_wheel(
            project.index, files | {"transformers/__init__.py": ""}, "transformers", version
        )
    for name in ("spare", "kept", "sound", "listed", "heavy"):
        for version in ("1.0", "2.0"):
            toy.write_wheel(project.index, {f"{name}.py": ""}, name, version)


@pytest.fixture
def lane(index, capsys):
    assert main(["pin", "toy", "vllm==9.0"]) == 0
    capsys.readouterr()


def versions(project):
    return {pin["name"]: pin["version"] for pin in project.lock()["runtime"]}


@pytest.mark.usefixtures("lane")
def test_installs_change_the_lock_and_a_companion_gets_its_own_series(project, importer, docker):
    importer.write({"needs.txt": "listed<2 \\\n  --hash=sha256:0\nwin; sys_platform == 'win32'\n"})
    wheel = toy.write_wheel(project.root, {"plugin.py": ""}, "plugin", "3.0", ["heavy"])
    text = f"""{FROM}COPY needs.txt {wheel.name} /tmp/
RUN pip install --no-cache-dir -U pip && pip install kept
RUN uv pip install --system transformers==6.0 "vllm[audio]" -r /tmp/needs.txt /tmp/*.whl
RUN python3 -m pip uninstall -y spare heavy
RUN {sed(1, 10)} && {sed(1, 11, MODELS)}
"""
    rows = docker.run(text, spec="toy")
    expected = {"transformers": "6.0", "kept": "1.0", "sound": "2.0", "listed": "1.0"}
    assert versions(project) == expected | {"plugin": "3.0"}
    statuses = [rows[line]["status"] for line in range(3, 7)]
    assert statuses == ["not needed", *["carried over"] * 3]
    assert docker.result["locks"] == ["third_party/lanes/toy.json"]
    assert main(["bundle", "toy", "--arch", "sm120", "-o", "out"]) == 0
    engine, models = (next(project.root.glob(f"out/{name}-*")) for name in ("vllm", "transformers"))
    assert toy.members(engine)["vllm/engine.py"].decode() == engine_with((1, 10))
    assert toy.members(models)["transformers/models.py"] == b"def f():\n    return 11\n# 6.0\n"


@pytest.mark.usefixtures("lane")
@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("RUN pip install absent==1", "Dockerfile:3: its packages cannot be locked"),
        (f"RUN {sed(1, 11, MODELS)}\nRUN pip install transformers==6.0", "4: it installs or"),
        (f"RUN pip install transformers==6.0 && {sed(1, 11, MODELS)}", "patches transformers 5.0"),
        ("RUN pip install git+https://git.invalid/o/tool.git", "3: it builds and installs git+"),
        ("RUN pip install -i https://index.invalid own", "3: it installs own from https://index"),
        ("RUN python3 -c 'import spare; spare.fix()' > /log", "3: it calls spare.fix"),
        ("RUN useradd me\nUSER me", "4: it needs the user me"),
        ('RUN apt-get install tini\nENTRYPOINT ["tini"]', "4: it starts tini"),
    ],
)
def test_patches_and_the_lock_are_written_together_or_not_at_all(docker, steps, words):
    assert words in docker.refusal(f"{FROM}RUN {sed(1, 10)}\n{steps}\n", spec="toy")


@pytest.mark.usefixtures("index")
def test_with_no_lane_the_command_that_locks_is_printed(project, docker):
    find = "$(python3 -c 'import transformers.models as m; print(m.__file__)')"
    text = f"{FROM}RUN pip install 'listed<2' && pip uninstall spare\nRUN {sed(1, 11, find)}\n"
    rows = docker.run(text, "--patches", "patches", spec="vllm==9.0")
    assert rows[2]["status"] == "left to you"
    (patch,) = rows[3]["patches"]
    assert patch.startswith("patches/transformers/")
    assert "\n+    return 11\n" in (project.root / patch).read_text()
    assert main(shlex.split(docker.result["command"])[1:]) == 0
    lock = json.loads((project.root / "third_party/lanes/mine.json").read_text())
    assert lock["packages"] == {"listed": "listed<2", "spare": None}


@pytest.mark.usefixtures("lane")
def test_an_install_moves_only_what_it_upgrades_and_lists_that(project, docker):
    before = versions(project)
    toy.write_wheel(project.index, {"spare.py": ""}, "spare", "3.0")
    docker.run(f"{FROM}RUN pip install listed && pip install -U kept\n", spec="toy")
    assert versions(project) == before | {"listed": "2.0", "kept": "2.0"}
    assert "adds listed 2.0" in docker.said
    assert "moves kept from 1.0 to 2.0" in docker.said


@pytest.mark.usefixtures("lane")
def test_options_may_come_before_the_command_and_requirements_in_utf_16(project, importer, docker):
    (importer.root / "more.txt").write_bytes("heavy==1.0\r\n".encode("utf-16"))
    steps = (
        "pip --timeout 100 install listed==1.0",
        "uv --no-cache pip install --system sound==1.0",
        "pip install -r more.txt",
        "python3 -c 'import listed; assert listed.__version__ == \"1.0\"'",
    )
    rows = docker.run(f"{FROM}COPY more.txt .\nRUN {' && '.join(steps)}\n", spec="toy")
    assert rows[3]["reason"] == "locks listed==1.0, sound==1.0, heavy==1.0"
    assert {versions(project)[name] for name in ("listed", "sound", "heavy")} == {"1.0"}


@pytest.mark.usefixtures("lane")
def test_a_step_sees_the_locked_packages_however_it_names_them(project, importer, docker):
    script = f"""from importlib.metadata import version
open("{SITE}/" "trans" "formers/models.py", "a").write(f"KEPT = {{version('kept')}}\\n")
"""
    importer.write({"fix.py": script})
    rows = docker.run(f"{FROM}COPY fix.py /tmp/\nRUN python3 /tmp/fix.py\n", spec="toy")
    assert rows[3]["patches"] == ["patches/toy/transformers/edit-models.patch"]
    assert "\n+KEPT = 1.0\n" in (project.root / rows[3]["patches"][0]).read_text()


@pytest.mark.usefixtures("lane")
def test_settings_and_other_files_go_to_the_lanes_image(project, importer, docker, monkeypatch):
    monkeypatch.setattr("enginekiln.fetch.conda_solver.solve", lambda *_: [])
    importer.write({"chat.jinja": "{{ messages }}\n", "start.sh": "#!/bin/sh\n"})
    text = f"""{FROM}ARG N=1
ENV FAST=$N PATH=/srv:$PATH
ENV PATH=/more:$PATH LD_LIBRARY_PATH=${{LD_LIBRARY_PATH}}:/srv
WORKDIR /srv
COPY chat.jinja start.sh ./
COPY chat.jinja /tmp/
RUN echo $FAST > made && ln -s made link && chmod +x start.sh && mkdir -m 777 /data
RUN echo 'TEMPLATE = "/srv/chat.jinja"' >> {SITE}/vllm/engine.py
CMD serve 1
ENTRYPOINT ["/srv/start.sh"]
HEALTHCHECK --start-period=1m30s CMD true
LABEL "a b"=$N
EXPOSE 8000
USER 1000
RUN apt-get install -y libibverbs1 git && apt-get purge -y git
COPY chat.jinja /root/.cache/
COPY chat.jinja /tmp/named
LABEL template=/tmp/named
"""
    rows = docker.run(text, spec="toy")
    assert [line for line, row in rows.items() if row["left"]] == [6, 16, 17]
    assert "a patch names /srv/chat.jinja" in rows[6]["left"][0]
    image = ImageSettings.of_lane(project.root, "toy")
    assert image._replace(files=image.loaded_files()) == ImageSettings(
        env={"FAST": "1", "PATH": "/more:/srv:$PATH", "LD_LIBRARY_PATH": "$LD_LIBRARY_PATH:/srv"},
        files={
            "/srv/chat.jinja": ImageFile(b"{{ messages }}\n", 0o644),
            "/srv/start.sh": ImageFile(b"#!/bin/sh\n", 0o755),
            "/srv/made": ImageFile(b"1\n", 0o644),
            "/data": ImageFile(None, 0o777),
            "/tmp/named": ImageFile(b"{{ messages }}\n", 0o644),
            "/srv/link": ImageFile(None, 0o777, "made"),
        },
        entrypoint=("/srv/start.sh",),
        command=("/bin/sh", "-c", "serve 1"),
        workdir="/srv",
        user="1000",
        labels={"a b": "1", "template": "/tmp/named"},
        healthcheck={"Test": ["CMD-SHELL", "true"], "StartPeriod": 90 * 10**9},
        ports=("8000/tcp",),
        packages=("rdma-core",),
    )
    assert "rdma-core" in (project.root / "images/toy.x86_64.lock").read_text()


@pytest.mark.usefixtures("index")
def test_a_lane_on_an_image_knows_its_variables_and_its_files(project, importer, docker, capsys):
    files = images.as_installed(importer.wheel) | {"opt/compat/libcuda.so": ""}
    images.write_layout(project.root / "base", files, Env=["CUDA=13"], WorkingDir="/work")
    assert main(["pin", "toy", "oci:base"]) == 0
    capsys.readouterr()
    removal = "FROM base\nRUN rm -rf /opt/compat\n"
    assert "2: it looks for /opt/compat" in docker.refusal(removal, spec="toy")
    text = f"""FROM base
RUN rm -rf /opt/absent && echo "A = '$CUDA$UNSET $PWD'" > {SITE}/vllm/a.py
RUN pip uninstall -y kernels
"""
    rows = docker.run(text, spec="toy")
    assert "\n+A = '13 /work'\n" in (project.root / rows[2]["patches"][0]).read_text()
    assert rows[3]["status"] == "left to you"


def test_a_wheel_that_another_stage_could_not_build_is_left_to_the_user(importer, docker):
    text = f"""{FROM.strip()} AS maker
RUN git clone /none /gemm && cd /gemm && python3 setup.py bdist_wheel
{FROM}COPY --from=maker /gemm/dist/*.whl /opt/
RUN pip install --break-system-packages /opt/gemm-*.whl && rm /opt/gemm-*.whl
RUN {sed(1, 10)}
"""
    assert docker.run(text)[5]["status"] == "left to you"
    assert importer.changes() == {"vllm/engine.py": engine_with((1, 10))}

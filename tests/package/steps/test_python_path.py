"""Tests the `sys.path` that is worked out for an image, against that of a real Python."""

import json
import os
import subprocess
import sys
import venv

import pytest
from support import images
from support.images import SITE, Link

from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.image import open_image
from enginekiln.oci.python_path import provider, search_paths

SHOW = "import json, sys; print(json.dumps(sys.path))"


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path / "cache"))

    def open_layout(files, **settings):
        layout = images.write_layout(tmp_path / "layout", files, **settings)
        return Filesystem(open_image(str(layout), "x86_64", str))

    return open_layout


@pytest.mark.parametrize("system_site", [False, True])
@pytest.mark.parametrize(
    ("words", "variables"),
    [
        (["-m", "show"], []),
        (["-uX", "utf8", "-c", SHOW], ["PYTHONPATH=relative:/{root}/given:"]),
        (["../tools/show.py"], ["PYTHONPATH=/{root}/given", "PYTHONUSERBASE=/{root}/base"]),
        (["-sP", "show.py"], ["PYTHONPATH=/{root}/given"]),
        (["-Ic", SHOW], ["PYTHONPATH=/{root}/given"]),
        (["show.py"], ["PYTHONSAFEPATH=1", "PYTHONNOUSERSITE=1"]),
    ],
)
def test_the_path_is_that_of_a_real_python(tmp_path, opened, words, variables, system_site):
    root = tmp_path.resolve() / "root"
    venv.create(root / "env", symlinks=True, system_site_packages=system_site)
    site = "lib/python{}.{}/site-packages".format(*sys.version_info)
    texts = {
        **dict.fromkeys(("work/show.py", "tools/show.py"), SHOW),
        **{f"{top}/{site}/user.pth": f"{root}/users" for top in ("home/.local", "base")},
        f"env/{site}/b.pth": f"# comment\ninner\n\n{root}/checkout \n",
        f"env/{site}/a.pth": f"import sys; sys.path.insert(0, '{root}/front')\n",
    }
    for folder in ("users", f"env/{site}/inner", "checkout", "front", "given", "work/relative"):
        texts[f"{folder}/file"] = ""
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    files = {str(path)[1:]: path.read_bytes() for path in [*map(root.joinpath, texts)]}
    files |= {f"{root}/env/pyvenv.cfg"[1:]: (root / "env/pyvenv.cfg").read_text()}
    files |= {f"{root}/env/bin/python"[1:]: ""}
    given = [line.format(root=str(root)[1:]) for line in variables]
    given += [f"HOME={root}/home", f"PATH={root}/env/bin"]
    command, work = ["python", *words], root / "work"
    environment = dict(line.split("=", 1) for line in given)
    real = json.loads(subprocess.check_output(command, cwd=work, env=environment))
    expected = [os.path.normpath(work / folder) for folder in real]
    expected = [folder[1:] for folder in dict.fromkeys(expected) if folder.startswith(str(root))]
    image = opened(files, Entrypoint=command, Env=given, WorkingDir=str(work))
    assert search_paths(image) == [expected]


DEBIAN = ["usr/local/lib/python3.12/dist-packages", "usr/lib/python3/dist-packages"]
SCRIPT = '#!/bin/bash\n# PYTHONPATH=/old\nexport PYTHONPATH="/src:${PYTHONPATH:-}"\nexec "$@"\n'


@pytest.mark.parametrize(
    ("settings", "firsts"),
    [
        ({"Entrypoint": ["vllm", "serve"]}, [["usr/local/bin"]]),
        ({"Entrypoint": ["/bin/sh", "-c", "exec python3 -m vllm"]}, [["work"]]),
        ({"Cmd": ["env", "PYTHONPATH=/a", "python3", "-Pm", "vllm"]}, [["a"]]),
        (
            {"Entrypoint": ["/start.sh"], "Cmd": ["vllm"]},
            [["usr/local/bin"], ["src", "usr/local/bin"], ["work", "usr/local/bin"]],
        ),
        ({"Cmd": ["/bin/sh", "-c", "a && PYTHONPATH=/b vllm"]}, [[], ["b"], ["work"]]),
        (
            {"User": "1000"},
            [
                ["home/me/.local/lib/python3.12/site-packages"],
                ["work", "home/me/.local/lib/python3.12/site-packages"],
            ],
        ),
    ],
)
def test_the_entry_point_decides_what_comes_before_debians_folders(opened, settings, firsts):
    files = images.python() | {f"{folder}/file": "" for folder in DEBIAN}
    files |= {"usr/local/bin/vllm": "#!/usr/bin/env python3\n", "start.sh": SCRIPT}
    files |= {"etc/passwd": "me:x:1000:1000::/home/me:/bin/sh\n"}
    # Debian's Python reads the first of these, but not the second.
    files |= {f"{top}/lib/python3.12/site-packages/file": "" for top in ("home/me/.local", "usr")}
    image = opened(files, WorkingDir="/work", **settings)
    assert search_paths(image, SITE) == [[*first, *DEBIAN] for first in firsts]


def test_only_a_regular_package_or_a_module_hides_a_later_one(opened):
    names = ["a/plain/notes.py", "a/space/one/__init__.py", "a/native.abi3.so", "a/data.json"]
    names += [f"b/{name}/__init__.py" for name in ("plain", "space/one", "space/two", "native")]
    image = opened(dict.fromkeys([*names, "b/data.py"], "") | {"a/linked": Link("/b/plain")})
    sources = ["plain/notes.py", "space/one/x.py", "space/two/x.py", "native/x.py", "data.py"]
    found = [provider(image, ["a", "b"], source) for source in (*sources, "linked/x.py", "no.py")]
    assert found == ["b", "a", "b", "a", "b", "a", None]

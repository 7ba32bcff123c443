"""The links from a system's folders to the programs and libraries of our layers."""

import tarfile

import pytest
from support import images

from enginekiln.fetch.origins.image import open_filesystem
from enginekiln.lanes.target import Target
from enginekiln.steps.image.files import pack_links
from enginekiln.steps.image.layer import LayerSet, write_layer_set

OFFERED = ["opt/p/bin/bash", "opt/p/lib/libz.so.1"]


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        (
            {"bin": images.Link("usr/bin"), "usr/lib64/libc.so.6": ""},
            {
                "usr/bin/bash": "/opt/p/bin/bash",
                "usr/bin/sh": "/opt/p/bin/bash",
                "usr/lib64/libz.so.1": "/opt/p/lib/libz.so.1",
            },
        ),
        (
            images.system() | {"bin/bash": "", "bin/sh": ""},
            {"usr/lib/libz.so.1": "/opt/p/lib/libz.so.1"},
        ),
    ],
)
def test_only_what_the_system_lacks_is_linked(tmp_path, monkeypatch, system, expected):
    monkeypatch.setenv("ENGINEKILN_CACHE", str(tmp_path / "cache"))
    base = open_filesystem(str(images.write_layout(tmp_path / "base", system)), "x86_64").image
    write_layer_set(packages := tmp_path / "packages", {}, offered=OFFERED)
    on_base = {"base": base.name, "base_sha256": base.sha256}
    pack_links(layers=[packages], has_runtime=False, target=Target(), out=tmp_path, **on_base)
    with tarfile.open(LayerSet.read(tmp_path).layers[0].path) as layer:
        assert {each.name: each.linkname for each in layer if each.issym()} == expected

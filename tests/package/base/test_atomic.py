import os

import pytest

from enginekiln.base import atomic


def test_a_failed_write_undoes_those_before_it(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).write_text(name)
    real = os.replace

    def replace(source, target):
        if target.name == "c" and source.read_text() == "new":
            raise OSError("the disk is full")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    changes = {"a": None, "d": b"new", "b": b"new", "c": b"new"}
    with pytest.raises(OSError, match="full"):
        atomic.write_all({tmp_path / name: data for name, data in changes.items()})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {n: n for n in "abc"}

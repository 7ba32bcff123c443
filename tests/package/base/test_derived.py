"""A cached folder is checked for damage, also once it has been found whole."""

import os

from enginekiln.base import derived


def test_a_change_that_keeps_size_and_time_is_found_after_a_check(tmp_path, monkeypatch):
    def make(folder):
        folder.mkdir()
        for index in range(200):
            (folder / str(index)).write_text("whole")

    monkeypatch.setattr(derived, "_CLOCK_TICK_NS", 0)
    folder = derived.cached(tmp_path / "tool", make)
    assert derived.is_cached(folder, derived.content_hash)
    assert derived.is_cached(folder, fingerprint=None), "the second check reads no file"
    before = (file := folder / "7").stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_text("wrong")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not derived.is_cached(folder, derived.content_hash)

"""Our zip reader and writer, against the standard library's."""

import io
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginekiln.base.errors import InputError
from enginekiln.engines.sdist import index_sdist
from enginekiln.wheels.archive import MAX_MEMBERS, Archive, Member, write_archive

CONTENTS = st.dictionaries(
    st.from_regex(r"[a-zé ]{1,5}(/[a-z,]{1,5})?", fullmatch=True), st.binary(), max_size=6
)


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def read_all(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        with Archive(Path(file.name)) as archive:
            return {name: archive.read(name) for name in archive.names}


@given(CONTENTS, st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
def test_copied_and_compressed_members_read_back_with_zipfile(files, method):
    with tempfile.TemporaryDirectory() as folder:
        source, copy = Path(folder, "source.zip"), Path(folder, "copy.zip")
        source.write_bytes(zipped(files, method))
        with Archive(source) as archive:
            copied = [archive.member(name) for name in archive.names]
            write_archive(copy, [*copied, Member.compress("RUN", b"#!", executable=True)])
        with zipfile.ZipFile(copy) as result:
            assert {name: result.read(name) for name in result.namelist()} == files | {"RUN": b"#!"}
            assert result.getinfo("RUN").external_attr >> 16 == 0o100755


def test_zip64_is_read(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 4)
    files = {"a": b"a long member", "b": b"and another"}
    assert read_all(zipped(files, zipfile.ZIP_STORED)) == files


@given(st.data())
def test_damage_never_gives_wrong_content(data):
    content = b"the content " * 9
    damaged = bytearray(zipped({"name": content}))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        found = list(read_all(damaged).values())
    except InputError:
        found = []
    assert found in ([], [content])


def test_too_many_members_are_refused():
    data = bytearray(zipped({"a": b""}))
    struct.pack_into("<H", data, len(data) - 12, MAX_MEMBERS + 1)
    with pytest.raises(InputError, match="60,000 members"):
        read_all(data)


def test_a_huge_member_is_refused_unread():
    data = bytearray(zipped({"a": b"x"}))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 0xF0000000)
    with pytest.raises(InputError, match="bytes in one member"):
        read_all(data)


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", "a\\x"])
def test_members_outside_the_tree_are_refused(name):
    with pytest.raises(InputError, match="outside its tree"):
        read_all(zipped({name: b""}))


def test_a_huge_sdist_member_is_refused_unread(tmp_path):
    entry = tarfile.TarInfo("x-1/huge")
    entry.size = 4 << 30
    (tmp_path / "x.tar.gz").write_bytes(entry.tobuf() + bytes(1024))
    with pytest.raises(InputError, match="bytes in one member"):
        index_sdist(tmp_path / "x.tar.gz", tmp_path / "x.zip")
    assert [path.name for path in tmp_path.iterdir()] == ["x.tar.gz"]

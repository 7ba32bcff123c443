"""Tests the reading of a user's prompts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginekiln.base.errors import InputError
from enginekiln.serving.comparison.prompts import read_prompts


@given(
    st.lists(st.text(min_size=1), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_prompts_survive_json_lines_however_they_are_saved(
    tmp_path_factory, prompts, encoding, line_end
):
    path = tmp_path_factory.getbasetemp() / "prompts.jsonl"
    lines = (json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    path.write_bytes(line_end.join(lines).encode(encoding))
    assert read_prompts(path) == prompts


@pytest.mark.parametrize("line", ["{", '{"messages": []}', '{"prompt": 1}', '""'])
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(InputError, match=r"p\.jsonl:2: "):
        read_prompts(path)

"""The benchmark's --workloads-file, as people write it."""

import json

import pytest

from fa_modules.bench.workloads import Workload, load_workloads

ENTRY = {"name": "café", "group": "dense", "batch": 2, "heads": 4, "q_len": 8, "k_len": 16, "head_dim": 32}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_unicode_encoding_and_whole_floats_are_read(tmp_path, encoding):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps([ENTRY | {"batch": 2.0, "dropout": 0.0}], ensure_ascii=False), encoding=encoding)
    assert repr(load_workloads(path)) == repr([Workload("café", "dense", 2, 4, 8, 16, 32)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([ENTRY | {"causal": "false"}], "causal of workload 1 is 'false', not true or false"),
        ([ENTRY, ENTRY | {"batch": "2"}], "batch of workload 2 is '2', not a whole number"),
        ([ENTRY | {"min_valid": 25}], "min_valid of workload 1 is 25, not a number from 0 to 1"),
        ([ENTRY | {"dropout": float("nan")}], "dropout of workload 1 is nan"),
        ([ENTRY | {"name": None}], "name of workload 1 is None"),
        ([ENTRY | {"length": 8}], "in workload 1: .*'length'"),
        ([ENTRY | {"kv_heads": 3}], "kv_heads of workload 1 is 3, which does not divide its heads"),
        ([ENTRY | {"pattern": "rings", "span": 4}], "pattern of workload 1 is 'rings', not one of frames, tiles"),
        ([ENTRY | {"pattern": "frames"}], "workload 1 has only one of pattern and span"),
        ([ENTRY, ENTRY], "two are named 'café'"),
        (ENTRY, "got {'name'"),
    ],
)
def test_a_faulty_workload_is_named(tmp_path, content, message):
    (tmp_path / "mine.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"mine.json: .* but {message}"):
        load_workloads(tmp_path / "mine.json")

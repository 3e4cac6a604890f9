"""Tuning records, and which config a call gets from them."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import flawed
import pytest
import torch
from support import HOPPER, output_of, start_python

import torch_vidrial as tv
from torch_vidrial.cli import main, tune
from torch_vidrial.ops.attention.forward import forward
from torch_vidrial.ops.attention.forward_configs import Tuning
from torch_vidrial.tuning import records, selection, space

pytestmark = pytest.mark.usefixtures("empty_cache")

# What format 1 looks like on disk. Every later release must read this text.
FORMAT_1 = """{"format": 1, "records": [
{"kernel": "tests::recorded", "revision": "1", "gpu": "sm_90", "arch": "sm_90a", "spec": {},
 "bucket": {"size": 1024}, "tuning": {"flaw": 2}, "microseconds": 2.5, "complete": true,
 "measured": "2026-01-01T00:00:00.000+00:00"}
]}"""
RECORD = records.Record(**json.loads(FORMAT_1)["records"][0])


def record(flaw, **changes):
    return dataclasses.replace(RECORD, tuning={"flaw": flaw}, **changes)


def chosen(size=1000, table=None, **more):
    kernel = flawed.define_add_one(
        "recorded", *range(5), revision=1, table=table, **more
    ).definition
    choice = selection.choose(kernel, kernel.plan(torch.empty(size)), HOPPER)
    return choice.tuning.flaw, choice.origin


def stored_file(text):
    records.folder().mkdir(parents=True, exist_ok=True)
    path = records.new_path()
    path.write_text(text)
    return path


def test_format_1_opens():
    stored_file(FORMAT_1)
    assert chosen() == (2, "your record")


def test_an_attention_record_that_lacks_newer_fields_still_counts():
    spec = {
        "dtype": "bfloat16",
        "head_size": 128,
        "value_size": 128,
        "causal": False,
        "aligned_output": True,
    }
    tuning = dataclasses.asdict(Tuning(key_tile=48))
    del tuning["stack"]
    bucket = {"queries": 4096, "keys": 4096, "heads": 64}
    records.save(
        dataclasses.replace(
            RECORD, kernel="vidrial::attention", spec=spec, bucket=bucket, tuning=tuning
        )
    )
    kernel = forward.definition
    calls = (kernel.plan(*kernel.example_inputs("meta", case)) for case in ({}, {"softcap": 9.0}))
    assert [selection.choose(kernel, call, HOPPER).origin for call in calls] == [
        "your record",
        "the heuristic",
    ]


def test_a_new_row_of_a_table_replaces_one_that_lacks_newer_fields(tmp_path):
    kernel = dataclasses.replace(forward.definition, table=tmp_path / "table.json")
    spec = kernel.plan(*kernel.example_inputs("meta", {})).spec
    new = dataclasses.replace(RECORD, spec=space.fields_of(spec))
    old = record(3, spec={name: x for name, x in new.spec.items() if name != "ragged"})
    records.write(kernel.table, [old])
    tune.add_to_table(kernel, spec, new)
    assert records.read(kernel.table) == [new]


def test_a_record_beats_the_table_which_beats_the_heuristic(tmp_path):
    table = tmp_path / "table.json"
    assert chosen() == (flawed.SLOW, "the heuristic")
    records.write(table, [record(3), record(4, bucket={"size": 1 << 20})])
    assert chosen(table=table) == (3, "the shipped table")
    assert chosen(100_000, table) == (4, "the shipped table")
    records.save(record(2))
    assert chosen(table=table) == chosen(513, table) == (2, "your record")
    assert chosen(512, table) == (3, "the shipped table")


def test_a_dear_row_of_the_table_is_passed_over(tmp_path):
    table = tmp_path / "table.json"
    records.write(table, [record(3), record(4, bucket={"size": 1 << 20})])

    def flaw(size, nearest_costs):
        return chosen(size, table, cost=lambda _, t, *rest: nearest_costs if t.flaw == 3 else 1)[0]

    assert (flaw(1000, 1.04), flaw(1000, 1.06)) == (3, 4)
    assert flaw(1024, 9) == 3  # a measurement at these very sizes outranks an estimate
    records.save(record(3))
    assert flaw(1000, 9) == 3


def test_the_newest_record_counts():
    for flaw, year in [(2, 2026), (3, 2028), (4, 2027)]:
        records.save(record(flaw, measured=f"{year}-01-01T00:00:00.000+00:00"))
    assert chosen() == (3, "your record")


@pytest.mark.parametrize(
    "change",
    [
        {"revision": "0"},
        {"gpu": "another"},
        {"kernel": "tests::another"},
        {"spec": {"dtype": "float16"}},
        {"tuning": {"flaw": flawed.HANG}},
        {"tuning": {"gone": 1}},
        {"tuning": {"flaw": "2"}},
    ],
)
def test_a_record_that_does_not_apply_is_kept_but_not_chosen(change):
    records.save(dataclasses.replace(RECORD, **change))
    assert chosen()[1] == "the heuristic"
    assert len(records.stored()) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:-20], "damaged"),
        ("[]", "damaged"),
        ('{"format": "1", "records": []}', "format is '1'"),
        (FORMAT_1.replace('"gpu"', '"cpu"'), "'gpu' is missing"),
        (FORMAT_1.replace("1024", "0"), "damaged"),
        (FORMAT_1.replace('"format": 1', '"format": 99'), "format 99.*upgrade"),
    ],
)
def test_an_unreadable_file_is_named_and_left_alone(text, message):
    path = stored_file(text)
    records.save(record(3))
    with pytest.warns(tv.RecordWarning, match=f"{path.name}.*{message}"):
        assert chosen() == (3, "your record")
    assert path.read_text() == text


def test_concurrent_writers_lose_nothing():
    script = f"""if True:
        from torch_vidrial.tuning.records import Record, save
        for _ in range(20):
            save({RECORD!r})
    """
    writers = [start_python("-c", script) for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(records.save, [RECORD] * 20))
    for writer in writers:
        output_of(writer)
    assert len(records.stored()) == 80


def test_a_record_that_cannot_be_written_serves_this_process(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_VIDRIAL_CACHE", str(tmp_path / "file"))
    with pytest.warns(tv.RecordWarning, match="not writable"):
        records.save(RECORD)
    assert chosen() == (2, "your record")


def test_export_and_import(tmp_path, monkeypatch, capsys):
    records.save(RECORD)
    file = str(tmp_path / "exported.json")
    assert main(["records", "export", file]) == 0
    assert main(["records", "export", file]) == 1
    monkeypatch.setenv("TORCH_VIDRIAL_CACHE", str(tmp_path / "another machine"))
    assert chosen()[1] == "the heuristic"
    assert main(["records", "import", file]) == main(["records", "import", file]) == 0
    assert records.stored() == [RECORD]
    assert main(["records", "list"]) == 0
    assert "size=1024  flaw=2" in capsys.readouterr().out
    (tmp_path / "cut.json").write_text("{")
    assert main(["records", "import", str(tmp_path / "cut.json")]) == 1

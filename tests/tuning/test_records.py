"""Tuning records, and which config a call gets from them."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import flawed
import pytest
import torch
from support import HOPPER, output_of, start_python

import torch_vidrial as tv
from torch_vidrial.cli import main, naming, tune
from torch_vidrial.ops.attention.kernels.configs import ForwardTuning as Tuning
from torch_vidrial.ops.attention.kernels.forward import forward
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
    del tuning["mma_m"]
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
    ],
)
def test_a_record_that_does_not_apply_is_kept_but_not_chosen(change):
    records.save(dataclasses.replace(RECORD, **change))
    assert chosen()[1] == "the heuristic"
    assert len(records.stored()) == 1


@pytest.mark.parametrize(
    ("tuning", "message"), [({"gone": 1}, "unknown field gone"), ({"flaw": "2"}, "'2'.* no int")]
)
def test_a_stored_config_that_is_no_tuning_is_named_and_kept(tuning, message):
    records.write(records.new_path(), [dataclasses.replace(RECORD, tuning=tuning), record(3)])
    with pytest.warns(tv.RecordWarning, match=message):
        assert chosen() == (3, "your record")
    assert len(records.stored()) == 2


def test_a_float_that_was_rewritten_as_an_integer_still_counts():
    tuning = dataclasses.make_dataclass("Tuning", [("flaw", float, 1.0)], frozen=True)
    stored_file(FORMAT_1)
    assert repr(chosen(tuning=tuning)) == "(2.0, 'your record')"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:-20], "damaged"),
        ("[]", "damaged"),
        pytest.param("[" * 200_000, "nested too deeply", id="nested"),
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


def imported(tmp_path, content, status):
    path = tmp_path / "given.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert main(["records", "import", str(path)]) == status


REFUSED = {
    "nested too deeply": "[" * 200_000 + "]" * 200_000,
    "in record 1, tuning has flaw = 'two', not a number": FORMAT_1.replace(": 2}", ': "two"}'),
    "tuning has flaw = nan": FORMAT_1.replace(": 2}", ": NaN}"),
    "spec has dtype = [[[": FORMAT_1.replace("{}", '{"dtype": ' + "[" * 300 + "]" * 300 + "}"),
    "size = 1000, not a power of two": FORMAT_1.replace("1024", "1000"),
    "with a stray space": FORMAT_1.replace('"sm_90"', '"NVIDIA\xa0H100"'),
    "microseconds is inf": FORMAT_1.replace("2.5", "1e999"),
    "not ISO 8601 in UTC": FORMAT_1.replace("2026-01-01", "1/1/2026"),
    "complete is 'yes', not a boolean": FORMAT_1.replace("true", '"yes"'),
    "in record 2, 7 is not an object": FORMAT_1.replace("\n]", ", 7]"),
    "records is {}, not a list": '{"format": 1, "records": {}}',
    "has 'records' twice": FORMAT_1.replace("]}", '], "records": []}'),
    "is not UTF-8": FORMAT_1.replace("recorded", "gr\xfcn").encode("cp1252"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_import_that_is_refused_names_the_cause_and_adds_nothing(tmp_path, capsys, message):
    imported(tmp_path, REFUSED[message], status=1)
    assert message in capsys.readouterr().err
    assert records.paths() == []


def test_a_huge_file_is_refused_unread(tmp_path, capsys):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 36)  # sparse
    assert main(["records", "import", str(tmp_path / "huge.json")]) == 1
    assert "is over 32 MiB" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_import_takes_a_file_as_windows_saves_it_and_keeps_every_field(tmp_path, encoding):
    text = FORMAT_1.replace('"spec"', '"note": "gr\xfcn", "spec"').replace("\n", "\r\n")
    imported(tmp_path, text.encode(encoding), status=0)
    assert chosen() == (2, "your record")
    (path,) = records.paths()
    assert json.loads(path.read_text()) == json.loads(text)


def test_every_shipped_record_and_a_strategy_import_as_usable(tmp_path, capsys):
    tables = {kernel.definition.table for kernel in naming.BUILT_IN.values()} - {None}
    # A shipped row may name exact sizes, where a user's record has their bucket.
    every = [
        dataclasses.replace(row, bucket=tv.Call(None, sizes=row.bucket).bucket())
        for table in tables
        for row in records.read(table)
    ]
    changes = {"kernel": "vidrial::context_parallel_attention", "tuning": {"strategy": "ring"}}
    every.append(dataclasses.replace(RECORD, **changes))
    records.write(tmp_path / "all.json", every * 2)
    assert main(["records", "import", str(tmp_path / "all.json")]) == 0
    assert capsys.readouterr().out == f"added {len(every)} records to {records.folder()}\n"
    assert all(row in records.stored() for row in every[::20])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("tuning", {"stags": 2}, "unknown field stags"),
        ("tuning", {"stages": 2.5}, "stages = 2.5, which is no int"),
        ("tuning", {"stages": 99}, "not valid for its spec on sm_90a"),
        ("spec", {"dtype": "bf16"}, "dtype = 'bf16', which is no dtype"),
        ("spec", {"casual": True}, "unknown field casual"),
        ("revision", "0", "revision"),
        ("kernel", "vidrial::atention", "no kernel vidrial::atention"),
    ],
)
def test_an_import_says_why_a_record_will_not_be_chosen(
    tmp_path, capsys, monkeypatch, part, change, message
):
    monkeypatch.delenv("TORCH_VIDRIAL_RUN_AS", raising=False)
    entry = dataclasses.asdict(records.read(forward.definition.table)[0])
    entry[part] = entry[part] | change if isinstance(change, dict) else change
    imported(tmp_path, json.dumps({"format": 1, "records": [entry]}), status=0)
    assert message in capsys.readouterr().out.partition("record 1 is kept, but")[2]
    assert records.stored() == [records.Record(**entry)]

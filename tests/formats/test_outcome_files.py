"""Outcomes from plain tables, SWE-bench, lm-eval and Inspect."""

import json
import struct
import sys
import zipfile
import zlib
from datetime import UTC, datetime
from pathlib import Path

import pytest

from editledger.errors import BadInput
from editledger.formats.outcomes import Outcome, read_outcomes

DATA = Path(__file__).parents[3] / "shared/data"
public = pytest.mark.skipif(not DATA.exists(), reason="needs the public files")


@pytest.fixture
def save(tmp_path):
    def save(name, *rows):
        path = tmp_path / name
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return path

    return save


def solved(paths, **options):
    return {row.id: row.solved for row in read_outcomes(paths, **options).rows}


def test_plain_outcomes_and_their_behaviours(save):
    path = save(
        "a.csv",
        "ID;Solved;Sample;Group;Error;Tool calls;Closed;Note",
        "007;TRUE;0;g;;3;yes;fine",
        "007;0,5;1;g;FALSE;;no;",
        "b;1.0;;;timed out;2,25;;slow",
    )
    outcomes = read_outcomes([path])
    assert (outcomes.format, outcomes.created) == ("plain", None)
    assert outcomes.rows == [
        Outcome(id="007", solved=1, group="g", behaviours={"tool_calls": 3, "closed": 1}),
        Outcome(id="007", solved=0.5, sample=1, group="g", behaviours={"closed": 0}),
        Outcome(id="b", solved=0, error=True, behaviours={"tool_calls": 2.25}),
    ]


def test_json_text_that_looks_like_a_number_only_at_times_is_no_behaviour(save):
    path = save("a.jsonl", {"id": 1, "solved": True, "reply": "42"}, {"id": 2, "solved": 0, "reply": "Paris"})
    assert read_outcomes([path]).rows == [Outcome(id="1", solved=1), Outcome(id="2", solved=0)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["id,solved", "a,2"], "line 2: `solved` is '2'"),
        (["id,solved", "a,nan"], "line 2: `solved` is 'nan'"),
        (["id,solved", "a,"], "line 2: `solved` is empty"),
        (["id,sovled", "a,1"], "Is `sovled` meant"),
        (["id,solved", ",1"], "line 2: `id` is empty"),
        (["id,solved,tokens", "a,1,3", "b,1,many"], "line 3: `tokens` is 'many', but a number in .*line 2"),
        (["id;solved;tokens", "a;1;1,234"], "thousands separator"),
        (["id;solved;tokens", "a;0,5;1.520"], "`tokens` is '1.520' in a file with decimal commas"),
        (
            ["id,solved", "a,1", "b,1", "a,0", "b,0"],
            "line 4: `id` 'a' is already in .*line 2. Also doubled: b",
        ),
    ],
)
def test_bad_plain_outcomes(save, rows, message):
    with pytest.raises(BadInput, match=message):
        read_outcomes([save("a.csv", *rows)])


def test_an_arm_over_several_files(save):
    first, second = save("a.csv", "id,solved", "a,1"), save("b.jsonl", {"id": "b", "solved": False})
    assert solved([first, second]) == {"a": 1, "b": 0}
    with pytest.raises(BadInput, match="'a' is already in"):
        read_outcomes([first, first])
    with pytest.raises(BadInput, match="in one format"):
        read_outcomes([first, save("c.json", REPORT)])
    with pytest.raises(BadInput, match="Drop --filter"):
        read_outcomes([first], filter="strict")


REPORT = {
    "submitted_ids": ["good", "bad", "empty", "broken", "foreign"],
    "completed_ids": ["good", "bad", "broken"],
    "incomplete_ids": ["never"],
    "resolved_ids": ["good"],
    "unresolved_ids": ["bad"],
    "empty_patch_ids": ["empty"],
    "error_ids": ["broken"],
}


def test_ungradable_instances_keep_one_status_each(save):
    rows = read_outcomes([save("run.json", REPORT)]).rows
    assert [(row.id, row.solved, row.error, row.behaviours["empty_patch"]) for row in rows] == [
        ("bad", 0, False, 0),
        ("broken", 0, True, 0),
        ("empty", 0, False, 1),
        ("good", 1, False, 0),
    ]
    with pytest.raises(BadInput, match="both list 'good'"):
        read_outcomes([save("run.json", REPORT | {"error_ids": ["good"]})])


def test_a_harness_s_other_files_point_to_the_right_one(save):
    with pytest.raises(BadInput, match="Give the run report"):
        read_outcomes([save("report.json", {"a__b-1": {"patch_exists": True, "resolved": True}})])
    with pytest.raises(BadInput, match="--log_samples"):
        read_outcomes([save("results.json", {"results": {}, "configs": {}})])


def document(doc_id, filter="none", **metrics):
    return {"doc_id": doc_id, "filter": filter, "metrics": list(metrics), "doc_hash": f"h{doc_id}"} | metrics


def test_filters_do_not_double_the_documents(save):
    rows = [document(i, name, em=float(i < n)) for name, n in (("strict", 1), ("loose", 2)) for i in range(3)]
    path = save("samples_sums_2025-03-04T05-06-07.000008.jsonl", *rows)
    with pytest.raises(BadInput, match=r"loose, strict\. Choose one with --filter"):
        read_outcomes([path])
    with pytest.raises(BadInput, match="Did you mean 'strict'"):
        read_outcomes([path], filter="strikt")
    outcomes = read_outcomes([path], filter="loose")
    assert outcomes.rows == [Outcome(id=str(i), solved=i < 2, content=f"h{i}") for i in range(3)]
    assert (outcomes.format, outcomes.created) == ("lm-eval", datetime(2025, 3, 4, 5, 6, 7, 8).astimezone())


def test_lm_eval_metrics_and_tasks(save):
    row = document(0, acc=1.0, f1=[0, 1])
    paths = [save(f"samples_{task}_2025-03-04T05-06-07.jsonl", row) for task in ("a_b", "c")]
    assert solved(paths, metric="acc") == {"a_b/0": 1, "c/0": 1}
    with pytest.raises(BadInput, match="Choose one with --metric"):
        read_outcomes(paths)
    with pytest.raises(BadInput, match=r"`f1` is \[0, 1\], not a score"):
        read_outcomes(paths, metric="f1")


def sample(name, value, epoch=1):
    return {"id": name, "epoch": epoch, "scores": {"match": {"value": value}}}


def log(samples, status="success", **spec):
    return {
        "status": status,
        "eval": {"task": "t", "created": "2025-01-02T03:00:00+01:00"} | spec,
        "samples": samples,
    }


def write_archive(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, value in members.items():
            archive.writestr(name, json.dumps(value))
    return path


def write_zstd_archive(path, members):
    """Each member in two frames, as Inspect writes large ones, laid out by the ZIP specification."""
    zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    body = index = b""
    for name, value in members.items():
        data = json.dumps(value).encode()
        packed = zstd.compress(data[:9]) + zstd.compress(data[9:])
        facts = struct.pack("<5H3I2H", 63, 0, 93, 0, 33, zlib.crc32(data), len(packed), len(data), len(name), 0)
        index += b"PK\1\2\x3f\0" + facts + struct.pack("<3H2I", 0, 0, 0, 0, len(body)) + name.encode()
        body += b"PK\3\4" + facts + name.encode() + packed
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, len(members), len(members), len(index), len(body), 0)
    path.write_bytes(body + index + end)
    return path


def test_errored_samples_stay_in_the_denominator(save):
    errored = [{"id": 8, "epoch": 1, "scores": None, "error": {"message": "boom"}}, sample(9, float("nan"))]
    rows = read_outcomes([save("log.json", log([sample(i, "C") for i in range(8)] + errored))]).rows
    assert (len(rows), sum(row.solved for row in rows), sum(row.error for row in rows)) == (10, 8, 2)


SAMPLES = [sample(1, "I"), sample(1, "C"), sample(1, "P", epoch=2), sample("b", "no")]
MEMBERS = {"header.json": log(None), "summaries.json": SAMPLES}


def test_deflate_zstd_and_json_logs_import_alike(save, tmp_path):
    outcomes = read_outcomes([save("log.json", log(SAMPLES))])
    assert outcomes.rows == [Outcome("1", 1), Outcome("1", 0.5, sample=1), Outcome("b", 0)]
    assert (outcomes.format, outcomes.created) == ("inspect", datetime(2025, 1, 2, 2, tzinfo=UTC))
    assert read_outcomes([write_archive(tmp_path / "deflate.eval", MEMBERS)]) == outcomes
    assert read_outcomes([write_zstd_archive(tmp_path / "zstd.eval", MEMBERS)]) == outcomes


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="zstd is in the standard library")
def test_a_zstd_log_names_the_missing_extra(tmp_path, monkeypatch):
    path = write_zstd_archive(tmp_path / "zstd.eval", MEMBERS)
    monkeypatch.setitem(sys.modules, "backports", None)
    with pytest.raises(BadInput, match=r"pip install 'editledger\[inspect\]'"):
        read_outcomes([path])


@pytest.mark.parametrize("write", [write_archive, write_zstd_archive])
def test_a_damaged_archive_is_refused_or_read_right(tmp_path, write):
    path = write(tmp_path / "log.eval", MEMBERS)
    sound, expected = path.read_bytes(), read_outcomes([path])
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
        try:
            assert read_outcomes([path]) == expected
        except BadInput as error:
            assert "log.eval" in str(error)


def test_a_stopped_run_is_read_from_its_journal_only_when_whole(tmp_path):
    members = {
        "_journal/start.json": {"eval": {"dataset": {"sample_ids": [1, 2]}}},
        "_journal/summaries/10.json": [sample(1, "C")],
        "_journal/summaries/9.json": [sample(1, "I")],
    }
    with pytest.raises(BadInput, match="stopped before finishing 2"):
        read_outcomes([write_archive(tmp_path / "log.eval", members)])
    members["_journal/summaries/11.json"] = [sample(2, "I")]
    assert solved([write_archive(tmp_path / "log.eval", members)]) == {"1": 1, "2": 0}


def test_the_metric_picks_inspect_s_scorer(save):
    scores = {"match": {"value": "C"}, "judge": {"value": {"polite": 0.25, "stars": 4}}}
    path = save("log.json", log([{"id": 1, "epoch": 1, "scores": scores}]))
    assert solved([path], metric="judge.polite") == {"1": 0.25}
    with pytest.raises(BadInput, match=r"judge\.polite, judge\.stars, match\. Choose one with --metric"):
        read_outcomes([path])
    stars = read_outcomes([path], metric="judge.stars")
    assert (stars.metric, stars.rows) == ("judge.stars", [Outcome("1", None, behaviours={"judge.stars": 4})])


@public
def test_public_swe_bench_reports():
    baseline = solved([DATA / "swebench/baseline_100.json"])
    arm = solved(sorted(DATA.glob("swebench/graphrag*")))
    assert baseline.keys() == arm.keys()
    assert (len(arm), sum(baseline.values()), sum(arm.values())) == (100, 9, 27)
    assert sum(baseline[name] > arm[name] for name in arm) == 3


@public
def test_public_lm_eval_samples():
    first, second = (read_outcomes([path]).rows for path in sorted(DATA.glob("lm_eval/samples_gsm8k*")))
    assert [(row.id, row.content) for row in first] == [(row.id, row.content) for row in second]
    assert ([row.solved for row in first], [row.solved for row in second]) == ([1, 0, 0], [1, 0, 1])


@public
def test_public_inspect_logs():
    def rows(pattern):
        return read_outcomes(list(DATA.glob(f"inspect/*{pattern}*"))).rows

    assert {row.id for row in rows("qwen")} & {row.id for row in rows("sonnet")} == {"1", "2", "3"}
    assert len(rows("15-18-04")) == 10
    assert sorted((row.id, row.sample) for row in rows("streaming")) == [
        ("1", 0),
        ("1", 1),
        ("2", 0),
        ("2", 1),
    ]
    with pytest.raises(BadInput, match="has no scores"):
        rows("15-17-00")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,passed\nA-1,yes\nb-2,no"),
        ("a.csv", "instance_id,Resolved\nA-1,1\nb-2,0"),
        ("a.json", {"A-1": {"resolved": True}, "b-2": {"resolved": False}}),
        ("a.json", {"A-1": True, "b-2": False}),
        ("a.json", {"generated": ["A-1", "b-2"], "applied": ["A-1", "b-2"], "resolved": ["A-1"]}),
    ],
)
def test_other_names_and_layouts_for_solved(save, name, content):
    assert solved([save(name, content)]) == {"A-1": 1, "b-2": 0}


def test_swe_bench_s_own_failures_are_errors(save):
    def errors(report):
        return [row.id for row in read_outcomes([save("run.json", report)]).rows if row.error]

    assert errors(REPORT | {"infra_failure_ids": ["bad"]}) == ["bad", "broken"]
    assert errors({"generated": ["a", "b"], "no_generation": ["c"], "no_apply": ["b"], "resolved": []}) == ["b"]
    with pytest.raises(BadInput, match="lists the failures too"):
        errors({"no_generation": ["c"], "resolved": ["a"]})


def test_a_missing_value_as_r_and_spreadsheets_write_it_is_absent(save):
    path = save("a.csv", "id,solved,cost", "a,1,2", *(f"{text},1,{text}" for text in ("NA", "n/a", "NaN", "#N/A")))
    assert [row.behaviours for row in read_outcomes([path]).rows] == [{"cost": 2}, {}, {}, {}, {}]


def test_any_numeric_column_may_be_the_metric(save):
    path = save("a.csv", "id,Wall time,topic,error", "a,12.5,sums,", "b,,maps,crashed")
    outcomes = read_outcomes([path], metric="Wall time")
    assert (outcomes.metric, outcomes.lower_is_better) == ("wall_time", False)
    assert outcomes.rows == [Outcome("a", None, behaviours={"wall_time": 12.5}), Outcome("b", None, error=True)]
    assert [row.columns["topic"] for row in outcomes.rows] == ["sums", "maps"]
    with pytest.raises(BadInput, match="Did you mean 'wall_time'"):
        read_outcomes([path], metric="walltime")
    with pytest.raises(BadInput, match="line 2: `topic` is 'sums'"):
        read_outcomes([path], metric="topic")


@pytest.mark.parametrize(
    ("metric", "loss"),
    [("perplexity", 0.5), ("word_perplexity", 3), ("byte_perplexity", 0.6), ("bits_per_byte", 0.8656170)],
)
def test_lm_eval_s_perplexities_are_each_document_s_loss(save, metric, loss):
    pairs = {"word_perplexity": [-12, 4], "byte_perplexity": [-12, 20], "bits_per_byte": [-12, 20]}
    path = save("samples.jsonl", document(0, acc=1, perplexity=-0.5, **pairs) | {"doc": {"year": 1999, "tags": []}})
    outcomes = read_outcomes([path], metric=metric)
    [row] = outcomes.rows
    assert (outcomes.metric, outcomes.lower_is_better, row.solved) == (metric, True, None)
    assert (row.behaviours[metric], row.behaviours["acc"], row.columns) == (pytest.approx(loss), 1, {"year": "1999"})
    assert read_outcomes([path], metric="acc").metric == "solved"

"""A run never destroys bytes that it didn't write, and earlier formats open completely."""

from types import SimpleNamespace

import pytest
from _shared import Study
from conftest import ROOT, TINY

import run_all
import supervised
from support import figures, files, report, run_directory, tables
from support.errors import UsageError
from support.validation import resolve_settings


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    settings = resolve_settings(run_all.Settings(**TINY))
    return run_all.reproduce(settings, run_all.GPT2(settings), tmp_path_factory.mktemp("cache"))


@pytest.fixture
def run(results, tmp_path, monkeypatch):
    """`run_all.run` into tmp_path / "out", with `results` in place of the experiment."""
    monkeypatch.setattr(run_all, "GPT2", lambda settings: SimpleNamespace(model=None))
    monkeypatch.setattr(figures, "draw_figures", lambda *_: {"figure1": None})
    monkeypatch.setattr(figures, "render_png", lambda figure: b"png")

    def run_with(results=results, **changes):
        monkeypatch.setattr(run_all, "reproduce", lambda *_: results)
        settings = run_all.Settings(**TINY | changes)
        return run_all.run(settings, tmp_path / "out", tmp_path / "cache").out

    return run_with


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["figure1.png", "examples.csv", "report.md", "config.json"])
def test_a_directory_with_a_users_file_of_the_same_name_is_rejected(run, tmp_path, name):
    files.write_atomic(tmp_path / "out" / name, b"mine")
    with pytest.raises(UsageError, match=name):
        run()
    assert read_files(tmp_path / "out") == {tmp_path / "out" / name: b"mine"}


def test_a_rerun_changes_nothing_and_keeps_a_users_files_and_notes(run, tmp_path):
    files.write_atomic(tmp_path / "out/notes.txt", b"mine")
    out = run()
    with (out / "report.md").open("a") as file:
        file.write("My notes")
    before = read_files(out)
    assert read_files(run()) == before and before[out / "notes.txt"] == b"mine"


def test_new_output_replaces_the_runs_own_files_and_backs_up_edited_ones(run, monkeypatch):
    out = run()
    (out / "report.md").write_text("My notes")
    monkeypatch.setattr(figures, "render_png", lambda figure: b"new png")
    monkeypatch.setattr(report, "format_report", lambda *_: "New report")
    run()
    assert (out / "figure1.png").read_bytes() == b"new png"
    assert (out / "report.md").read_text() == "New report"
    assert [path.read_text() for path in out.glob("*backup*")] == ["My notes"]


def test_a_run_stores_the_edits_that_it_scored_and_reports_them(run, results):
    failures = [outcome._replace(truth=outcome.truth + 1) for outcome in results.outcomes]
    out = run(results._replace(outcomes=failures))
    examples = tables.read_rows(out / "examples.csv")
    outcomes = {(each.method, each.regime): each for each in results.outcomes}
    assert {"random", "vanilla", "topk"} == {row["method"] for row in examples}
    for row in examples:
        outcome, index = outcomes[row["method"], row["regime"]], int(row["index"])
        assert row["after"] == repr(results.tokenizer.decode(outcome.predicted[index]))
        assert row["added"] in (str(outcome.exchanges["z9.9@END"].added[index].item()), "none")
    assert examples[-1]["counterfactual"] in (out / "report.md").read_text()


def test_outputs_outside_a_run_back_up_a_file_that_differs(tmp_path):
    for content in b"first", b"first", b"second":
        run_directory.write_outputs(tmp_path, {"a.png": content})
    expected = {tmp_path / "a.backup-1.png": b"first", tmp_path / "a.png": b"second"}
    assert read_files(tmp_path) == expected


def test_other_settings_or_results_are_rejected_and_nothing_changes(run, results):
    before = read_files(out := run())
    with pytest.raises(UsageError, match=r"steps = 20 \(now 21\)"):
        run(steps=21)
    with pytest.raises(UsageError, match="made by other code"):
        run(results._replace(outcomes=results.outcomes[:-1]))
    assert read_files(out) == before


@pytest.mark.parametrize("text", ["", "{}", "[]"])
def test_results_are_not_relabelled_when_their_config_is_lost(run, text):
    out = run()
    (out / "config.json").write_text(text)
    with pytest.raises(UsageError, match="config.json is"):
        run(seed=7)
    assert (out / "config.json").read_text() == text


def test_a_corrupt_sae_is_named_when_opened_and_replaced_by_a_rerun(run):
    out = run()
    path = run_directory.get_sae_path(out, "z9.9@END", "topk")
    valid = path.read_bytes()
    files.write_atomic(path, valid[:-1] + b"!")
    with pytest.raises(UsageError, match=f"{path.name} is corrupt"):
        run_all.Run.open(out).saes()
    run()
    assert path.read_bytes() == valid
    assert [each.read_bytes() for each in out.glob("saes/*backup*")] == [valid[:-1] + b"!"]


@pytest.mark.parametrize("name", ["format1_run", "format2_run"])
def test_a_run_in_an_earlier_format_scores_what_it_scored_then(name, tmp_path):
    """Commit e1816c7 wrote the first fixture, and commit b11518a the second."""
    old = run_all.Run.open(ROOT / "tests" / name, tmp_path)
    study = Study.from_run(old)
    # Those commits took conditional means, which is what fitting each attribute alone gives.
    for site, dictionary in study.dictionaries.items():
        a = old.data.train.a[site] @ old.data.bases[site]
        for attribute, labels in old.data.train.prompts.labels.items():
            dictionary.vectors.update(supervised.fit(a, {attribute: labels}).vectors)
    cosines = [
        run_all.compute_cosines(study.saes, trial, study.data, study.dictionaries)
        for trial in study.trials
    ]
    checkpoints = run_all.score_checkpoints(old.gpt2, study.saes, old.data, old.settings, old.cache)
    methods = study.build_methods()
    outcomes = run_all.steer(old.gpt2, old.data, methods, study.sections, old.cache)
    recomputed = {
        "saes.csv": tables.build_sae_rows(study.trials, study.chosen, cosines),
        "edits.csv": tables.build_edit_rows(outcomes),
        "checkpoints.csv": [checkpoint._asdict() for checkpoint in checkpoints],
    }
    for table, rows in recomputed.items():
        stored = [row for row in tables.read_rows(old.out / table) if row.get("method") != "random"]
        rows = [{column: row[column] for column in stored[0]} for row in rows]
        assert rows == [pytest.approx(row, abs=2e-3, nan_ok=True) for row in stored]
    assert set(old.figures()) == {"overview", "figure1", "figure2", "figure3"}
    with pytest.raises(UsageError, match="holds a run in format"):
        run_all.run(old.settings, old.out)

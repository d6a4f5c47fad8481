"""The recipes of docs/extending.md, run as a notebook would run them."""

import re
import sys
from dataclasses import replace

import pytest
from conftest import ROOT

import run_all
import sae
from support import cli, tables
from support.validation import resolve_settings


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The variables that the page's code leaves behind."""
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    variables = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("notebook"))
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sae, "VARIANTS", dict(sae.VARIANTS))
        smaller = dict(names=8, train_prompts=64, selection_prompts=8, test_prompts=16)
        smaller["figure2_prompts"] = 2
        patch.setitem(run_all.PRESETS, "smoke", replace(run_all.PRESETS["smoke"], **smaller))
        for cell in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(cell, variables)
        yield variables


def read_table(run, table):
    return tables.read_rows(run.out / f"{table}.csv")


def read_accuracies(run):
    return {
        (r["cross_section"], r["method"], r["regime"]): r["accuracy"]
        for r in read_table(run, "edits")
    }


def test_a_notebook_gets_the_commands_defaults_and_figures_that_display(notebook):
    run, command = (
        notebook["run"],
        resolve_settings(cli.build_settings(cli.parse_flags([]), run_all.PRESETS)),
    )
    assert (run.settings.precision, run.settings.device) == (command.precision, command.device)
    assert {row["setting"] for row in read_table(run, "saes") if row["variant"] == "gated"} == {
        1,
        2,
    }
    assert run.figures()["figure1"]._repr_png_().startswith(b"\x89PNG")


def test_a_new_variant_has_its_own_sweep_and_is_in_the_results(notebook):
    run = notebook["with_batchtopk"]
    own = [row for row in read_table(run, "saes") if row["variant"] == "batchtopk"]
    assert {row["setting"] for row in own} == {2, 3, 6}
    assert all(row["l0"] == pytest.approx(row["setting"], rel=0.3) for row in own)
    assert read_accuracies(run)["si_out", "batchtopk", "aware"] > 0.45


def test_an_sae_from_elsewhere_and_a_method_of_ones_own_are_scored(notebook):
    [external], own = notebook["outcomes"]["yours", "aware"], notebook["outcome"]
    no_edit = read_accuracies(notebook["run"])["si_out", "no_edit", "any"]
    for outcome in external, own:
        assert (outcome.predicted == outcome.truth).float().mean() > no_edit + 0.1


def test_own_templates_are_what_is_run(notebook):
    run = notebook["with_templates"]
    reopened = run_all.Run.open(run.out)
    sentences = [run.gpt2.tokenizer.decode(s) for s in reopened.data.test.prompts.sentences()]
    assert all(" handed a " in sentence or " sent a " in sentence for sentence in sentences)
    scores = read_accuracies(run)
    assert scores["si_out", "supervised", "any"] > scores["si_out", "no_edit", "any"] + 0.1


def test_an_io_cross_section_leaves_the_pos_edits_at_its_sites_alone(notebook):
    before, after = (
        read_accuracies(notebook["with_batchtopk"]),
        read_accuracies(notebook["with_sections"]),
    )
    shared = before.keys() & after.keys()
    assert len(shared) == 7 and all(before[key] == after[key] for key in shared)
    assert ("negative_movers", "gated", "aware") in after
    chosen = [row for row in read_table(notebook["with_sections"], "saes") if row["chosen_aware"]]
    assert (
        sorted(r["attribute"] for r in chosen if r["site"] == "z7.3@END")
        == ["io"] * 2 + ["pos"] * 2
    )

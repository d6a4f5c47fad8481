import ast
import re

import pytest
import torch
from conftest import ROOT

import editing
import ioi_data
import run_all
from support import files, report, tables


def test_the_summary_averages_over_cross_sections():
    edits = [
        dict(cross_section=name, method="gated", regime="aware", accuracy=a, magnitude=m)
        for name, a, m in [("nm_out", 0.9, 0.2), ("nm_q", 0.8, 0.2), ("si_v", 0.4, 0.5)]
    ]
    *_, measured, published = report.format_summary(edits, with_paper=True).splitlines()
    assert (
        measured.replace("|", " ").split()[2:] == "0.90/0.20 0.80/0.20 0.40/0.50 0.70/0.30".split()
    )
    assert published.replace("|", " ").split()[-2:] == ["0.91/0.54", "0.84/0.70"]


def test_a_stored_run_gets_a_report_of_its_own_numbers():
    directory = ROOT / "tests/format2_run"
    text = report.format_report(directory, run_all.Run.open(directory).read_correlations())
    stored = (directory / "report.md").read_text("utf-8")
    assert re.findall(r"-?\d+\.\d+", text) == re.findall(r"-?\d+\.\d+", stored)


def test_examples_are_the_first_changed_successes_and_the_first_failures():
    before = torch.tensor([1, 1, 1, 1, 1, 1, 1])
    after = torch.tensor([1, 1, 2, 3, 2, 2, 1])
    truth = torch.tensor([1, 2, 2, 1, 2, 2, 2])
    assert tables.select_examples(before, after, truth) == [2, 4, 1, 3]


def write_examples(tokenizer, directory, template):
    """Two Pos edits: one that changes a newline to "=" as it should, and one that predicts "|"."""
    prompts = ioi_data.sample(tokenizer, 2, templates=[template])
    newline, equals, pipe = (tokenizer.encode(text)[0] for text in "\n=|")
    exchange = editing.Exchange(*map(torch.tensor, ([3, 4], [1.0, 0.0], [5, 6], [1.0, 1.0])))
    before, truth = torch.tensor([newline, newline]), torch.tensor([equals, equals])
    no_edit = run_all.Outcome("si_v", "pos", "no_edit", "any", before, truth, 0, {"v8.6@S2": None})
    edit = no_edit._replace(method="topk", regime="aware", predicted=torch.tensor([equals, pipe]))
    outcomes = [no_edit, edit._replace(exchanges={"v8.6@S2": exchange})]
    rows = tables.build_example_rows(outcomes, prompts, tokenizer)
    (directory / "examples.csv").write_bytes(files.serialize_csv(rows))
    return tables.read_rows(directory / "examples.csv"), tables.build_edit_rows(outcomes)


@pytest.mark.parametrize("prefix", ["=1+1", "+1", "-1", "@SUM(1)", "a\n\u2028\"'b"])
def test_text_in_the_examples_table_is_quoted_and_round_trips(tokenizer, tmp_path, prefix):
    examples, _ = write_examples(tokenizer, tmp_path, prefix + " {A} and {B} met. {S} waved to")
    assert len(examples) == 2
    for row in examples:
        prompt, counterfactual = map(ast.literal_eval, (row["prompt"], row["counterfactual"]))
        first, second = re.fullmatch(re.escape(prefix) + r" (\w+) and (\w+) met.*", prompt).groups()
        assert f"{second} and {first}" in counterfactual
        assert (row["before"], row["truth"]) == (r"'\n'", "'='")


def test_the_report_shows_text_as_text_and_each_exchange(tokenizer, tmp_path):
    examples, edits = write_examples(tokenizer, tmp_path, "``a` | *b* {A} and {B} met. {S} said")
    text = "\n\n".join(report.format_examples_section(examples, edits))
    lines = [line for line in text.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]
    _, _, success, failure, _, _, exchanges = rows
    assert success[0] == "0: success" and success[1].startswith(r"```'``a` \| *b* ")
    assert failure[2:] == [r"`'\n'`", r"`'\|'`", "`'='`"]
    assert exchanges == ["v8.6@S2", "3 → 5", "none → 6"]
    assert "(topK SAE, aware)" in text and "1 of 2 edits fail" in text

import shutil

import greater_than
from conftest import ROOT, python

import editing


def test_greater_than_needs_only_four_files(tmp_path):
    for name in "hooks", "sae", "supervised", "editing", "examples/greater_than":
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    done = python("greater_than.py", "--help", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_no_training_sentence_is_a_test_sentence_or_its_counterfactual(tokenizer):
    test, rest = greater_than.split_stories(greater_than.draw_stories(tokenizer), 500)
    assert all(abs(story.year - story.new_year) >= 10 for story in test)
    held_out = {story[:3] for story in [*test, *map(greater_than.make_counterfactual, test)]}
    assert len(rest) > 10_000 and not held_out & {story[:3] for story in rest}


def test_sparser_saes_move_the_end_year_further(monkeypatch, capsys):
    monkeypatch.setattr(greater_than, "CENTURIES", [17])
    sweeps = {"dense": ("topk", [12]), "sparse": ("topk", [1])}
    monkeypatch.setattr(greater_than, "SWEEPS", sweeps)
    p, figure = greater_than.run_experiment(greater_than.Task("cpu"), 800, 8, 32, steps=150)
    variation = {name: editing.total_variation(p[name], p["truth"]).mean() for name in p}
    assert variation["no edit"] > 0.5 and variation["supervised"] < 0.12
    assert variation["sparse, blind"] < 0.25 < variation["dense, blind"]
    assert variation["dense, agnostic twice"] < variation["dense, agnostic"]
    assert variation["dense, one number"] < variation["dense, aware"]
    assert figure.axes[1].get_title().endswith("1.0 active per prompt")
    greater_than.print_scores(p)
    assert f"{variation['supervised']:.3f} [" in capsys.readouterr().out

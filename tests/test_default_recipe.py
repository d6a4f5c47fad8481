import _tasks
import default_recipe
import own_task
import pytest
import torch


@pytest.mark.parametrize("sentence_pairs", [_tasks.PRONOUN_PAIRS, _tasks.list_month_pairs()])
def test_a_tasks_pairs_align_and_leave_enough_training_prompts(tokenizer, sentence_pairs):
    pairs = own_task.build_pairs(tokenizer, sentence_pairs)
    train, _, test = own_task.split_pairs(pairs, selection_count=100, test_count=100)
    assert len(train.tokens) > 400 and len(test.tokens) > 100


def test_the_group_penalty_grows_by_root_n_when_a_feature_splits_into_n(monkeypatch):
    def compute_group_penalty(gate):
        variant = default_recipe.GroupSparse(4, 4, sparsity=1.0)
        monkeypatch.setattr(variant, "gate_and_f", lambda a: (gate, gate))
        a = torch.zeros(4, 4)
        return (variant.loss(a) - super(default_recipe.GroupSparse, variant).loss(a)).item()

    whole = torch.tensor([[1.0, 0, 0, 0]]).expand(4, 4)
    assert compute_group_penalty(whole) == pytest.approx(0.8, abs=1e-3)
    assert compute_group_penalty(torch.eye(4)) == pytest.approx(1.6, abs=1e-3)


def test_each_method_gets_its_own_scores_over_the_seeds():
    """Two planted attributes of equal size, so a correct edit has a magnitude of one half."""
    torch.manual_seed(0)
    old, other = torch.randint(2, (2, 200))

    def plant(labels):
        return (torch.eye(8)[labels] + torch.eye(8)[2 + other])[None]

    def score(edits):
        is_plural = [edit[0, :, 1] > edit[0, :, 0] for edit in edits]
        return [(each.long() == 1 - old).float().mean().item() for each in is_plural]

    task = _tasks.Task(plant(old), old, plant(old), plant(1 - old), old, 1 - old, score)
    recipes = {"default": {"steps": 200}, "untrained": {"steps": 1, "learning_rate": 1e-9}}
    rows = {row[0]: row[1:] for row in default_recipe.score_recipes(task, recipes, 2, [2])}
    assert rows["no edit"][0] == rows["untrained"][0] == "0.000"
    assert rows["supervised"][0] == "1.000"
    assert float(rows["supervised"][2]) == pytest.approx(0.5, abs=0.05)
    assert rows["default, 2 agnostic exchanges"][:2] == ["1.000", "1.000 to 1.000"]

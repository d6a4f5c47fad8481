import doctest
import shutil
import subprocess
import sys
from pathlib import Path

import own_task
import pytest
import torch
import transformers
from torch.testing import assert_close

import hooks
import ioi_data

ROOT = Path(__file__).parents[1]
PAIR = ("The key near the car", "The keys near the car", "is", "are")


@pytest.fixture(scope="module")
def gpt2():
    return hooks.load_gpt2()[0]


@pytest.fixture(scope="module")
def agreement(tokenizer):
    return own_task.build_pairs(tokenizer, own_task.SENTENCE_PAIRS)


def test_the_sweep_on_ioi_finds_the_name_movers_and_the_negative_name_movers(gpt2, tokenizer):
    prompts = ioi_data.sample(tokenizer, 12)
    both = prompts, prompts.counterfactual("io")
    sentences = [map(tokenizer.decode, side.sentences()) for side in both]
    answers = [map(tokenizer.decode, side.labels["io"]) for side in both]
    pairs = own_task.build_pairs(tokenizer, list(zip(*sentences, *answers)))
    assert torch.equal(pairs.tokens, prompts.tokens)
    effects = own_task.sweep_heads(gpt2, pairs)
    assert set(own_task.select_heads(effects, 3)) == {(9, 9), (9, 6), (10, 0)}
    assert set(own_task.select_heads(-effects, 2)) == {(10, 7), (11, 10)}
    assert effects[10, 7] < -0.05 and effects[11, 10] < -0.05


def test_pairs_of_different_lengths_score_as_they_do_alone(gpt2, tokenizer):
    sentence_pairs = [PAIR, own_task.SENTENCE_PAIRS[-1]]
    pairs = own_task.build_pairs(tokenizer, sentence_pairs)
    assert pairs.ends[0] < pairs.ends[1]
    [differences] = own_task.compute_logit_differences(gpt2, pairs, [([], [])])
    is_token, are_token = tokenizer.encode(" is are")
    for difference, (sentence, *_) in zip(differences, sentence_pairs):
        logits = gpt2(torch.tensor([tokenizer.encode("<|endoftext|>" + sentence)])).logits[0, -1]
        assert_close(difference, logits[are_token] - logits[is_token], atol=1e-3, rtol=0)


def test_a_supervised_edit_at_the_agreement_heads_changes_the_verb(gpt2, agreement, monkeypatch):
    train_sae = own_task.sae.train
    monkeypatch.setattr(own_task.sae, "train", lambda a: train_sae(a, steps=2))
    train, _, test = own_task.split_pairs(agreement, train_count=12, test_count=5)
    heads = [(7, 4), (8, 5), (10, 9), (11, 10), (6, 0), (10, 5)]
    scores = own_task.compare_edits(gpt2, train, test, heads)
    assert scores["no edit"] <= 0.2
    assert scores["supervised"] >= 0.8 and scores["ground truth"] >= 0.8


def test_the_splits_share_no_sentence_even_if_pairs_do(tokenizer):
    sentence_pairs = [
        (f"The {first} near the {other}", f"The {second}s near the {other}", "is", "are")
        for first in own_task.NOUNS[:3]
        for second in own_task.NOUNS[:3]
        for other in own_task.NOUNS
    ]
    splits = own_task.split_pairs(own_task.build_pairs(tokenizer, 2 * sentence_pairs), 40, 4, 6)
    sentences = [set(map(tuple, split.tokens.tolist())) for split in splits]
    assert [len(split.tokens) for split in splits] == [80, 8, 12]
    assert len(set.union(*sentences)) == sum(map(len, sentences))
    with pytest.raises(ValueError, match="too few"):
        own_task.split_pairs(own_task.build_pairs(tokenizer, 20 * [PAIR]))


@pytest.mark.parametrize(
    ("sentence", "answer", "expected"),
    [
        ("The key", "is", " is"),
        ("The key", " is", " is"),
        ("The key ", "is", " is"),
        ("The key", ".", "."),
        ("It lasted until 17", "32", "32"),
    ],
)
def test_an_answer_is_tokenized_as_it_follows_its_sentence(tokenizer, sentence, answer, expected):
    tokens, answer_token = own_task.encode_sentence(tokenizer, sentence, answer)
    assert tokenizer.decode(tokens) == "<|endoftext|>" + sentence.strip()
    assert tokenizer.decode([answer_token]) == expected


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ((*PAIR[:3], "are not"), "' are not' must be one token"),
        ((*PAIR[:3], ""), "empty"),
        ((*PAIR[:3], "is"), "different sentences and answers"),
        ((PAIR[0], "The old keys near the car", "is", "are"), "must align.*6 tokens.*has 7"),
        (PAIR[:2], "two sentences and then their two answers"),
    ],
)
def test_a_bad_pair_is_named(tokenizer, pair, cause):
    with pytest.raises(ValueError, match=cause):
        own_task.build_pairs(tokenizer, [PAIR, pair])


def test_a_copy_runs_beside_the_four_files_and_overwrites_nothing(tokenizer, agreement, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    selection = own_task.split_pairs(agreement)[1]
    if own_task.compute_logit_differences(model, selection, [([], [])]).mean() < 0:
        model.transformer.ln_f.weight.neg_()
    with pytest.raises(ValueError, match="does not do this task"):
        own_task.sweep_heads(model, selection)
    model.transformer.ln_f.weight.neg_()  # negates the logits, so that it prefers the answers
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    for name in ("hooks", "sae", "supervised", "editing", "examples/own_task"):
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    (tmp_path / "own_task.png").write_text("the user's file")

    command = [sys.executable, "own_task.py", "--model", "model", "--heads", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Heatmap: own_task-2.png" in result.stdout and "SAE, aware" in result.stdout
    assert (tmp_path / "own_task.png").read_text() == "the user's file"
    assert (tmp_path / "own_task-2.png").read_bytes().startswith(b"\x89PNG")


def test_the_hooks_page_prints_what_it_says(monkeypatch):
    monkeypatch.setattr(hooks, "FAMILIES", dict(hooks.FAMILIES))  # the page adds a row
    path = str(ROOT / "docs/hooks.md")
    failed, attempted = doctest.testfile(path, module_relative=False, verbose=False)
    assert attempted and not failed

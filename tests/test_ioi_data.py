import copy

import pytest
import torch
from conftest import ROOT
from safetensors.torch import load_file

import ioi_data
from ioi_data import CROSS_SECTIONS, NAMES, OBJECTS, PLACES, SITES, sample

MIXED = ["{A} met {B}. {S} waved to", "When {A} and {B} left the {place}, {S} threw a {object} to"]


def test_the_word_lists_have_the_papers_sizes_and_one_token_a_word(tokenizer):
    sizes = [len(ioi_data.word_tokens(tokenizer, words)) for words in (NAMES, OBJECTS, PLACES)]
    assert sizes == [216, 144, 75]


def test_the_circuit_has_55_sites_in_6_cross_sections():
    assert len(set(SITES)) == 55
    assert [len(section.sites) for section in CROSS_SECTIONS.values()] == [10, 30, 10, 4, 4, 7]


@pytest.mark.parametrize("templates", [ioi_data.TEMPLATES, MIXED])
def test_one_bos_and_every_role_points_at_its_word(tokenizer, templates):
    prompts = sample(tokenizer, 60, templates=templates)
    assert prompts.labels["pos"].sum() == 30
    for i, sentence in enumerate(prompts.sentences()):
        row, positions = prompts.tokens[i], {role: p[i] for role, p in prompts.positions.items()}
        assert row[0] == tokenizer.bos_token_id and tokenizer.bos_token_id not in sentence
        assert tuple(tokenizer.encode(tokenizer.decode(sentence))) == sentence
        assert (
            row[positions["S1"]]
            == row[positions["S2"]]
            == prompts.labels["s"][i]
            != row[positions["IO"]]
        )
        assert tokenizer.decode(row[positions["END"]]) == " to"
        answer = tokenizer.decode(prompts.labels["io"][i])
        assert (
            answer[0] == " "
            and answer[1:] in NAMES
            and answer == tokenizer.decode(row[positions["IO"]])
        )


@pytest.mark.parametrize(("attribute", "tokens_changed"), [("io", 1), ("pos", 2)])
def test_a_counterfactual_changes_one_attribute(tokenizer, attribute, tokens_changed):
    prompts = sample(tokenizer, 100)
    other = prompts.counterfactual(attribute)
    assert prompts.tokens.shape == (100, 19)
    assert ((prompts.tokens != other.tokens).sum(1) == tokens_changed).all()
    assert (other.labels["io"] != other.labels["s"]).all()
    for name, label in prompts.labels.items():
        assert ((label != other.labels[name]) == (name == attribute)).all()


def test_roles_follow_the_names_when_pos_flips(tokenizer):
    prompts = sample(tokenizer, 2)
    assert prompts.locate(["k9.9@IO"])[0][3].tolist() == [3, 5]
    assert prompts.counterfactual("pos").locate(["k9.9@IO"])[0][3].tolist() == [5, 3]


def test_splits_share_no_sentence_even_through_counterfactuals(tokenizer):
    def collect_sentences(p):
        return {
            *p.sentences(),
            *p.counterfactual("io").sentences(),
            *p.counterfactual("pos").sentences(),
        }

    options = {"names": NAMES[:12], "templates": ioi_data.TEMPLATES[:1]}  # only 264 sentences exist
    test = sample(tokenizer, 20, **options)
    train = sample(tokenizer, 100, avoid=[test], **options)
    assert len(set(train.sentences())) == 100 and not collect_sentences(train) & collect_sentences(
        test
    )


def test_the_seed_decides_the_prompts(tokenizer):
    first, again, other = (sample(tokenizer, 20, seed=seed).tokens for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"names": ["Mary", "John", "Bartholomewicz"]}, "Bartholomewicz.*one token"),
        ({"names": ["Mary", "John", " Mary"]}, "Mary.*twice"),
        ({"templates": ["{A} and {B} met Mary. {S} waved to"]}, "mentions Mary"),
        ({"names": ["Mary", "John"]}, "too few words"),
        ({"names": NAMES[:3], "templates": MIXED[:1]}, "too few words for 13.*found 12"),
        ({"templates": ["{A} and {B} gave it to"]}, "needs the words"),
        ({"templates": ["{A} and {B} ate {food}. {S} gave it to"]}, "unknown slot"),
        ({"templates": ["{A} and {B} left. {S} gave it to [A]"]}, r"unknown slot, \[A\]"),
        ({"templates": ["[A] and [B] left. [S] gave it to"]}, r"unknown slot, \[A\]"),
        ({"templates": ["{A} and {B} left the <place>. {S} waved to"]}, "slot, <place>"),
        ({"templates": ["{A} and {B} left. {S} gave a $object to"]}, r"slot, \$object"),
    ],
)
def test_bad_words_and_templates_are_named(tokenizer, options, cause):
    with pytest.raises(ValueError, match=cause):
        sample(tokenizer, 13, **options)


def test_the_prompts_are_those_that_saved_runs_were_made_with(tokenizer):
    saved = load_file(ROOT / "tests/format1_run/edit.safetensors")["tokens"]
    assert torch.equal(sample(tokenizer, 24, seed="0 test", names=NAMES[:24]).tokens, saved)


def test_one_prompt_is_still_a_batch(tokenizer):
    prompts = sample(tokenizer, 5)
    assert prompts[3].sentences() == prompts.sentences()[3:4]


def test_a_tokenizer_without_bos_is_refused_until_it_has_one(tokenizer):
    modified = copy.deepcopy(tokenizer)
    modified.bos_token = None
    with pytest.raises(ValueError, match="BOS"):
        sample(modified, 2)
    modified.bos_token = "<|endoftext|>"
    assert torch.equal(sample(modified, 2).tokens, sample(tokenizer, 2).tokens)

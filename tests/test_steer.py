"""examples/steer.py: parsing typed sentences, steering them, and the commands that it prints."""

import re
import shlex
from dataclasses import replace

import _shared
import pytest
import steer
from _sentences import Sentence, parse_sentence
from conftest import parse_table

import run_all
from support.errors import UsageError

SENTENCE = "Then, Alice and Adam went to the store. Adam gave a drink to"


@pytest.fixture(scope="module")
def gpt2():
    return run_all.GPT2(run_all.Settings(device="cpu", precision="fp32"))


# ---- Parsing ----


@pytest.mark.parametrize(
    ("typed", "io", "s"),
    [
        ("Mary and John went to the zoo with Tom. John gave a ticket to", "Mary", "John"),
        ("When Mary Smith and John Brown went out, John Brown gave a drink to", "Mary", "John"),
        ("When Obama met Trump, Trump gave a book to", "Obama", "Trump"),
        ("Anna and Tom went to Paris. Tom loved Paris. Tom gave a book to", "Anna", "Tom"),
        ("Mary and John went out. Mary was hungry. John gave an apple to", "Mary", "John"),
        ("Lisa's brother Mark was late, so Mark apologized to", "Lisa", "Mark"),
    ],
)
def test_roles_need_no_flag_and_their_positions_hold_the_names(gpt2, typed, io, s):
    sentence = parse_sentence(gpt2, typed)
    assert (sentence.io, sentence.s) == (io, s)
    prompt = sentence.build_prompt(gpt2.tokenizer)
    words = [gpt2.tokenizer.decode(prompt.tokens[0, at]) for at in prompt.positions.values()]
    assert words == [f" {io}", f" {s}", f" {s}", " to"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (" So ,  Mary and John left.John waved to ...", "So, Mary and John left. John waved to"),
        ("alice and bob ate. bob gave the bill to", " Alice and Bob ate. Bob gave the bill to"),
        ("So Mary met John. John gave a book to Mary.", "So Mary met John. John gave a book to"),
    ],
)
def test_spacing_case_and_a_typed_answer_are_normalized(gpt2, typed, expected):
    assert parse_sentence(gpt2, typed).text == expected


def test_counterfactuals_move_surnames_and_replace_every_mention():
    sentence = Sentence("So Al Li met Jo Wu. Al Li sat. Jo Wu said to", "Al", "Jo")
    assert sentence.swap_names().text == "So Jo Wu met Al Li. Al Li sat. Jo Wu said to"
    assert sentence.replace_io("Ed").text == "So Ed Li met Jo Wu. Ed Li sat. Jo Wu said to"


@pytest.mark.parametrize(
    "typed", ["Mary and John went out. She gave a drink to", "Mary and John left. John"]
)
def test_an_ambiguous_sentence_names_flags_that_resolve_it(gpt2, typed):
    with pytest.raises(UsageError, match="ambiguous") as error:
        parse_sentence(gpt2, typed)
    io, s = re.search(r"--answer (\w+) --subject (\w+)$", str(error.value)).groups()
    assert {io, s} == {"Mary", "John"}
    assert parse_sentence(gpt2, typed, io, s)[1:] == (io, s)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "has two capitalized names"),
        (["The cat sat on"], "has two capitalized names"),
        ([SENTENCE, "Tom"], "two different words of the sentence"),
        ([SENTENCE, "Adam", "Adam"], "two different words of the sentence"),
        ([SENTENCE * 80], "limit is 1024"),
        (["Katarina met Tom, and Tom gave a rose to"], "'Katarina' as .* that work: .*Kat"),
    ],
)
def test_invalid_input_is_explained(gpt2, arguments, message):
    with pytest.raises(UsageError, match=message):
        parse_sentence(gpt2, *arguments)


@pytest.mark.parametrize(
    ("name", "message"), [("Adam", "a third name"), ("Alicee", "that work: Alice"), ("", "token")]
)
def test_an_invalid_target_name_is_explained(gpt2, name, message):
    with pytest.raises(UsageError, match=message):
        steer.build_counterfactual(gpt2, Sentence(SENTENCE, "Alice", "Adam"), name)


# ---- Steering ----


def check_feature_command(example, printed, added_value):
    """The last command shows the added feature, with the F1 that steer.py printed for it."""
    _, _, *flags = shlex.split(printed.splitlines()[-1])
    site, feature = flags[1], flags[3]
    index, _, f1 = parse_table(printed)[site][1].split()
    page = example("features", *flags)
    assert index == f"#{feature}" and f"Feature {feature} of" in page
    assert parse_table(page)[added_value][0] == f1


def test_steering_needs_no_run_and_trains_once(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"train_prompts": 96, "selection_prompts": 8, "features": 32, "steps": 200}
    small = replace(_shared.SMALL_SETTINGS, sweeps={"gated": [2.5, 5]}, **sizes)
    monkeypatch.setattr(_shared, "SMALL_SETTINGS", small)
    monkeypatch.setattr(_shared, "SMALL_NAMES", ["Tom"])
    sentence = "Then, Grace and Adam went to the store. Adam gave a drink to"
    flags = [sentence, "--io", "victoria", "--cache", "my cache"]
    printed = example("steer", *flags)
    rows = parse_table(printed)
    assert "Grace" in rows["clean"][0] and "leaves the answer" not in printed
    assert "clean answer is not" not in printed
    for edit in "ground-truth patch", "supervised edit", "gated SAE edit":
        assert "Victoria" in rows[edit][0], printed

    def read_cache_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("my cache/*")}

    before = read_cache_times()
    assert example("steer", *flags) == printed
    check_feature_command(example, printed, "IO = Victoria")
    assert before and read_cache_times() == before and not (tmp_path / "runs/cache").exists()


def test_a_runs_saes_steer_between_the_names_that_it_saw(example):
    printed = example("steer", SENTENCE, "--io", "amy", "--run", "out", "--variant", "topk")
    rows = parse_table(printed)
    assert "Alice" in rows["clean"][0] and "Amy" in rows["topk SAE edit"][0]
    check_feature_command(example, printed, "IO = Amy")
    with pytest.raises(SystemExit, match="never saw Grace: leave out --run"):
        example("steer", SENTENCE, "--io", "Grace", "--run", "out")


def test_the_example_of_a_flip_flips(example):
    sentence = re.search(r'"(.*)" --flip', steer.__doc__)[1]
    rows = parse_table(example("steer", sentence, "--flip", "--run", "out"))
    assert "Tom" in rows["clean"][0] and "James" in rows["ground-truth patch"][0]


@pytest.mark.parametrize(
    ("sentence", "note"),
    [
        ("Then, Mary and John went to the park. John gave a book to", "answer at ' Mary'"),
        ("When Obama met Trump, Trump gave a book to", "clean answer is not ' Obama'"),
    ],
)
def test_a_sentence_that_shows_little_gets_a_note(example, sentence, note):
    assert note in example("steer", sentence, "--flip", "--run", "out")

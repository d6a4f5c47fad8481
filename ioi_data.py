"""The indirect object identification (IOI) task: prompts, counterfactuals and the circuit.

    Then, Mary and John went to the store. John gave a drink to  ->  Mary
          IO       S1                      S2                END

This is Section 2 and Appendix A of "Sparse Autoencoders Match Supervised Features for Model
Steering on the IOI Task" (Makelov, 2024).

A prompt has three attributes: IO (Mary), S (John) and Pos, which is 0 if IO is named first and 1
if second. The literature calls those two orders ABB and BAB. A counterfactual is the same prompt
with just one attribute changed. IO, S1, S2 and END are the *roles* of four tokens. Every prompt
starts with GPT-2's beginning-of-text token, BOS.

    test = sample(tokenizer, 1000, seed=0)
    train = sample(tokenizer, 20000, seed=1, avoid=[test])
    flipped = test.counterfactual("pos")

The word lists are our own. As in the paper's figures, and unlike its Appendix A, every set of
prompts draws on all templates and all words unless you pass others.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

# {A} is the name that comes first and {B} the second: either may be IO. {S} repeats the other.
# Each of these is 19 tokens long with the BOS.
TEMPLATES = (
    "Then, {A} and {B} had a long and really crazy argument. Afterwards, {S} said to",
    "Then, {A} and {B} had lots of fun at the {place}. {S} gave a {object} to",
    "Then, {A} and {B} were working at the {place}. {S} decided to give a {object} to",
)

# Every word is one GPT-2 token when it follows a space.
NAMES = """
Aaron Adam Alan Albert Alex Alice Allison Amanda Amber Amy Andrea Andrew Andy Angela Anna Anne Annie
Anthony Arthur Ashley Barbara Barry Ben Beth Betty Bill Billy Bob Bobby Brad Brandon Brenda Brett
Brian Bruce Bryan Caleb Carl Carlos Carol Caroline Catherine Chad Charles Charlie Chris Christina
Christine Cindy Claire Cody Colin Connor Craig Dan Daniel Danny Dave David Deborah Dennis Derek
Diana Diane Donna Doug Dylan Eddie Edward Elizabeth Ellen Emily Emma Eric Erin Ethan Eva Evan Frank
Fred Gary George Gordon Greg Hannah Harold Harry Heather Helen Henry Holly Howard Ian Isaac Jack
Jacob Jake James Jamie Jane Janet Jason Jeff Jennifer Jenny Jeremy Jerry Jesse Jessica Jill Jim
Jimmy Joan Joe Joel John Jonathan Joseph Josh Julia Julie Justin Karen Kate Katie Keith Kelly Ken
Kevin Kyle Larry Laura Lauren Leo Liam Linda Lisa Louis Lucy Luke Marcus Margaret Maria Marie Mark
Martha Martin Mary Matt Matthew Megan Melissa Michael Michelle Mike Molly Nancy Natalie Nathan Neil
Nick Nicole Noah Oliver Olivia Oscar Owen Patrick Paul Peter Philip Rachel Ralph Randy Rebecca
Richard Rick Robert Roger Ron Roy Ruth Ryan Sally Sam Samantha Samuel Sandra Sara Sarah Scott Sean
Sharon Simon Sophie Stephanie Stephen Steve Susan Ted Thomas Tim Tina Todd Tom Tony Travis Tyler
Victor Vincent Walter Warren Wayne Wendy William Zach
""".split()
OBJECTS = """
bag ball balloon banana basket battery bell belt bike blanket book boot bottle box brick bucket
burger cake calendar camera candle cap card carrot chain chair coat coffee comb computer cookie
crown cup diamond dish doll dollar dress drink drum fan flag flashlight flower folder game gem gift
glass glove guitar hammer helmet hook jacket jar journal key keyboard kit ladder lamp lantern laptop
lemon letter magazine magnet map marker mask medal menu mug nail necklace needle newspaper note
notebook novel package painting pan peach pen penny phone photo picture pie pillow pipe pizza plant
plate poster pot potato present printer pumpkin purse puzzle radio receipt ribbon ring robot rock
rope rose ruler salad sandwich scarf shell shirt shoe shovel snack soda spoon stamp stick sticker
stone suitcase sweater sword tablet ticket tie tomato tool torch towel toy tray trophy wallet watch
whistle wrench
""".split()
PLACES = """
airport arcade arena bakery bank bar barn beach bookstore bridge cabin cafe cafeteria camp campus
casino castle church cinema circus clinic club college concert conference diner dock factory fair
festival forest gallery garage garden gym harbor hospital hotel house island kitchen lab lake
library lodge mall market motel museum office palace park party pharmacy pier playground plaza pool
pub ranch resort restaurant river school shop stadium station store studio supermarket temple
theater university village zoo
""".split()

# ---- The circuit (Wang et al., 2023) ----
# "9.6" is layer 9, head 6. A *site* is one vector of one head at one token: "q9.6@END" is that
# head's query at END. k is its key, v its value and z its output.

DUPLICATE_TOKEN = "0.1 3.0 0.10".split()  # at S2, these notice that the name came before
INDUCTION = "5.5 6.9 5.8 5.9".split()  # and so do these, by another route
S_INHIBITION = "7.3 7.9 8.6 8.10".split()  # these tell the name movers not to attend to S
# These attend to the other name, IO, and copy it to the output. The last seven are backups, which
# do more of the work when the first three are disturbed.
NAME_MOVERS = "9.9 9.6 10.0 9.0 9.7 10.1 10.2 10.10 11.2 11.9".split()


class CrossSection(NamedTuple):
    """Sites that are edited together, because together they carry an attribute onwards."""

    attribute: str  # "io" or "pos"
    sites: list[str]


_QUERIES = [f"q{head}@END" for head in NAME_MOVERS]
_KEYS = [f"k{head}@{role}" for role in ("IO", "S1") for head in NAME_MOVERS]
CROSS_SECTIONS = {
    # The name movers' outputs, their queries and keys, and their queries alone
    "nm_out": CrossSection("io", [f"z{head}@END" for head in NAME_MOVERS]),
    "nm_qk": CrossSection("pos", _QUERIES + _KEYS),
    "nm_q": CrossSection("pos", _QUERIES),
    # The S-inhibition heads' outputs, and their values
    "si_out": CrossSection("pos", [f"z{head}@END" for head in S_INHIBITION]),
    "si_v": CrossSection("pos", [f"v{head}@S2" for head in S_INHIBITION]),
    # The induction and duplicate-token heads' outputs
    "ind_dt_out": CrossSection("pos", [f"z{head}@S2" for head in INDUCTION + DUPLICATE_TOKEN]),
}


def sites_of(cross_sections: Iterable[CrossSection]) -> list[str]:
    """Their sites in order, each once."""
    return list(dict.fromkeys(site for section in cross_sections for site in section.sites))


SITES = sites_of(CROSS_SECTIONS.values())  # 55 in all


def parse_site(site: str) -> tuple[str, int, int, str]:
    """Split "q9.6@END" into ("q", 9, 6, "END")."""
    match = re.fullmatch(r"([qkvz])(\d+)\.(\d+)@(IO|S1|S2|END)", site)
    if not match:
        raise ValueError(f"{site!r} is not a site; write one like 'z9.9@END' or 'k10.0@IO'")
    return match[1], int(match[2]), int(match[3]), match[4]


# ---- Prompts ----


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts. Short ones are padded after END, where no real token attends."""

    tokens: Tensor  # (prompt, position), with one BOS in front
    positions: dict[str, Tensor]  # "IO", "S1", "S2", "END" -> (prompt,)
    other_io: Tensor  # (prompt,) a third name, for the IO counterfactual
    template: Tensor  # (prompt,) which template each came from

    def __post_init__(self) -> None:
        for name, column in {"other_io": self.other_io, **self.positions}.items():
            if column.shape != (len(self.tokens),):
                raise ValueError(f"{name} needs one entry for each of {len(self.tokens)} prompts")

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: int | slice | list[int] | Tensor) -> Prompts:
        """Some of the prompts. Even a single one stays a batch."""
        rows = torch.arange(len(self))[rows].reshape(-1)
        positions = {role: column[rows] for role, column in self.positions.items()}
        return Prompts(self.tokens[rows], positions, self.other_io[rows], self.template[rows])

    @property
    def labels(self) -> dict[str, Tensor]:
        """Each attribute's value, (prompt,). The value of a name is its token id."""
        rows = torch.arange(len(self))
        io_position, s_position = self.positions["IO"], self.positions["S1"]
        return {
            "io": self.tokens[rows, io_position],
            "s": self.tokens[rows, s_position],
            "pos": (io_position > s_position).long(),
        }

    def counterfactual(self, attribute: str) -> Prompts:
        """The same prompts with a third name as IO ("io"), or the first two swapped ("pos").

        Add any new kind to `PromptSpec.list_variants` and `collect_variants` too.
        """
        rows = torch.arange(len(self))
        io_position, s_position = self.positions["IO"], self.positions["S1"]
        tokens, labels = self.tokens.clone(), self.labels
        if attribute == "io":
            tokens[rows, io_position] = self.other_io
            return replace(self, tokens=tokens, other_io=labels["io"])
        if attribute == "pos":
            tokens[rows, io_position] = labels["s"]
            tokens[rows, s_position] = labels["io"]
            positions = self.positions | {"IO": s_position, "S1": io_position}
            return replace(self, tokens=tokens, positions=positions)
        raise ValueError(f"a counterfactual changes 'io' or 'pos', not {attribute!r}")

    def locate(self, sites: Sequence[str]) -> list[tuple[str, int, int, Tensor]]:
        """(kind, layer, head, position in each prompt) for each site. Roles move with Pos."""
        if isinstance(sites, str):
            raise ValueError(f"expected a list of sites, not the single string {sites!r}")
        parsed = map(parse_site, sites)
        return [(kind, layer, head, self.positions[role]) for kind, layer, head, role in parsed]

    def sentences(self) -> list[tuple[int, ...]]:
        """Each prompt's tokens, without the BOS and the padding."""
        ends = self.positions["END"].tolist()
        return [tuple(row[1 : end + 1]) for row, end in zip(self.tokens.tolist(), ends)]


def word_tokens(tokenizer: Any, words: Sequence[str]) -> list[int]:
    """The token of each word in mid-sentence. "Mary" and " Mary" are different tokens."""
    if isinstance(words, str):
        raise ValueError(f"expected a list of words, not the single string {words!r}")
    words = [word.strip() for word in words]
    if repeated := [word for word, count in Counter(words).items() if count > 1]:
        raise ValueError(f"{repeated[0]!r} is listed twice")
    encoded = [tokenizer.encode(" " + word, add_special_tokens=False) for word in words]
    for word, ids in zip(words, encoded):
        if len(ids) != 1 or not word:
            parts = [tokenizer.decode([token]) for token in ids]
            raise ValueError(f"{word!r} must be one token, but is tokenized as {parts}")
    return [ids[0] for ids in encoded]


SLOT = r" \{(A|B|S|object|place)\}(?!\w)"  # with the space before it, which is part of its token
# What looks like a slot but isn't one: {name}, [A], <place>, a lone brace, $A, %s or (A)
INVALID_SLOT = r"[{\[<]+[^{}\[\]<>]*[}\]>]+|[{}]|[$%]\(?[A-Za-z]\w*|\((?:A|B|S|IO|object|place)\)"


def tokenize_template(tokenizer: Any, template: str) -> list[int | str]:
    """A template as token ids, with each slot's name instead of its word. It has no BOS."""
    text = template.strip()
    if text.startswith("{"):
        text = " " + text
    parts = re.split(SLOT, text)  # text, slot, text, slot, ..., text
    texts, slots = parts[0::2], parts[1::2]
    if invalid_slot := re.search(INVALID_SLOT, " ".join(texts)):
        raise ValueError(
            f"{template!r} has an unknown slot, {invalid_slot[0]}. The slots are {{A}}, {{B}}, "
            "{S}, {object} and {place}, each as a whole word after a space"
        )
    if [slot for slot in slots if slot in ("A", "B", "S")] != ["A", "B", "S"]:
        raise ValueError(f"{template!r} needs the words {{A}}, {{B}}, {{S}}, once each, in order")

    tokens: list[int | str] = tokenizer.encode(texts[0], add_special_tokens=False)
    for slot, text_after in zip(slots, texts[1:]):
        tokens += [slot, *tokenizer.encode(text_after, add_special_tokens=False)]
    return tokens


class PromptSpec(NamedTuple):
    """The parameters of one prompt. Its words are token ids."""

    template: list[int | str]  # from `tokenize_template`
    io: int
    s: int
    other_io: int  # the name that the IO counterfactual uses
    object: int
    place: int
    io_first: bool

    def build_sentence(self) -> tuple[int, ...]:
        first, second = (self.io, self.s) if self.io_first else (self.s, self.io)
        words = {"A": first, "B": second, "S": self.s, "object": self.object, "place": self.place}
        return tuple(words[part] if isinstance(part, str) else part for part in self.template)

    def get_position(self, role: str) -> int:
        """The position of IO, S1, S2 or END, counting the BOS token."""
        if role == "END":
            return len(self.template)
        io_slot, s_slot = ("A", "B") if self.io_first else ("B", "A")
        slot = {"IO": io_slot, "S1": s_slot, "S2": "S"}[role]
        return 1 + self.template.index(slot)

    def list_variants(self) -> set[tuple[int, ...]]:
        """The sentence and its counterfactuals."""
        other_io = self._replace(io=self.other_io)
        other_pos = self._replace(io_first=not self.io_first)
        return {self.build_sentence(), other_io.build_sentence(), other_pos.build_sentence()}


def sample(
    tokenizer: Any,
    n: int,
    *,
    seed: int | str = 0,
    avoid: Sequence[Prompts] = (),
    templates: Sequence[str] = TEMPLATES,
    names: Sequence[str] = NAMES,
    objects: Sequence[str] = OBJECTS,
    places: Sequence[str] = PLACES,
) -> Prompts:
    """Draw n different prompts, alternately ABB and BAB.

    Neither they nor their counterfactuals repeat a prompt or counterfactual of `avoid`.
    With few words, a template with few slots runs out of sentences, and so gets fewer prompts.
    """
    if n < 1 or not templates or isinstance(templates, str):
        raise ValueError("n must be at least 1, and templates a non-empty list of strings")
    if tokenizer.bos_token_id is None:
        raise ValueError(
            "every prompt starts with a BOS token, but the tokenizer has none: set "
            "tokenizer.bos_token to the model's document separator, such as '<|endoftext|>'"
        )
    name_tokens = word_tokens(tokenizer, names)
    object_tokens = word_tokens(tokenizer, objects)
    place_tokens = word_tokens(tokenizer, places)
    if len(name_tokens) < 3 or not object_tokens or not place_tokens:
        raise ValueError("too few words: prompts need 3 names, an object and a place")
    tokenized = [tokenize_template(tokenizer, template) for template in templates]
    for template, tokens in zip(templates, tokenized):
        if overlap := set(tokens) & set(name_tokens):  # "Mary and John met Mary" is no IOI prompt
            name = tokenizer.decode(overlap.pop()).strip()
            raise ValueError(f"{template!r} mentions {name}: take that name out of `names`")
    excluded = collect_variants(avoid)

    rng = random.Random(seed)
    specs: dict[tuple[int, ...], PromptSpec] = {}  # by their sentences
    rejection_count = 0
    while len(specs) < n:
        chosen_template = rng.choice(tokenized)
        io, s, other_io = rng.sample(name_tokens, 3)
        spec = PromptSpec(
            chosen_template,
            io,
            s,
            other_io,
            object=rng.choice(object_tokens),
            place=rng.choice(place_tokens),
            io_first=len(specs) % 2 == 0,
        )
        if spec.build_sentence() in specs or excluded & spec.list_variants():
            rejection_count += 1
            if rejection_count > 1000 + 20 * len(specs):  # no unused sentence remains
                raise ValueError(f"too few words for {n} different prompts: found {len(specs)}")
        else:
            specs[spec.build_sentence()] = spec
            rejection_count = 0
    return build_prompts(list(specs.values()), tokenized, tokenizer.bos_token_id)


def collect_variants(prompt_sets: Sequence[Prompts]) -> set[tuple[int, ...]]:
    """The sentences of all the prompts and of their counterfactuals."""
    sentences: set[tuple[int, ...]] = set()
    for prompts in prompt_sets:
        sentences.update(prompts.sentences())
        sentences.update(prompts.counterfactual("io").sentences())
        sentences.update(prompts.counterfactual("pos").sentences())
    return sentences


def build_prompts(specs: list[PromptSpec], templates: list[list[int | str]], bos: int) -> Prompts:
    """Each row is the BOS token, the sentence, and more BOS tokens as padding."""
    sentences = [spec.build_sentence() for spec in specs]
    max_length = max(len(sentence) for sentence in sentences)
    rows = [[bos, *sentence] + [bos] * (max_length - len(sentence)) for sentence in sentences]
    return Prompts(
        tokens=torch.tensor(rows),
        positions={
            role: torch.tensor([spec.get_position(role) for spec in specs])
            for role in ("IO", "S1", "S2", "END")
        },
        other_io=torch.tensor([spec.other_io for spec in specs]),
        template=torch.tensor([templates.index(spec.template) for spec in specs]),
    )


if __name__ == "__main__":
    from transformers import AutoTokenizer

    gpt2_tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    original = sample(gpt2_tokenizer, 1)
    print("Each counterfactual changes one attribute and keeps the other two.")
    for title in ("original", "io", "pos"):
        prompt = original if title == "original" else original.counterfactual(title)
        io_name, s_name = (gpt2_tokenizer.decode(prompt.labels[name]) for name in ("io", "s"))
        print(f"\n{title:>8}: {gpt2_tokenizer.decode(prompt.tokens[0, 1:])}")
        print(f"{'':10}IO ={io_name}, S ={s_name}, Pos = {prompt.labels['pos'].item()}")
        print(f"{'':10}positions:", {role: int(index) for role, index in prompt.positions.items()})

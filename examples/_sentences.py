"""Turn a typed sentence into an IOI prompt: find its two names, and build its counterfactuals.

Any capitalized word may be a name. GPT-2's next-token probabilities decide which ones are.
"""

import difflib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import _project  # noqa: F401
import torch

from ioi_data import NAMES, Prompts
from support.errors import UsageError
from support.model import GPT2

# A word is a possible answer if its probability as the next token reaches both thresholds.
MIN_PROBABILITY = 0.002
MIN_PROBABILITY_RATIO = 0.05  # to that of the likeliest capitalized word
TITLES = ("Mr", "Mrs", "Ms", "Dr")
SURNAMES = r"(?: [A-Z][a-z]\w*)*"
# After these, a lowercase "bill" or "mark" is not a name.
COMMON_WORD_PREFIXES = ("a", "the", "his", "her", "their", "to")


class Sentence(NamedTuple):
    text: str
    io: str
    s: str

    def replace_io(self, name: str) -> Sentence:
        return Sentence(re.sub(rf"\b{self.io}\b", name, self.text), name, self.s)

    def swap_names(self) -> Sentence:
        """The first mentions of IO and S change positions, each with its surname."""
        mentions = [self.find_mentions(name)[0] for name in (self.io, self.s)]
        first, second = sorted(mentions, key=lambda mention: mention.start)
        before, between = self.text[: first.start], self.text[first.stop : second.start]
        text = before + self.text[second] + between + self.text[first] + self.text[second.stop :]
        return self._replace(text=text)

    def find_mentions(self, name: str) -> list[slice]:
        """Each span of `text` that holds `name` and any surname."""
        return [slice(*match.span()) for match in re.finditer(rf"\b{name}\b{SURNAMES}", self.text)]

    def build_prompt(self, tokenizer: Any) -> Prompts:
        def find_position(mention: slice) -> int:
            """Of the mention's first token, which starts at the space before it."""
            return len(encode_with_bos(tokenizer, self.text[: mention.start - 1]))

        tokens = torch.tensor([encode_with_bos(tokenizer, self.text)])
        indices = {
            "IO": find_position(self.find_mentions(self.io)[0]),
            "S1": find_position(self.find_mentions(self.s)[0]),
            "S2": find_position(self.find_mentions(self.s)[-1]),
            "END": tokens.shape[1] - 1,
        }
        positions = {role: torch.tensor([index]) for role, index in indices.items()}
        return Prompts(tokens, positions, tokens[:, indices["IO"]], template=torch.tensor([0]))


def encode_with_bos(tokenizer: Any, text: str) -> list[int]:
    return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]


def normalize_name(name: str) -> str:
    """Both "mary" and "MARY" become "Mary", while "McCain" is unchanged."""
    name = name.strip()
    return name.title() if name.islower() or name.isupper() else name


def validate_single_tokens(tokenizer: Any, names: Sequence[str]) -> None:
    for name in names:
        parts = [tokenizer.decode(token) for token in encode_with_bos(tokenizer, " " + name)[1:]]
        if len(parts) != 1 or not name.isalpha():
            similar_names = ", ".join(difflib.get_close_matches(name, NAMES, n=4, cutoff=0))
            raise UsageError(
                f"a name must be one word and one token, but GPT-2 tokenizes {name!r} as {parts}. "
                f"Similar names that work: {similar_names}"
            )


def normalize_text(typed: str, extra_names: Sequence[str] = ()) -> str:
    """Fix the spacing and the case of known names, and remove what follows the prompt's end."""
    text = " ".join(typed.split())
    text = re.sub(r" ([,.;:!?])", r"\1", text)  # no space before punctuation
    text = text.strip("\"'“”").rstrip(" ._…?!")  # no quotes around it, or blank at its end
    words = re.findall(r"\w+", text)
    names = set(extra_names)
    for previous, word in zip(["", *words], words):
        if word.title() in NAMES and previous not in COMMON_WORD_PREFIXES:
            names.add(word.title())
    for name in names:
        text = re.sub(rf"\b{re.escape(name)}\b", name, text, flags=re.IGNORECASE)
    answer = re.search(rf"(?<= to) (\w+){SURNAMES}$", text)  # "... gave a book to Mary"
    if answer and answer[1] in list_candidates(text[: answer.start()]):
        text = text[: answer.start()]
    return text


def list_candidates(text: str) -> list[str]:
    """Each occurrence of a word that may be a name."""
    words = re.findall(r"\w+", text)
    return [word for word in words if word[0].isupper() and len(word) > 1 and word not in TITLES]


def compute_probabilities(gpt2: GPT2, text: str, words: Sequence[str]) -> dict[str, float]:
    """How likely each word's first token is to follow `text`, in descending order."""
    model, tokenizer = gpt2.loaded
    tokens = encode_with_bos(tokenizer, " " + text)
    if len(tokens) > model.config.n_positions:
        raise UsageError(
            f"the sentence has {len(tokens)} tokens: GPT-2's limit is {model.config.n_positions}"
        )
    logits = model(torch.tensor([tokens], device=model.device), logits_to_keep=1).logits[0, -1]
    p = logits.softmax(0)
    probabilities = {word: p[encode_with_bos(tokenizer, " " + word)[1]].item() for word in words}
    return dict(sorted(probabilities.items(), key=lambda item: item[1], reverse=True))


def parse_sentence(gpt2: GPT2, typed: str, io: str | None = None, s: str | None = None) -> Sentence:
    """Unless they are given, IO is the name that GPT-2 predicts, and S is a repeated name.

    A name that occurs once goes before a repeated one, since GPT-2 sometimes predicts S.
    """
    given_names = [name for name in (io, s) if name]
    text = normalize_text(typed, given_names)
    counts = Counter(list_candidates(text))
    if len(counts) < 2:
        raise UsageError(
            "an IOI sentence has two capitalized names, repeats one, and stops before the other: "
            "'When Mary met John, John gave a book to'"
        )
    for name in given_names:
        if name not in counts or io == s:
            raise UsageError(
                "--answer and --subject take two different words of the sentence, not "
                f"{' and '.join(map(repr, given_names))}. The candidates: {', '.join(counts)}"
            )

    def are_different_people(a: str | None, b: str | None) -> bool:
        return a != b and not re.search(rf"\b({a} {b}|{b} {a})\b", text)

    probabilities = compute_probabilities(gpt2, text, list(counts))
    threshold = max(MIN_PROBABILITY, MIN_PROBABILITY_RATIO * max(probabilities.values()))
    likely = [word for word, p in probabilities.items() if p >= threshold]
    answers = [word for word in likely if are_different_people(word, s)]
    io = io or min(answers, key=lambda word: counts[word] > 1, default=None)
    others = [word for word in probabilities if are_different_people(word, io)]
    s = s or next((word for word in others if counts[word] > 1), None)
    if not io or not s:
        cause = "no other name is repeated" if io else "GPT-2 predicts none of its names"
        suggested_s = s or next(iter(others), "NAME")
        suggested_io = io or next(word for word in probabilities if word != suggested_s)
        raise UsageError(
            f"the sentence is ambiguous: {cause}. Pass the expected next word as --answer and the "
            f"other person as --subject, such as --answer {suggested_io} --subject {suggested_s}"
        )
    validate_single_tokens(gpt2.tokenizer, [io, s])
    # A name is the token that the SAEs are trained on only if a space precedes it.
    return Sentence(re.sub(rf" ?\b({io}|{s})\b", r" \1", text), io, s)

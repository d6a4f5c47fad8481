"""The flags of run_all.py. Parsing them imports no torch, so that --help answers at once."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from support.errors import UsageError
lazy import ioi_data
lazy import sae
lazy from support import validation

DEFAULT_CACHE = Path("runs/cache")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def is_entry_point() -> bool:
    """Whether this process is `python run_all.py` or `ioi-sae`, as opposed to an importer."""
    return Path(sys.argv[0]).stem in ("run_all", "ioi-sae")


def parse_flags(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = Parser(description="Reproduce Makelov (2024): steering GPT-2 with SAEs on IOI.")
    add = parser.add_argument
    add("--preset", default="default", help="default, smoke, paper or tuned; flags override it")
    add("--out", type=Path, metavar="DIR", help="default: runs/PRESET-SETTINGS-RESULTS")
    add("--cache", type=Path, metavar="DIR", default=DEFAULT_CACHE, help="default: %(default)s")
    add("--model", metavar="NAME_OR_DIR", help="GPT-2 small (default: openai-community/gpt2)")
    add("--device", help="auto (default: CUDA if available), cpu, cuda, cuda:N or mps (untested)")
    add("--precision", choices=("auto", "fp32", "bf16"), help="auto: bf16 where it is fast")
    add("--seed", type=int, metavar="N", help="of the prompts and the SAEs")
    add("--steps", type=int, metavar="N", help="training steps of each SAE")
    add("--batch-size", type=int, metavar="N", help="examples in each step")
    add("--learning-rate", "--lr", type=float, metavar="X", help="Adam's, at its peak")
    add("--features", type=int, metavar="N", help="features in each SAE")
    add("--lambda", nargs="+", metavar="X", help="the penalties to try, in variants that have one")
    add("--k", nargs="+", help="the values of k to try, in variants that have one")
    add("--variants", nargs="+", metavar="NAME", help="vanilla, gated, topk, jumprelu, ...")
    sections = "nm_out, nm_qk, nm_q, si_out, si_v, ind_dt_out"
    add("--cross-sections", nargs="+", metavar="NAME", help=sections)
    return parser.parse_args(argv)


def build_settings(flags: argparse.Namespace, presets: Mapping[str, Any]) -> Any:
    """The `Settings` of flags.preset, with the other flags applied."""
    validation.validate_names("presets", [flags.preset], presets)
    preset = presets[flags.preset]
    overrides = {name: value for name, value in vars(flags).items() if value is not None}
    del overrides["cache"]
    overrides.pop("out", None)

    if flags.variants:
        overrides["variants"] = parse_names("variants", flags.variants, sae.VARIANTS)
    if flags.cross_sections:
        known = ioi_data.CROSS_SECTIONS
        overrides["cross_sections"] = parse_names("cross_sections", flags.cross_sections, known)
    sweeps = dict(preset.sweeps)
    for flag, symbol in {"lambda": "λ", "k": "k"}.items():
        if flag in overrides:
            values = parse_numbers(flag, overrides.pop(flag))
            sweeps |= {name: values for name, cls in sae.VARIANTS.items() if cls.symbol == symbol}
    return replace(preset, sweeps=sweeps, **overrides)


def split_list(arguments: list[str]) -> list[str]:
    """Items may be separated by spaces, commas or both."""
    return " ".join(arguments).replace(",", " ").split()


def parse_names(field: str, arguments: list[str], known: Iterable[str]) -> list[str]:
    """The requested names, each once, in the order of `known`."""
    requested = [name.lower().replace("-", "_") for name in split_list(arguments)]
    validation.validate_names(field, requested, known)
    return [name for name in known if name in requested]


def parse_numbers(flag: str, arguments: list[str]) -> list[float]:
    try:
        return [float(item) for item in split_list(arguments) or arguments]
    except ValueError:
        raise UsageError(f"--{flag} takes numbers, not {' '.join(arguments)!r}") from None

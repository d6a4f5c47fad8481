"""Score SAEs that were trained elsewhere, beside a run's own and the supervised edit.

    python examples/score_your_own.py DIRECTORY ...

Each DIRECTORY is a 64-wide SAE as SAELens saves it, or holds such directories. Give one for every
site of a cross-section, such as the four of si_out. Its site comes from its name ("z7.3@END") or
its cfg.json. This needs `pip install sae-lens`.

For SAEs from any other source, import `score`. All it needs of one is an `encode` function and
the directions, both for a head's activations as HuggingFace's GPT-2 has them.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import _project  # noqa: F401
import torch
from _shared import Study, build_parser, compute_mean_accuracy, find_run, open_saes
from torch import Tensor

import ioi_data
import run_all
import sae
from support import files, report
from support.errors import UsageError, command_context

Encode = Callable[[Tensor], Tensor]  # (prompt, 64) -> (prompt, feature)


class ExternalSAE:
    """An encoder and its directions (feature, 64), in the form that run_all's stages take."""

    sparsity = 0.0  # unknown, and there is only one to choose from

    def __init__(self, encode: Encode, directions: Tensor, a_train: Tensor) -> None:
        self.raw_encode, self.W_dec = encode, directions.detach().float().cpu()
        if directions.shape[1:] != a_train.shape[1:]:
            raise UsageError(f"directions must be (feature, 64), not {tuple(directions.shape)}")
        f = run_all.encode_in_chunks(self, a_train)
        self.b_dec = (a_train - f @ self.W_dec).mean(0)  # edits don't use it, so take the best

    @torch.no_grad()
    def encode(self, a: Tensor) -> Tensor:
        return self.raw_encode(a).float().cpu()

    def decode(self, f: Tensor) -> Tensor:
        return f @ self.W_dec + self.b_dec


def select_complete_sections(
    sections: run_all.CrossSections, given: set[str]
) -> run_all.CrossSections:
    """The cross-sections that have an SAE at every site. There must be one."""
    missing = {name: sorted(set(section.sites) - given) for name, section in sections.items()}
    if all(missing.values()):
        nearest = min(missing, key=lambda name: len(missing[name]) / len(sections[name].sites))
        missing_sites = ", ".join(missing[nearest])
        raise UsageError(f"no cross-section is complete: {nearest} lacks {missing_sites}")
    return {name: section for name, section in sections.items() if not missing[name]}


def score(run: run_all.Run, yours: Mapping[str, tuple[Encode, Tensor]]) -> dict:
    """Print the scores of {site: (encode, directions)}, and return every method's outcomes."""
    covered = select_complete_sections(run.settings.cross_sections, set(yours))
    run = replace(run, settings=replace(run.settings, cross_sections=covered))
    data = run.data
    external = {site: ExternalSAE(*yours[site], a) for site, a in data.train.a.items()}

    # These come first because they catch most mistakes, such as the wrong head or a shifted origin.
    rows = []
    for site, a in data.train.a.items():
        measures = sae.measure(external[site], a, basis=data.bases[site])
        rows.append([site, *(measures[name].item() for name in ("l0", "error", "dead", "empty"))])
    print(
        report.format_table(["yours", "L0", "error", "dead", "empty"], rows), end="\n\n", flush=True
    )

    saes = dict(open_saes(run)) | {(site, "yours"): [wrapped] for site, wrapped in external.items()}
    study = Study(run.gpt2, run.settings, run.cache, data, saes)
    outcomes = study.steer(study.build_methods())
    rows = []
    for (method, regime), by_section in outcomes.items():
        cells = [f"{compute_mean_accuracy([o])[0]:.3f}/{o.magnitude:.2f}" for o in by_section]
        rows.append([method, regime, *cells])
    print(report.format_table(["accuracy/magnitude", "regime", *covered], rows))
    return outcomes


def find_sites(directory: Path, metadata: dict[str, Any], sites: list[str]) -> list[str]:
    """The sites that a directory's SAE is for. A head's keys are two sites, at IO and at S1."""
    if named := re.search(r"[qkvz]\d+\.\d+@(IO|S1|S2|END)", directory.name):
        return [named[0]]
    hook = re.fullmatch(r"blocks\.(\d+)\.attn\.hook_([qkvz])", metadata.get("hook_name") or "")
    if not hook or metadata.get("hook_head_index") is None:
        raise UsageError(f"{directory} doesn't say which head it is for: name it like z7.3@END")
    start = f"{hook[2]}{hook[1]}.{metadata['hook_head_index']}@{metadata.get('token_role', '')}"
    return [site for site in sites if site.startswith(start)]


def open_saelens(directory: Path, shift: Tensor) -> tuple[Encode, Tensor]:
    """An SAELens SAE's encoder and directions. It sees our activations minus `shift`."""
    try:
        import sae_lens
    except ImportError:
        raise UsageError("to open SAELens directories, pip install sae-lens") from None
    lens_sae = sae_lens.SAE.load_from_disk(directory, device="cpu", dtype="float32")
    if lens_sae.cfg.d_in != len(shift):
        raise UsageError(f"{directory} is {lens_sae.cfg.d_in} wide, but a head is {len(shift)}")
    if lens_sae.cfg.normalize_activations != "none":
        raise UsageError(
            f"{directory} rescales each input, so its features have no fixed directions"
        )
    with torch.no_grad():  # Ask `decode`, since some architectures rescale W_dec's rows in it.
        one_hot_outputs = lens_sae.decode(torch.eye(lens_sae.cfg.d_sae))
        directions = one_hot_outputs - lens_sae.decode(torch.zeros(1, lens_sae.cfg.d_sae))
    return lambda a: lens_sae.encode(a - shift), directions


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("directories", type=Path, nargs="+", metavar="DIRECTORY")
    parser.add_argument(
        "--weights",
        choices=("raw", "processed"),
        help="processed: they saw TransformerLens's shifted z and v (default: as cfg.json says)",
    )
    args = parser.parse_args()
    configs = []
    for directory in args.directories:
        if not (found := sorted(directory.rglob("cfg.json"))):
            raise UsageError(f"there is no cfg.json in {directory}")
        configs += found
    run = find_run(args)
    sites = ioi_data.sites_of(run.settings.cross_sections.values())

    yours = {}
    for path in configs:
        config = files.read_json(path)
        metadata = config.get("metadata", config)  # before version 6, SAELens didn't nest these
        for site in set(find_sites(path.parent, metadata, sites)) & set(sites):
            if site in yours:
                raise UsageError(
                    f"{path.parent} is a second SAE for {site}: give one for each site"
                )
            origin, _ = run.data.coordinates[site]
            processed = (
                args.weights == "processed" if args.weights else has_processed_weights(metadata)
            )
            shift = origin if processed else torch.zeros_like(origin)
            yours[site] = open_saelens(path.parent, shift)
    score(run, yours)


def has_processed_weights(metadata: dict[str, Any]) -> bool:
    """Whether the model that it was trained on had the value bias folded out of its heads."""
    options = metadata.get("model_from_pretrained_kwargs") or {}
    return metadata.get("processed_weights", options.get("fold_value_biases", False))


if __name__ == "__main__":
    with command_context():
        main()

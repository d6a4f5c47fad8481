"""Would an ordinary SAE do? Train at the IOI sites on general text, and make the same edits.

The paper's SAEs see nothing but IOI prompts. Here IOI prompts are a fraction of the training data,
from none to all. The rest is text that GPT-2 writes itself, which stands in for web text.

Every edit is agnostic, the regime that is told the most. At each site, every mix gets the same
sweep, and edits with the SAE that does best on the selection prompts. This needs no run. Stop it
at any time, and repeat the command to resume.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import _project  # noqa: F401
import matplotlib
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import DynamicCache

import editing
import hooks
import ioi_data
import run_all
import sae
from run_all import Edit, Pair, Tensors
from support import cli, figures, files, parallel, report, run_directory, tables
from support.cache import hash_code, hash_values, load_or_compute
from support.errors import command_context
from support.tables import Rows
from support.validation import resolve_settings

SECTIONS = ["nm_out", "si_out", "si_v"]
EXCHANGE_COUNTS = (1, 4, 16)  # how many features an edit exchanges
TEXT_LENGTH = 64  # tokens in each text, after the BOS
BATCH_SIZE = 256
SWEEP = [  # variant, λ or k, features
    ("gated", 0.5, 1024),
    ("gated", 2.0, 512),
    ("topk", 3, 512),
    ("topk", 16, 512),
    ("topk", 8, 2048),
]


class Mix(NamedTuple):
    ioi_share: float  # of the training rows
    size: int  # times the usual number of rows, and of steps


MIXES = [Mix(0, 1), Mix(0.02, 1), Mix(0.2, 1), Mix(1, 1), Mix(0, 4)]


class Scale(NamedTuple):
    texts: int  # in a chunk, which is generated in one batch and cached as one file
    chunks: int  # for a mix of size 1
    steps: int


SCALES = {"default": Scale(256, 6, 400), "smoke": Scale(4, 1, 20)}
PRESETS = {
    "default": run_all.Settings(train_prompts=20_000),  # so that a mix with 20% repeats none
    "smoke": run_all.PRESETS["smoke"],
}
COLUMNS = """
cross_section method ioi_share size exchanged accuracy accuracy_low accuracy_high
l0_general error_general l0_ioi error_ioi
""".split()  # L0 and error are means over the sites, on text that the SAEs have not seen


# ---- General text ----


def sample_next_token(logits: Tensor, rng: torch.Generator) -> Tensor:
    """One token for each text, (text, 1). As torch.multinomial, with far fewer random numbers."""
    cumulative = logits.softmax(1).cumsum(1)  # (text, vocabulary), rising to about 1
    draw = torch.rand(len(logits), 1, generator=rng).to(logits.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draw)


@torch.no_grad()
def generate_chunk(gpt2: run_all.GPT2, sites: list[str], text_count: int, seed: int) -> Tensors:
    """Sample at temperature 1, and record each site at every token: (token, 64) each."""
    model, bos = gpt2.model, gpt2.tokenizer.bos_token_id
    heads = [ioi_data.parse_site(site)[:3] for site in sites]
    rng = torch.Generator().manual_seed(seed)

    # The BOS is not recorded: its activations are huge, and always the same.
    past = DynamicCache()  # the keys and values of the tokens so far
    output = model.transformer(torch.full((text_count, 1), bos, device=model.device), past)
    tokens, activations = [], []
    for position in range(1, TEXT_LENGTH + 1):
        logits = model.lm_head(output.last_hidden_state[:, 0])
        logits[:, bos] = -torch.inf
        token = sample_next_token(logits, rng)
        with hooks.recording(model, [(*head, position) for head in heads]) as values:
            output = model.transformer(token, past)
        tokens.append(token[:, 0].cpu())
        activations.append(torch.stack(values).cpu().half())  # (site, text, 64)
    by_site = torch.stack(activations, dim=2).flatten(1, 2)
    chunk = {site: a.clone() for site, a in zip(sites, by_site)}
    return chunk | {"tokens": torch.stack(tokens, dim=1).flatten()}


def print_name_counts(tokenizer: Any, chunks: list[Tensors], names: list[str]) -> None:
    tokens = torch.cat([chunk["tokens"] for chunk in chunks])
    name_tokens = tokens[torch.isin(tokens, torch.tensor(ioi_data.word_tokens(tokenizer, names)))]
    print(
        f"Of {len(tokens):,} tokens of general text, {len(name_tokens):,} are among our "
        f"{len(names)} names, and {len(names) - len(name_tokens.unique())} names never occur."
    )


# ---- Training and editing at one site ----


def mix_rows(general: Tensor, ioi: Tensor, ioi_share: float) -> Tensor:
    """As many rows as `general` has. IOI prompts repeat if there are too few."""
    ioi_row_count = round(ioi_share * len(general))
    return torch.cat([general[ioi_row_count:], ioi[torch.arange(ioi_row_count) % len(ioi)]])


def train_sae(a: Tensor, device: str, options: dict[str, Any]) -> Tensors:
    tensors, _ = sae.serialize_sae(sae.train(a.to(device), **options))
    return tensors


def edit_several(trained: sae.Trained, pair: Pair) -> dict[int, Edit]:
    """The edit after each of EXCHANGE_COUNTS exchanges."""
    f, f_target = trained.encode(pair.a), trained.encode(pair.a_target)
    a, a_target = pair.a @ pair.basis, pair.a_target @ pair.basis
    u = trained.W_dec @ pair.basis
    exchanges = editing.agnostic_several(a, a_target, f, f_target, u, max(EXCHANGE_COUNTS))
    return {
        n: Edit(editing.apply_several(pair.a, exchanges[:n], trained.W_dec), magnitude=torch.nan)
        for n in EXCHANGE_COUNTS
    }


class Chosen(NamedTuple):
    """One site's best SAE, for one mix and number of exchanges."""

    edit: Edit  # of the test prompts
    measures: dict[str, float]


class Experiment:
    def __init__(self, settings: run_all.Settings, scale: Scale, cache: Path) -> None:
        self.settings, self.scale, self.cache = settings, scale, cache
        self.code_key = hash_code(sae, generate_chunk, sample_next_token, train_sae)
        self.gpt2 = run_all.GPT2(settings)
        prompts = run_all.draw_prompts(self.gpt2.tokenizer, settings)
        self.data = run_all.record_data(self.gpt2, prompts, settings.cross_sections, cache)

        sites, largest = list(self.data.train.a), max(mix.size for mix in MIXES)
        key = [self.gpt2.compute_key(), self.code_key, hash_code(ioi_data), sites, scale.texts]
        generate = partial(generate_chunk, self.gpt2, sites, scale.texts)
        generated = [
            load_or_compute(cache, "text", [key, seed], partial(generate, seed))
            for seed in tqdm(range(1 + largest * scale.chunks), "generate text")
        ]
        self.held_out = generated[0]  # to measure L0 and error on
        self.chunks = generated[1:]

    def train_sweep(self, site: str, mix: Mix) -> list[sae.Trained]:
        general = torch.cat([chunk[site] for chunk in self.chunks[: mix.size * self.scale.chunks]])
        a = mix_rows(general.float(), self.data.train.a[site], mix.ioi_share)
        data_key = hash_values(a)
        saes = []
        for variant, sparsity, features in SWEEP:
            options = {
                "variant": variant,
                "sparsity": sparsity,
                "features": features,
                "coordinates": self.data.coordinates[site],
                "steps": mix.size * self.scale.steps,
                "batch_size": BATCH_SIZE,
                "betas": (0.5, 0.95),  # with so few steps, Adam does better with small betas
                "resample_at": (),
                "bf16": self.settings.precision == "bf16",
            }
            device = self.settings.device
            probe = train_sae(a[:64], device, options | {"steps": 4})
            key = [self.code_key, data_key, device, options, probe]
            tensors = load_or_compute(
                self.cache, "mixed", key, partial(train_sae, a, device, options)
            )
            saes.append(sae.deserialize_sae(variant, tensors))
        return saes

    def choose_saes(self, site: str, attribute: str, mix: Mix) -> dict[int, Chosen]:
        selection = self.data.get_pair(self.data.selection, site, attribute)
        test = self.data.get_pair(self.data.test, site, attribute)
        saes = self.train_sweep(site, mix)
        selection_edits = [edit_several(trained, selection) for trained in saes]
        chosen = {}
        for count in EXCHANGE_COUNTS:
            distances = [
                run_all.compute_edit_distance(edits[count], selection) for edits in selection_edits
            ]
            best = saes[distances.index(min(distances))]
            measures: dict[str, float] = {}
            for text, a in {"general": self.held_out[site][:4096].float(), "ioi": test.a}.items():
                scores = sae.measure(best, a, basis=test.basis)
                measures |= {f"{name}_{text}": scores[name].item() for name in ("l0", "error")}
            chosen[count] = Chosen(edit_several(best, test)[count], measures)
        return chosen

    def compute_rows(self) -> Rows:
        sections = self.settings.cross_sections
        jobs = [
            (*target, mix)
            for mix in reversed(MIXES)
            for target in run_all.list_edit_targets(sections)
        ]
        with parallel.progress_bar("train and choose", len(jobs)) as progress:

            def run_job(job: tuple[str, str, Mix]) -> dict[int, Chosen]:
                by_count = self.choose_saes(*job)
                progress(1)
                return by_count

            chosen = dict(zip(jobs, parallel.parallel_map(run_job, jobs, self.settings.device)))

        def get_sae_edit(mix: Mix, count: int, pair: Pair) -> Edit:
            return chosen[pair.site, pair.attribute, mix][count].edit

        dictionaries = run_all.fit_dictionaries(self.data)
        methods: run_all.Methods = {
            ("no_edit", "any"): run_all.skip_edit,
            ("supervised", "any"): run_all.make_supervised_method(dictionaries),
        }
        # `steer` tells methods apart by two strings. It hands the second back as the regime.
        mix_and_count = {
            f"{mix} {count}": (mix, count) for mix in MIXES for count in EXCHANGE_COUNTS
        }
        for label, (mix, count) in mix_and_count.items():
            methods["sae", label] = partial(get_sae_edit, mix, count)

        rows = []
        for outcome in run_all.steer(self.gpt2, self.data, methods, sections, self.cache):
            accuracy, low, high = editing.accuracy(outcome.predicted, outcome.truth)
            row: dict[str, Any] = dict.fromkeys(COLUMNS, torch.nan)
            row |= {"cross_section": outcome.cross_section, "method": outcome.method}
            row |= {"accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
            if outcome.method == "sae":
                mix, count = mix_and_count[outcome.regime]
                attribute, sites = sections[outcome.cross_section]
                each = [chosen[site, attribute, mix][count].measures for site in sites]
                row |= {"ioi_share": mix.ioi_share, "size": mix.size, "exchanged": count}
                row |= {name: sum(entry[name] for entry in each) / len(each) for name in each[0]}
            rows.append(row)
        return rows


# ---- The figure ----


@matplotlib.rc_context(figures.STYLE)
def draw_accuracies(rows: Rows) -> figures.Figure:
    fractions = [mix.ioi_share for mix in MIXES if mix.size == 1]
    colours = dict(zip(EXCHANGE_COUNTS, ("#0072B2", "#009E73", "#E69F00")))
    figure = figures.Figure((12, 4.6), layout="constrained")
    sections = tables.group_rows(rows, "cross_section")
    [axes] = figure.subplots(1, len(sections), sharey=True, squeeze=False)
    for ax, (section, section_rows) in zip(axes, sections.items()):
        by_method = tables.group_rows(section_rows, "method")
        ax.axhline(by_method["supervised"][0]["accuracy"], color="black", ls="--", lw=1.2)
        ax.axhline(by_method["no_edit"][0]["accuracy"], color="#999999", ls=":")
        for (size, count), line in tables.group_rows(by_method["sae"], "size", "exchanged").items():
            x = [fractions.index(row["ioi_share"]) - (0 if size == 1 else 0.25) for row in line]
            y = [row["accuracy"] for row in line]
            low = [row["accuracy_low"] for row in line]
            high = [row["accuracy_high"] for row in line]
            ax.plot(x, y, "o-", color=colours[count], mfc=colours[count] if size == 1 else "w")
            ax.vlines(x, low, high, colours[count], zorder=0)
        ax.set_xticks(range(len(fractions)), [f"{fraction:.0%}" for fraction in fractions])
        ax.set(
            title=figures.format_section(section), xlabel="IOI prompts in the SAEs' training data"
        )
    axes[0].set(ylabel="fraction of edits that work", ylim=(-0.03, 1.03))
    handles = [
        figures.make_legend_handle(f"{count} out, {count} in", colours[count], ls="-")
        for count in EXCHANGE_COUNTS
    ]
    handles.append(figures.make_legend_handle("with 4 times the text", mfc="w"))
    handles.append(figures.make_legend_handle("supervised", "black", "", ls="--"))
    handles.append(figures.make_legend_handle("no edit", "#999999", "", ls=":"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def main() -> None:
    parser = cli.Parser(description=__doc__.splitlines()[0])
    parser.add_argument("--preset", choices=SCALES, default="default", help="smoke is no result")
    parser.add_argument("--cross-sections", nargs="+", choices=ioi_data.CROSS_SECTIONS)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/general_text-PRESET")
    parser.add_argument("--cache", type=Path, metavar="DIR", default=cli.DEFAULT_CACHE)
    parser.add_argument("--model", default=run_all.Settings.model, help="as in run_all.py")
    args = parser.parse_args()
    out = args.out or Path(f"runs/general_text-{args.preset}")
    sections = args.cross_sections or SECTIONS
    settings = replace(PRESETS[args.preset], cross_sections=sections, model=args.model)
    settings = resolve_settings(settings)
    scale = SCALES[args.preset]
    files.remove_temp_files(args.cache)

    experiment = Experiment(settings, scale, args.cache)
    rows = experiment.compute_rows()
    for size in sorted({mix.size for mix in MIXES}):
        chunks = experiment.chunks[: size * scale.chunks]
        print_name_counts(experiment.gpt2.tokenizer, chunks, ioi_data.NAMES[: settings.names])
    print(report.format_table(COLUMNS, [list(row.values()) for row in rows]).replace("nan", "   "))
    contents = {
        "general_text.csv": files.serialize_csv(rows),
        "general_text.png": figures.render_png(draw_accuracies(rows)),
    }
    run_directory.write_outputs(out, contents)
    print(f"Wrote general_text.csv and general_text.png to {out}")


if __name__ == "__main__":
    with command_context():
        main()

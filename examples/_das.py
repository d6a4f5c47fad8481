"""Rank-1 distributed alignment search (DAS; Geiger et al., 2024), for fair_comparison.py.

DAS copies one direction's worth of a source into each site, and learns those directions by
gradient descent through the frozen model, so that its output matches the ground-truth patch's.

Pos needs one direction for each site, but IO needs one for each pair of names. So we learn a
matrix that corrects the mean difference: direction = difference + difference @ correction. For Pos,
that can reach any direction.
"""

from typing import NamedTuple

import _project  # noqa: F401
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import editing
import hooks
import run_all
from ioi_data import Prompts
from support import parallel

PROMPT_COUNT = 1536  # of the training prompts, each used once
BATCH_SIZE = 32
LEARNING_RATE = 0.002  # chosen on selection prompts


class Section(NamedTuple):
    """One cross-section on the training prompts. Activations are in `basis`."""

    sites: list[str]
    basis: Tensor  # (site, d, d)
    a: Tensor  # (site, prompt, d), as are the rest
    difference: Tensor  # the supervised edit's change
    sources: dict[str, Tensor]  # what the edit may copy from, by level


def correct_direction(difference: Tensor, correction: Tensor) -> Tensor:
    return difference + difference @ correction


def compute_log_probs(clean: hooks.CleanRun, sites: list, values: Tensor) -> Tensor:
    """The next token's log-probabilities under a patch, (prompt, token). They have gradients."""
    with sdpa_kernel(SDPBackend.MATH):  # On so few tokens, fused attention has slow gradients.
        state = clean.final_state(sites, values)
    return clean.model.get_submodule("lm_head")(state).log_softmax(-1)


def train_corrections(
    gpt2: run_all.GPT2, prompts: Prompts, sections: dict[str, Section]
) -> run_all.Tensors:
    """The corrections (site, d, d), each under the name "cross-section/level"."""
    corrections = {}
    for name, section in sections.items():
        for level in section.sources:
            corrections[f"{name}/{level}"] = torch.zeros_like(section.basis, requires_grad=True)
    adam = torch.optim.Adam(corrections.values(), LEARNING_RATE, betas=(0.8, 0.95))
    batches = torch.arange(len(prompts)).split(BATCH_SIZE)
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, len(batches))
    with parallel.progress_bar("DAS", len(batches)) as progress:
        for rows in batches:
            batch = prompts[rows]
            clean = hooks.CleanRun(gpt2.model, batch.tokens, batch.positions["END"])
            adam.zero_grad()
            for name, section in sections.items():
                parameters = {level: corrections[f"{name}/{level}"] for level in section.sources}
                compute_loss(
                    clean, batch.locate(section.sites), section, rows, parameters
                ).backward()
            adam.step()
            decay.step()
            progress(1)
    return {name: correction.detach() for name, correction in corrections.items()}


def compute_loss(
    clean: hooks.CleanRun, sites: list, section: Section, rows: Tensor, corrections: run_all.Tensors
) -> Tensor:
    """One batch's KL divergence from the ground truth, summed over the levels."""
    to_raw = section.basis.inverse()
    truth = compute_log_probs(clean, sites, section.sources["counterfactual"][:, rows] @ to_raw)
    divergences = []
    for level, sources in section.sources.items():
        directions = correct_direction(section.difference[:, rows], corrections[level])
        edited = []
        for a, along, source in zip(section.a[:, rows], directions, sources[:, rows]):  # each site
            edited.append(editing.copy_along(a, along, source))
        log_probs = compute_log_probs(clean, sites, torch.stack(edited) @ to_raw)
        divergences.append(F.kl_div(log_probs, truth, reduction="batchmean", log_target=True))
    return torch.stack(divergences).sum()

"""`run_all.Results` as the rows of a run's CSV files, and those files as rows again."""

import csv
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from support import files
from support.files import Tensors

type Rows = list[dict[str, Any]]
TEXT_COLUMNS = """
site variant cross_section attribute method regime
prompt counterfactual before after truth sites removed added
""".split()
EXAMPLE_COUNT = 2  # of successes, and of failures, for each method and cross-section


def serialize_results(results: Any) -> dict[str, bytes]:
    """The content of each result file, by its name."""
    saes = build_sae_rows(results.trials, results.chosen, results.cosines)
    checkpoints = [checkpoint._asdict() for checkpoint in results.checkpoints]
    predictions = {"tokens": results.test_prompts.tokens}
    for outcome in results.outcomes:
        name = f"{outcome.cross_section}/{outcome.method}/{outcome.regime}"
        predictions[name] = outcome.predicted.clone()
        predictions[f"{name}/magnitude"] = torch.tensor(outcome.magnitude)
        predictions[f"{outcome.cross_section}/truth"] = outcome.truth.clone()
    contents = {
        "saes.csv": files.serialize_csv(saes),
        "select.safetensors": files.serialize_tensors(select_numeric_columns(saes)),
        "edits.csv": files.serialize_csv(build_edit_rows(results.outcomes)),
        "edit.safetensors": files.serialize_tensors(predictions),
    }
    if examples := build_example_rows(results.outcomes, results.test_prompts, results.tokenizer):
        contents["examples.csv"] = files.serialize_csv(examples)
    if checkpoints:
        columns = select_numeric_columns(checkpoints)
        contents["checkpoints.csv"] = files.serialize_csv(checkpoints)
        contents["figure2.safetensors"] = files.serialize_tensors(columns)
    return contents


def build_sae_rows(trials: list, chosen: dict, cosines: list[dict[str, float]]) -> Rows:
    rows = []
    for trial, cosine in zip(trials, cosines):
        row = {
            "site": trial.site,
            "attribute": trial.attribute,
            "variant": trial.variant,
            "setting": trial.sparsity,
            **trial.measures,
            **cosine,
        }
        row |= {f"distance_{regime}": value for regime, value in trial.distance.items()}
        row |= {f"magnitude_{regime}": value for regime, value in trial.magnitude.items()}
        for regime in trial.distance:
            choice = chosen[trial.variant, regime][trial.site, trial.attribute]
            row[f"chosen_{regime}"] = int(choice is trial)
        rows.append(row)
    return rows


def build_edit_rows(outcomes: list) -> Rows:
    rows = []
    for outcome in outcomes:
        accuracy, low, high = outcome.compute_accuracy()
        row = {
            "cross_section": outcome.cross_section,
            "attribute": outcome.attribute,
            "method": outcome.method,
            "regime": outcome.regime,
            "accuracy": accuracy,
            "accuracy_low": low,
            "accuracy_high": high,
            "magnitude": outcome.magnitude,
            "n": len(outcome.truth),
        }
        rows.append(row)
    return rows


def select_examples(before: Tensor, after: Tensor, truth: Tensor) -> list[int]:
    """The indices of the first successes that changed the prediction, then the first failures."""
    [successes] = torch.where((after == truth) & (after != before))
    [failures] = torch.where(after != truth)
    return successes[:EXAMPLE_COUNT].tolist() + failures[:EXAMPLE_COUNT].tolist()


def build_example_rows(outcomes: list, prompts: Any, tokenizer: Any) -> Rows:
    """A few of each SAE method's edits, as text."""

    def quote_tokens(tokens: Any) -> str:
        """`repr` shows whitespace, and its quote keeps a spreadsheet from reading a formula."""
        return repr(tokenizer.decode(tokens))

    clean = {each.cross_section: each.predicted for each in outcomes if each.method == "no_edit"}
    rows = []
    for outcome in outcomes:
        exchanges = outcome.exchanges.values()
        if None in exchanges:
            continue
        before = clean[outcome.cross_section]
        for i in select_examples(before, outcome.predicted, outcome.truth):
            [sentence] = prompts[i].sentences()
            [counterfactual] = prompts[i].counterfactual(outcome.attribute).sentences()
            row = {
                "cross_section": outcome.cross_section,
                "method": outcome.method,
                "regime": outcome.regime,
                "index": i,
                "success": int(outcome.predicted[i] == outcome.truth[i]),
                "prompt": quote_tokens(list(sentence)),
                "counterfactual": quote_tokens(list(counterfactual)),
                "before": quote_tokens(before[i]),
                "after": quote_tokens(outcome.predicted[i]),
                "truth": quote_tokens(outcome.truth[i]),
                "sites": " ".join(outcome.exchanges),
                "removed": " ".join(format_feature(e.removed[i], e.alpha[i]) for e in exchanges),
                "added": " ".join(format_feature(e.added[i], e.beta[i]) for e in exchanges),
            }
            rows.append(row)
    return rows


def format_feature(feature: Tensor, coefficient: Tensor) -> str:
    return str(int(feature)) if coefficient > 0 else "none"


def select_numeric_columns(rows: Rows) -> Tensors:
    names = [name for name in rows[0] if name not in TEXT_COLUMNS]
    return {name: torch.tensor([row[name] for row in rows]) for name in names}


def read_rows(path: Path) -> Rows:
    rows = csv.DictReader(path.read_text("utf-8").splitlines())
    return [
        {name: cell if name in TEXT_COLUMNS else float(cell) for name, cell in row.items()}
        for row in rows
    ]


def group_rows(rows: Rows, *columns: str) -> dict[Any, Rows]:
    """By the value of one column, or by the tuple of values of several."""
    groups: dict[Any, Rows] = {}
    for row in rows:
        key = tuple(row[column] for column in columns)
        groups.setdefault(key if len(key) > 1 else key[0], []).append(row)
    return groups

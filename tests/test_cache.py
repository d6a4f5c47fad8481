"""Cache keys. Then change a line of a copy of the code: never stale, and never wasteful."""

import importlib
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, TINY

from support import cache, files


def test_values_that_differ_have_different_hashes():
    zeros = torch.zeros(2, 3)
    values = [1, 1.0, "1", [1], [[1]], [1, 1], {"a": 1}, {"b": 1}, None]
    values += [zeros, zeros.T, zeros + 1, zeros.int(), zeros.bfloat16()]
    assert len({cache.hash_values(value) for value in values}) == len(values)


def test_a_value_of_an_unknown_type_is_not_hashed_by_its_name():
    with pytest.raises(TypeError):
        cache.hash_values(object())


def test_a_notebooks_class_is_hashed_by_its_bytecode_and_constants():
    def hash_cell(operator, limit):
        cell = {"__name__": "cell", "LIMIT": limit}
        exec(f"class A:\n    def f(self, x):\n        return x {operator} LIMIT", cell)
        return cache.hash_code(cell["A"])

    assert hash_cell("<", 1) == hash_cell("<", 1)
    assert len({hash_cell("<", 1), hash_cell(">", 1), hash_cell("<", 2)}) == 3


def test_a_corrupt_cache_file_is_computed_again(tmp_path):
    def load():
        return cache.load_or_compute(tmp_path, "x", 5, lambda: {"x": torch.rand(5)})["x"].clone()

    first = load()
    assert load().equal(first)
    [path] = tmp_path.iterdir()
    files.write_atomic(path, path.read_bytes()[:-1] + b"!")
    assert not load()[:4].equal(first[:4])


# ---- Whole runs ----

SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("support/*.py")]
MODULES = {"support", *(path.stem for path in ROOT.glob("*.py"))}


class Clone:
    def __init__(self, directory):
        self.directory = directory

    def replace_source(self, file, old, new):
        source = (self.directory / file).read_text("utf-8")
        assert source.count(old) == 1
        (self.directory / file).write_text(source.replace(old, new), "utf-8")

    def run(self, out=None):
        """Returns the tables, and the kinds of new cache files, such as {"topk", "patch"}."""
        before = set(self.directory.glob("runs/cache/*"))
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.directory)
            patch.syspath_prepend(self.directory)
            patch.setattr(sys, "dont_write_bytecode", True)
            for name in list(sys.modules):
                if name.partition(".")[0] in MODULES:
                    patch.delitem(sys.modules, name)
            cloned = importlib.import_module("run_all")
            patch.setattr(sys.modules["support.model"], "validate_gpt2_small", lambda _: None)
            patch.setattr(cloned, "report", SimpleNamespace(write_report=lambda *_: None))
            self.out = self.directory / cloned.run(cloned.Settings(**TINY), out).out
        new = set(self.directory.glob("runs/cache/*")) - before
        contents = [(self.out / name).read_text() for name in ("saes.csv", "edits.csv")]
        return contents, {path.name.replace("_", "-").split("-")[0] for path in new}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    clone = Clone(tmp_path_factory.mktemp("original"))
    for path in SOURCES:
        files.write_atomic(clone.directory / path.relative_to(ROOT), path.read_bytes())
    clone.tables, computed = clone.run()
    assert computed == {"train", "selection", "test", "vanilla", "topk", "patch"}
    return clone


@pytest.fixture
def clone(original, tmp_path):
    return Clone(shutil.copytree(original.directory, tmp_path / "clone"))


def test_comments_docstrings_and_figures_cost_nothing(clone, original):
    clone.replace_source(
        "sae.py", 'class Vanilla(SAE):\n    """', 'class Vanilla(SAE):\n    """New.\n'
    )
    clone.replace_source("hooks.py", "import torch\n", "# A new comment\nimport torch\n")
    clone.replace_source("run_all.py", "The paper, in order.", "The\n    study.")
    clone.replace_source("support/figures.py", "dpi=130", "dpi=100")
    assert clone.run() == (original.tables, set())
    assert clone.out.name == original.out.name


def test_a_change_to_editing_trains_nothing_and_keeps_the_earlier_results(clone, original):
    clone.replace_source("run_all.py", "editing.apply(pair.a, exchange, trained.W_dec)", "pair.a")
    contents, computed = clone.run()
    assert contents != original.tables and computed == {"patch"}
    [saved] = clone.out.glob("saes/topk*")
    assert saved.samefile(*clone.directory.glob("runs/cache/topk*"))  # so it takes no more space
    earlier = clone.directory / "runs" / original.out.name
    assert (earlier / "edits.csv").read_text() == original.tables[1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "    results = reproduce(",
            "    gpt2.model.transformer.h[0].mlp.c_fc.weight.zero_()\n    results = reproduce(",
        ),
        ("a = a.to(sweep.device)", "a = a[:, :12].to(sweep.device)"),
    ],
    ids=["ablation", "training"],
)
def test_a_rerun_equals_a_run_with_an_empty_cache(clone, original, old, new):
    clone.replace_source("run_all.py", old, new)
    contents, computed = clone.run()
    assert contents != original.tables and {"vanilla", "topk"} <= computed
    shutil.rmtree(clone.directory / "runs")
    assert clone.run()[0] == contents

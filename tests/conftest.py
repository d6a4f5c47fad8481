import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import sae
from support import model as support_model

ROOT = Path(__file__).parents[1]
SMOKE = "--preset smoke --device cpu --precision fp32".split()  # the same numbers every time
LATE = "--cross-sections nm_out si_out".split()  # the others take longer, and add no code
TINY = dict(  # the settings of the smallest complete run
    device="cpu", precision="fp32", names=4, train_prompts=24, selection_prompts=4, test_prompts=6,
    figure2_prompts=2, features=32, steps=20, checkpoints=[1.0], variants=["vanilla", "topk"],
    sweeps={"vanilla": [1], "topk": [3]}, cross_sections={"late": ("io", ["z9.9@END"])},
)  # fmt: skip


def pytest_configure():
    """Two torch processes that each use every core slow each other tenfold."""
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, and the scripts that they run
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs the tests that need the smoke run, so that it is made only once."""
    for item in items:
        group = "smoke" if "smoke" in item.fixturenames else "other"
        item.add_marker(pytest.mark.xdist_group(group))


def python(*args, cwd, **env):
    """Run a script as a user would."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def restore_variants():
    """Defining a subclass of SAE registers it permanently."""
    before = dict(sae.VARIANTS)
    yield
    sae.VARIANTS.clear()
    sae.VARIANTS.update(before)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session", autouse=True)
def memoize_slow_loading():
    """Dozens of tests load GPT-2. Its tokenizer and the check of its weights are slow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AutoTokenizer, "from_pretrained", cache(AutoTokenizer.from_pretrained))
        patch.setattr(support_model, "hash_weight_files", cache(support_model.hash_weight_files))
        yield


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def no_model(monkeypatch):
    fail = classmethod(lambda *_, **__: pytest.fail("loaded the model"))
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", fail)


@pytest.fixture(params=["sdpa", "eager"])
def tiny(request):
    """A random GPT-2 of 3 layers and 4 heads, in which no bias or gain is trivial."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=3, n_head=4)
    config.bos_token_id = config.eos_token_id = 0
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    model.set_attn_implementation(request.param)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """A directory in which `python run_all.py --preset smoke --out out` has run, on real GPT-2."""
    directory = tmp_path_factory.mktemp("smoke")
    flags = [*SMOKE, *LATE, "--out", "out"]
    done = python(ROOT / "run_all.py", *flags, cwd=directory, OMP_NUM_THREADS="2")
    assert done.returncode == 0, done.stderr
    assert "NOT A RESULT" in done.stdout
    return directory


@pytest.fixture
def example(smoke, monkeypatch, capsys):
    """Run examples/NAME.py with flags, in the directory of `smoke`. Returns its output."""

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(smoke)
    return run


def parse_table(printed):
    """The rows of printed tables, by their first cell."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines()]
    return {row[0]: row[1:] for row in rows if row}

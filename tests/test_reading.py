"""What a reader does: copy a file, and follow the tutorial."""

import doctest
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, python
from transformers import GPT2Config, GPT2LMHeadModel

EXPECTED_OUTPUT = {
    "ioi_data": "Pos = 1",
    "hooks": "->' Alice",
    "sae": "topk: found 4[0-9] of 48",
    "supervised": "noise is left:  0.",
    "editing": "removes 4 Mary and adds 3 Alice",
}
IMPORT_THEN_RUN = """
import runpy, sys, torch
state = torch.get_rng_state()
import {name}
assert state.equal(torch.get_rng_state()) and "transformers" not in sys.modules
print("imported")
runpy.run_path("{name}.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def standalone_runs(tmp_path_factory):
    """Each concept file, imported and then run in a directory of its own."""

    def run_standalone(name, directory):
        shutil.copy(ROOT / f"{name}.py", directory)
        process = python(
            "-Bc", IMPORT_THEN_RUN.format(name=name), cwd=directory, OMP_NUM_THREADS="1"
        )
        return process, [path.name for path in directory.iterdir()]

    directories = [tmp_path_factory.mktemp(name) for name in EXPECTED_OUTPUT]
    with ThreadPoolExecutor() as pool:
        return dict(zip(EXPECTED_OUTPUT, pool.map(run_standalone, EXPECTED_OUTPUT, directories)))


@pytest.mark.parametrize("name", EXPECTED_OUTPUT)
def test_a_concept_file_works_alone(standalone_runs, name):
    process, files = standalone_runs[name]
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("imported") and re.search(
        EXPECTED_OUTPUT[name], process.stdout
    )
    assert files == [f"{name}.py"]


class ApproximateChecker(doctest.OutputChecker):
    """Words must match. Decimals have a tolerance, as training rounds differently on each CPU."""

    def check_output(self, want, got, optionflags):
        expected, actual = (re.split(r"(\d+\.\d+)", text) for text in (want, got))
        tolerance = 0.12 if want.startswith("accuracy") else 0.03  # 0.12 is 6 of the 50 prompts
        numbers = pytest.approx(list(map(float, expected[1::2])), rel=0.15, abs=tolerance)
        return expected[::2] == actual[::2] and list(map(float, actual[1::2])) == numbers


@pytest.fixture
def tutorial():
    text = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    return doctest.DocTestParser().get_doctest(text, {}, "tutorial", None, 0)


def test_the_tutorial_prints_what_it_says(tutorial):
    failed, attempted = doctest.DocTestRunner(ApproximateChecker(), verbose=False).run(tutorial)
    assert attempted and not failed


def test_the_first_hook_in_the_tutorial_is_removed_after_an_exception(tutorial):
    def raise_name_error(*arguments):
        raise NameError("a typo in the hook")

    model = GPT2LMHeadModel(GPT2Config(n_embd=12)).eval()  # 12 layers, as in GPT-2 small
    tokens = torch.tensor([[1, 2, 3]])
    source = next(each.source for each in tutorial.examples if "register_forward" in each.source)
    test_prompts = SimpleNamespace(tokens=tokens)
    with pytest.raises(NameError, match="a typo in the hook"):
        exec(source, {"model": model, "test": test_prompts, "print_top_token": raise_name_error})
    assert model(tokens).logits.isfinite().all()

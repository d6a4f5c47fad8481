import weakref

import pytest
import torch
from torch.testing import assert_close

import sae
from support.saved_saes import SavedSAEs


@pytest.fixture
def path(tmp_path):
    a = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    sae.save(sae.train(a, "gated", [0.5, 2], steps=12, checkpoints=[2, 10]), tmp_path / "stack")
    return tmp_path / "stack"


def test_a_stack_that_is_read_on_demand_equals_the_whole_file(path):
    stack = SavedSAEs({("site", "gated"): path})["site", "gated"]
    assert list(stack[1].checkpoints) == [2, 10] and 3 not in stack[1].checkpoints
    actual, expected = sae.serialize_sae(stack)[0], sae.serialize_sae(sae.load(path))[0]
    assert_close(actual, expected, atol=0, rtol=0)


def test_checkpoints_are_read_on_demand_and_only_the_last_files_stay_in_memory(path):
    paths = {(str(index), "gated"): path.copy(path.with_name(str(index))) for index in range(9)}
    saes = SavedSAEs(paths)
    assert sae.load(path, checkpoints=False)[0].checkpoints == {}
    references = [weakref.ref(stack[0].checkpoints[2]) for stack in saes.values()]
    assert references[0]() is None and references[-1]() is not None

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import hooks
import run_all
from support import model
from support.errors import UsageError


@pytest.fixture
def gpt2(tiny):
    """`GPT2` around the tiny model."""
    wrapper = model.GPT2(run_all.Settings(device="cpu", precision="fp32"))
    wrapper.loaded = tiny, None
    return wrapper


TOKENS = torch.arange(30, 42).view(2, 6)  # none of them is in the probe


def ablate_mlp(tiny):
    tiny.transformer.h[0].mlp.c_proj.weight.data.zero_()


def ablate_late_position(tiny):
    tiny.transformer.wpe.weight.data[5] = 0


def replace_forward(tiny):
    tiny.transformer.h[0].mlp.forward = torch.zeros_like


def hook_one_token(tiny):
    tiny.transformer.wte.register_forward_hook(lambda _, ids, x: x * (ids[0] != 35)[..., None])


@pytest.mark.parametrize(
    "modify", [ablate_mlp, ablate_late_position, replace_forward, hook_one_token]
)
def test_a_model_that_is_modified_in_memory_has_its_own_cache_entries(gpt2, tmp_path, modify):
    def capture(directory):
        return gpt2.capture("test", TOKENS, {"a": ("z", 2, 0, 5)}, tmp_path / directory)["a"]

    clean = capture("cache")
    assert capture("cache").equal(clean) and len(list(tmp_path.glob("cache/*"))) == 1
    modify(gpt2.model)
    assert capture("cache").equal(capture("empty")) and not capture("cache").equal(clean)


def test_a_patch_that_is_listed_twice_runs_once(gpt2, tmp_path):
    a, ends, logits_of = torch.randn(2, 8), torch.tensor([5, 5]), torch.tensor([[1, 2], [3, 4]])
    first, second = [("z", 1, 0, ends)], [("z", 1, 1, ends)]
    patches = [(first, [a]), (first, [-a]), (first, [a.clone()]), (second, [a]), (first, [-a])]
    output = gpt2.run_patches(TOKENS, ends, patches, logits_of, tmp_path)
    assert_close(output, hooks.run_patches(gpt2.model, TOKENS, ends, patches, logits_of))
    [path] = tmp_path.iterdir()
    assert len(load_file(path)["output"]) == 3


def test_the_shortlist_gives_the_likeliest_tokens_their_exact_logits():
    torch.manual_seed(0)
    weight, state = 3 + torch.randn(500, 32), torch.randn(2, 100, 32)
    exact, actual = state @ (weight - weight.mean(0)).T, model.ShortlistHead(weight)(state)
    assert torch.equal(actual.topk(3).indices, exact.topk(3).indices)
    assert torch.allclose(actual.topk(3).values, exact.topk(3).values, atol=1e-4)
    assert torch.allclose(actual, exact, atol=0.2)


def test_another_model_is_rejected(tiny, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tiny")
    tiny.save_pretrained(tmp_path / "tiny")
    for name, cause in {"tiny": "not GPT-2 small: n_layer is 3", "absent": "--model DIR"}.items():
        with pytest.raises(SystemExit, match=cause):
            run_all.main(["--model", str(tmp_path / name), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_copy_of_gpt2_is_accepted_until_one_weight_changes(tmp_path):
    gpt2_small = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").half()
    gpt2_small.save_pretrained(tmp_path / "copy", max_shard_size="150MB")
    model.validate_gpt2_small(str(tmp_path / "copy"))
    gpt2_small.transformer.h[9].attn.c_proj.weight.data[0, 0] = 0
    gpt2_small.save_pretrained(tmp_path / "altered")
    with pytest.raises(UsageError, match="not GPT-2 small: its weights"):
        model.validate_gpt2_small(str(tmp_path / "altered"))

import doctest
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers
from torch.testing import assert_close

import hooks
import ioi_data

TOKENS = torch.randint(1, 4, (12, 7), generator=torch.Generator().manual_seed(0))  # 0 is padding
ROWS, LAST = torch.arange(12), torch.full((12,), 6)
VOCABULARY = torch.arange(50).expand(12, 50)
SIZES = dict(vocab_size=50, hidden_size=32, num_hidden_layers=3, num_attention_heads=4)
GROUPED = dict(intermediate_size=48, num_key_value_heads=2)
CONFIG_OPTIONS = {
    "gpt2": {},
    "llama": GROUPED | dict(head_dim=12),
    "qwen2": GROUPED | dict(use_sliding_window=True, sliding_window=3, max_window_layers=2),
    "qwen3": GROUPED | dict(head_dim=6),
}
assert_near = partial(assert_close, atol=1e-4, rtol=1e-4)


def build_model(model_type, **options):
    torch.manual_seed(0)
    special_ids = dict(bos_token_id=0, eos_token_id=0, pad_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **special_ids, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(params=CONFIG_OPTIONS)
def model(request):
    """A small random model of each family."""
    return build_model(request.param, **CONFIG_OPTIONS[request.param])


def make_site(kind, layer, positions):
    return kind, layer, None if kind in ("mlp", "resid") else 1, positions


def register_reference_hook(model, kind, layer, edit):
    """Call edit(view) on head 1's columns, or on all for mlp and resid, without using hooks.py."""
    if model.config.model_type == "gpt2":
        block, width = model.transformer.h[layer], 8
        modules = dict.fromkeys("qkv", block.attn.c_attn) | {"z": block.attn.c_proj}
        start = {"k": 32, "v": 64}.get(kind, 0) + width
    else:
        block = model.model.layers[layer]
        attn = block.self_attn
        modules = {"q": attn.q_proj, "k": attn.k_proj, "v": attn.v_proj, "z": attn.o_proj}
        start = width = attn.head_dim
    columns = slice(start, start + width) if kind in modules else slice(None)
    module = (modules | {"mlp": block.mlp, "resid": block})[kind]

    def hook(module, inputs, output=None):
        edit((inputs[0] if output is None else output)[:, :, columns])

    if kind == "z":
        return module.register_forward_pre_hook(hook)
    return module.register_forward_hook(hook)


def pad_left(tokens):
    """Replace row i's first i % 4 tokens with padding. Returns the tokens and the mask."""
    mask = (torch.arange(tokens.shape[1]) >= ROWS[:, None] % 4).long()
    return tokens * mask, mask


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def capture_all_positions(model, kind, layer, head):
    sites = [(kind, layer, head, torch.full((12,), t)) for t in range(7)]
    return hooks.capture(model, TOKENS, sites).transpose(0, 1)  # (prompt, position, d_head)


def test_capture_equals_a_plain_pass(tiny):
    inputs = tiny(TOKENS, output_hidden_states=True).hidden_states
    for layer, block in enumerate(tiny.transformer.h):
        qkv = block.attn.c_attn(block.ln_1(inputs[layer])).view(12, 7, 3, 4, 8)
        for i, kind in enumerate("qkv"):
            assert_close(
                capture_all_positions(tiny, kind, layer, 2), qkv[:, :, i, 2], atol=1e-4, rtol=1e-4
            )


def test_z_is_attention_over_the_same_heads_q_k_and_v(tiny):
    q, k, v, z = (capture_all_positions(tiny, kind, 1, 3) for kind in "qkvz")
    scores = (q @ k.mT / 8**0.5).masked_fill(torch.ones(7, 7).triu(1) > 0, -torch.inf)
    assert_close(scores.softmax(-1) @ v, z, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", "qkvz")
def test_patching_in_its_own_value_changes_nothing_and_another_changes_every_row(tiny, kind):
    sites, clean = [(kind, 1, 2, 1 + ROWS % 6)], tiny(TOKENS).logits[:, -1]
    original = hooks.capture(tiny, TOKENS, sites)
    with hooks.patching(tiny, sites, original):
        assert_close(tiny(TOKENS).logits[:, -1], clean, atol=1e-4, rtol=1e-4)
    with hooks.patching(tiny, sites, original + 3):
        assert ((tiny(TOKENS).logits[:, -1] - clean).abs().amax(1) > 1e-4).all()


def test_no_hook_outlives_an_exception(tiny):
    clean, sites = tiny(TOKENS).logits, [("z", 0, 0, LAST), ("k", 2, 1, LAST + 1)]
    with (
        pytest.raises(ValueError, match="position"),
        hooks.patching(tiny, sites, torch.ones(2, 12, 8)),
    ):
        tiny(TOKENS)
    with pytest.raises(IndexError), hooks.patching(tiny, sites[:1], torch.ones(1, 12, 8)):
        tiny(TOKENS + 100)
    assert count_hooks(tiny) == 0 and torch.equal(tiny(TOKENS).logits, clean)


def test_many_batches_come_back_in_the_callers_order(tiny):
    tokens, ends = torch.randint(1, 50, (900, 12)), torch.randint(12, (900,))
    sites = [("z", 1, 0, ends)]
    values = hooks.capture(tiny, tokens, sites)
    assert_close(
        values[:, -5:],
        hooks.capture(tiny, tokens[-5:], [("z", 1, 0, ends[-5:])]),
        atol=1e-4,
        rtol=0,
    )
    predicted = hooks.run_patches(tiny, tokens, ends, [(sites, values)])[0]
    assert torch.equal(predicted, tiny(tokens).logits[torch.arange(900), ends].argmax(1))


def test_padded_prompts_give_the_logits_they_give_alone(tiny):
    ends, vocabulary = 1 + ROWS % 6, torch.arange(50).expand(12, 50)
    batched = hooks.CleanRun(tiny, TOKENS, ends).logits([], torch.empty(0), vocabulary)
    alone = [tiny(row[None, : end + 1]).logits[0, -1] for row, end in zip(TOKENS, ends)]
    assert_close(batched, torch.stack(alone), atol=1e-4, rtol=1e-4)


def test_gradients_reach_patched_values(tiny):
    values = torch.randn(2, 12, 8, requires_grad=True)
    with hooks.patching(tiny, [("v", 0, 1, LAST - 2), ("z", 1, 1, LAST)], values):
        tiny(TOKENS).logits[:, -1, 0].sum().backward()
    assert (values.grad.norm(dim=-1) > 0).all()


def test_coordinates_keep_attention_scores_and_measure_the_residual_stream(tiny):
    q, k, z = (capture_all_positions(tiny, kind, 1, 2) for kind in "qkz")
    q_basis, k_basis, z_basis = (hooks.coordinates(tiny, kind, 1, 2)[1] for kind in "qkz")
    assert_close((q @ q_basis) @ (k @ k_basis).mT, q @ k.mT, atol=1e-3, rtol=0)
    output = z @ tiny.transformer.h[1].attn.c_proj.weight[16:24]
    assert_close((z @ z_basis).norm(dim=-1), (output - output.mean(-1, keepdim=True)).norm(dim=-1))


def test_the_fast_model_is_still_gpt2(tokenizer):
    prompts = ioi_data.sample(tokenizer, 2)  # bf16 is very slow on some CPUs
    ends, no_patch = prompts.positions["END"], ([], torch.empty(0))
    with torch.no_grad():
        reference = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
        plain = reference(prompts.tokens).logits[:, -1]
    for bf16, tolerance in (False, 1e-3), (True, 0.3):
        clean = hooks.CleanRun(hooks.load_gpt2(bf16=bf16)[0], prompts.tokens, ends)
        logits = clean.logits(*no_patch, plain.topk(50).indices)
        assert_close(
            logits.log_softmax(1), plain.topk(50).values.log_softmax(1), atol=tolerance, rtol=0
        )
        assert torch.equal(clean.predict(*no_patch), plain.argmax(1))


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        (("z", 3, 0, LAST), "layer 3 is out of range"),
        (("z", 0, -1, LAST), "head -1 is out of range"),
        (("o", 0, 0, LAST), "kind"),
        (("z", 0, 0, LAST + 1), "position is out of range"),
        (("z", 0, 0, -LAST), "counted from 0"),
        (("z", 0, 0, LAST[:5]), "12"),
        (("z", 0, 0, [6]), "12"),
        (("z", 0, 0, 2.5), "integers"),
        (("z", 0, 0, "END"), "integers"),
        (("z", 0, None, 6), "head None is out of range"),
        (("resid", 0, 0, 6), "head=None"),
        ("z9.6@END", r"such as \('z', 9, 6, 14\)"),
        (("z", 0, 0), "kind, layer, head, positions"),
    ],
)
def test_bad_sites_are_named(tiny, site, cause):
    with pytest.raises(ValueError, match=cause):
        hooks.capture(tiny, TOKENS, [site])
    with pytest.raises(ValueError, match=cause), hooks.recording(tiny, [site]):
        tiny(TOKENS)


def test_bad_values_are_named(tiny):
    sites = [("z", 0, 0, LAST)]
    for values, cause in [
        (torch.ones(12, 8), "site, prompt, width"),
        (torch.ones(1, 8), "site, prompt, width"),
        (torch.ones(1, 1, 8), r"\(1,\)|12, 8"),
        (torch.full((1, 12, 8), torch.nan), "finite"),
    ]:
        with pytest.raises(ValueError, match=cause), hooks.patching(tiny, sites, values):
            tiny(TOKENS)
        with pytest.raises(ValueError, match=cause):
            hooks.run_patches(tiny, TOKENS, LAST, [(sites, values)])


def test_read_head_agrees_with_capture(tiny):
    assert_close(hooks.read_head(tiny, TOKENS, 1, 2), capture_all_positions(tiny, "z", 1, 2))
    assert count_hooks(tiny) == 0


@pytest.mark.parametrize("prefix_length", [0, 3, 7])
def test_capture_is_right_in_and_after_a_shared_prefix(tiny, prefix_length):
    tokens = TOKENS.clone()
    tokens[:, :prefix_length] = 9
    sites = [(kind, 2, 1, ROWS % 7) for kind in "qkvz"]
    with hooks.recording(tiny, sites) as plain:
        tiny(tokens)
    assert_close(hooks.capture(tiny, tokens, sites), torch.stack(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", "qkvz")
@pytest.mark.parametrize("positions", [0, 6, 8, [3, 9] * 6])
def test_steering_while_generating_is_the_same_with_and_without_a_cache(tiny, kind, positions):
    def generate(**options):
        mask = torch.ones_like(TOKENS)
        options |= dict(min_new_tokens=5, max_new_tokens=5, pad_token_id=0, output_logits=True)
        output = tiny.generate(TOKENS, attention_mask=mask, return_dict_in_generate=True, **options)
        return torch.stack(output.logits)

    patched = {}
    for use_cache in True, False:
        with (
            hooks.recording(tiny, [("z", 2, 0, 9)]) as recorded,
            hooks.patching(tiny, [(kind, 1, 2, positions)], torch.full((1, 12, 8), 3.0)),
        ):
            patched[use_cache] = generate(use_cache=use_cache), recorded
    assert_close(patched[True], patched[False], atol=1e-4, rtol=1e-4)
    if (kind, positions) != ("q", 0):  # the first token has only itself to attend to
        assert not torch.allclose(patched[True][0], generate(), atol=1e-3)


def test_an_int_or_a_list_is_a_position_too(tiny):
    by_tensor, by_int, by_list = hooks.capture(
        tiny, TOKENS, [("k", 1, 0, p) for p in (LAST, 6, [6] * 12)]
    )
    assert torch.equal(by_tensor, by_int) and torch.equal(by_tensor, by_list)


def test_hooks_work_on_a_compiled_model_that_has_already_run(tiny):
    sites, values = [("z", 1, 1, 6)], torch.ones(1, 12, 8)
    with hooks.patching(tiny, sites, values):
        expected = tiny(TOKENS).logits
    compiled = torch.compile(tiny, backend="eager")
    clean = compiled(TOKENS).logits
    with hooks.patching(compiled, sites, values), hooks.recording(compiled, sites) as recorded:
        assert_close(compiled(TOKENS).logits, expected)
    assert_close(recorded[0], values[0])
    assert_close(compiled(TOKENS).logits, clean)


def test_a_with_that_no_pass_reaches_is_an_error(tiny):
    with pytest.raises(ValueError, match="no pass reached z1.1"):
        with hooks.recording(tiny, [("z", 1, 1, 6)]):
            pass


def test_a_site_cannot_be_patched_twice(tiny):
    site, values = ("v", 1, 1, ROWS % 7), torch.ones(2, 12, 8)
    with (
        pytest.raises(ValueError, match="twice"),
        hooks.patching(tiny, [site, ("v", 1, 1, 6)], values),
    ):
        tiny(TOKENS)
    with pytest.raises(ValueError, match="twice"):
        hooks.run_patches(tiny, TOKENS, LAST, [([site, site], values)])
    with pytest.raises(ValueError, match="twice"), hooks.patching(tiny, [site], values[:1]):
        with hooks.patching(tiny, [site], values[:1]):
            tiny(TOKENS)
    with hooks.patching(tiny, [("v", 1, 1, 5), ("v", 1, 1, 6)], values):  # two positions are fine
        tiny(TOKENS)


@pytest.mark.parametrize("kind", "kz")
def test_a_recording_outside_a_patch_sees_it_too(tiny, kind):
    sites, values = [(kind, 1, 1, 6)], torch.ones(1, 12, 8)
    with hooks.recording(tiny, sites) as recorded, hooks.patching(tiny, sites, values):
        tiny(TOKENS)
    assert torch.equal(recorded[0], values[0])


def test_load_gpt2_gives_the_checkpoints_own_model_or_refuses(tiny, tokenizer, tmp_path):
    tiny.config.activation_function = "relu"
    tiny.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    original = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)(TOKENS).logits
    assert_close(hooks.load_gpt2(tmp_path)[0](TOKENS).logits, original)

    tiny.config.n_layer = 4
    tiny.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks weights"):
        hooks.load_gpt2(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a GPT-2, but a llama"):
        hooks.load_gpt2(tmp_path)


def test_coordinates_do_not_depend_on_how_a_head_happens_to_be_written(tiny):
    """Mix a head's q and unmix its k, and likewise its v and W_O: the same model, and distances."""

    def measure_lengths():
        lengths = {}
        for kind in "qkvz":
            origin, basis = hooks.coordinates(tiny, kind, 1, 2)
            lengths[kind] = ((capture_all_positions(tiny, kind, 1, 2) - origin) @ basis).norm(
                dim=-1
            )
        return lengths

    before, logits = measure_lengths(), tiny(TOKENS).logits
    attn, mix = tiny.transformer.h[1].attn, torch.eye(8) + 0.3 * torch.randn(8, 8)
    for kind, matrix in {"q": mix, "k": mix.inverse().T, "v": mix}.items():
        columns = hooks.get_columns(tiny.config, kind, 2)
        attn.c_attn.weight[:, columns] = attn.c_attn.weight[:, columns] @ matrix
        attn.c_attn.bias[columns] = attn.c_attn.bias[columns] @ matrix
    attn.c_proj.weight[16:24] = mix.inverse() @ attn.c_proj.weight[16:24]
    assert_close(tiny(TOKENS).logits, logits, atol=1e-3, rtol=0)
    assert_close(measure_lengths(), before, atol=1e-3, rtol=1e-3)


def test_the_origin_is_what_v_holds_whatever_the_token(tiny):
    block = tiny.transformer.h[1]
    origin, _ = hooks.coordinates(tiny, "z", 1, 2)
    with_no_input = block.attn.c_attn(block.ln_1(torch.zeros(32)))
    assert_close(origin, with_no_input[hooks.get_columns(tiny.config, "v", 2)])
    assert origin.norm() > 0.1


def test_a_prompt_whose_position_was_missed_is_an_error(tiny):
    sites = [("z", 0, 1, [1, 5] * 6)]
    cached = tiny(TOKENS[:, :4]).cache
    with pytest.raises(ValueError, match="no pass reached"):
        with hooks.patching(tiny, sites, torch.zeros(1, 12, 8)):
            tiny(TOKENS[:, 4:], cached)
    with pytest.raises(ValueError, match="no pass reached"), hooks.recording(tiny, sites):
        tiny(TOKENS)
        tiny(TOKENS[:, :3])  # would leave half of the values from each pass


@pytest.mark.parametrize("kind", hooks.KINDS)
@pytest.mark.parametrize("layer", [0, 2])
def test_each_kind_matches_a_reference_hook_in_each_family(model, kind, layer):
    tokens, positions, seen = TOKENS.clone(), 3 + ROWS % 4, []
    tokens[:, :2] = 9  # a shared prefix
    sites = [make_site(kind, layer, positions)]
    with register_reference_hook(model, kind, layer, seen.append):
        model(tokens)
    captured = hooks.capture(model, tokens, sites)
    assert_near(captured[0], seen[0][ROWS, positions])

    values = torch.randn_like(captured)
    write = partial(torch.index_put_, indices=(ROWS, positions), values=values[0])
    with register_reference_hook(model, kind, layer, write):
        expected = model(tokens).logits
    assert not torch.allclose(expected, model(tokens).logits, atol=1e-3)
    with hooks.patching(model, sites, values):
        assert_near(model(tokens).logits, expected)
    [logits] = hooks.run_patches(model, tokens, 6, [(sites, values)], VOCABULARY)
    assert_near(logits, expected[:, 6])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_resumed_pass_equals_a_full_pass_for_random_patches(model, attention):
    model.set_attn_implementation(attention)
    rng, ends = random.Random(0), torch.randint(2, 7, (12,))
    clean = hooks.CleanRun(model, TOKENS, ends)
    for trial in range(12):
        kinds = rng.sample(hooks.KINDS, trial % 4)
        sites = [make_site(kind, rng.randrange(3), torch.randint(7, (12,))) for kind in kinds]
        values = [torch.randn_like(value) for value in hooks.capture(model, TOKENS, sites)]
        with hooks.patching(model, sites, values):
            expected = model(TOKENS).logits[ROWS, ends]
        assert_near(clean.logits(sites, values, VOCABULARY), expected)
        assert torch.equal(clean.predict(sites, values), expected.argmax(1))
    assert count_hooks(model) == 0


def test_capture_and_clean_run_skip_layers_and_tokens(tiny, monkeypatch):
    calls, block_class = [], type(tiny.transformer.h[0])
    forward = block_class.forward

    def log_call(block, x, *args, **kwargs):
        calls.append((block.attn.layer_idx, *x.shape[:2]))
        return forward(block, x, *args, **kwargs)

    tokens = TOKENS.clone()
    tokens[:, :3] = 9
    tiny(tokens, output_hidden_states=True)  # leaves hooks behind, which only read
    clean = hooks.CleanRun(tiny, tokens, 6)
    monkeypatch.setattr(block_class, "forward", log_call)
    values = hooks.capture(tiny, tokens, [("z", 1, 0, 5)])
    assert [call for call in calls if call[1] > 1] == [(0, 12, 3), (1, 12, 3)]
    calls.clear()
    clean.predict([("z", 1, 0, 5)], values)
    assert calls == [(1, 12, 2), (2, 12, 2)]


def test_a_family_is_refused_by_name_until_it_has_a_row(monkeypatch, tmp_path):
    model = build_model("phi3", **GROUPED)
    sites = [("v", 1, 1, 4)]
    with pytest.raises(ValueError, match="'phi3' is not in FAMILIES"):
        hooks.capture(model, TOKENS, sites)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'phi3' is not in FAMILIES"):
        hooks.load_model(tmp_path)

    qkv = "self_attn.qkv_proj"
    monkeypatch.setitem(hooks.FAMILIES, "phi3", hooks.LLAMA._replace(q=qkv, k=qkv, v=qkv))
    inputs = model(TOKENS, output_hidden_states=True).hidden_states[1]
    block = model.model.layers[1]
    expected = block.self_attn.qkv_proj(block.input_layernorm(inputs))[:, 4, -8:]
    assert_near(hooks.capture(model, TOKENS, sites)[0], expected)


def test_grouped_keys_have_fewer_heads_and_coordinates_need_gpt2():
    model = build_model("llama", **GROUPED)
    assert hooks.capture(model, TOKENS, [("q", 0, 3, 6)]).shape == (1, 12, 8)
    with pytest.raises(ValueError, match="has 2 k heads"):
        hooks.capture(model, TOKENS, [("k", 0, 2, 6)])
    with pytest.raises(ValueError, match="GPT-2's heads"):
        hooks.coordinates(model, "z", 0, 0)


def test_patching_the_residual_stream_of_smollm2_transfers_its_answer():
    model, tokenizer = hooks.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [f"The capital of {country} is" for country in ("France", "Italy")]
    tokens = tokenizer(texts, return_tensors="pt").input_ids
    sites = [("resid", 5, None, 3)]  # the country
    patches = [([], []), (sites, hooks.capture(model, tokens.flip(0), sites))]
    answers = torch.tensor(tokenizer.encode(" Paris Rome"))
    clean, patched = hooks.run_patches(model, tokens, 4, patches, answers)
    assert_close(clean, model(tokens).logits[:, -1, answers], atol=1e-3, rtol=0)
    assert clean.argmax(1).tolist() == [0, 1] and patched.argmax(1).tolist() == [1, 0]


def test_left_padding_with_a_mask_gives_the_values_of_unpadded_prompts(model):
    tokens, mask = pad_left(TOKENS)
    sites, shift = [("z", 1, 1, 5)], torch.randn(1)
    values = hooks.capture(model, tokens, sites, attention_mask=mask)
    all_positions = hooks.read_head(model, tokens, 1, 1, attention_mask=mask)
    patches = [(sites, values + shift)]
    [logits] = hooks.run_patches(model, tokens, 6, patches, VOCABULARY, attention_mask=mask)
    for row in range(4):
        unpadded, unpadded_sites = tokens[row : row + 1, row:], [("z", 1, 1, 5 - row)]
        expected = hooks.read_head(model, unpadded, 1, 1)[0]
        assert_near(values[0, row], expected[5 - row])
        assert_near(all_positions[row, row:], expected)
        with hooks.patching(model, unpadded_sites, values[:, row : row + 1] + shift):
            assert_near(logits[row], model(unpadded).logits[0, -1])


def test_left_padding_is_never_silently_wrong(tiny):
    tokens, mask = pad_left(TOKENS)
    sites = [("z", 1, 1, 6)]
    for padded in tokens, tokens[2:3], tokens[1:3]:
        for call in (
            partial(hooks.capture, tiny, padded, sites),
            partial(hooks.read_head, tiny, padded, 1, 1),
            partial(hooks.CleanRun, tiny, padded, 6),
            partial(hooks.run_patches, tiny, padded, 6, [([], [])]),
        ):
            with pytest.raises(ValueError, match="attention_mask"):
                call()
    with pytest.raises(ValueError, match="on padding"):
        hooks.capture(tiny, tokens, [("z", 1, 1, 2)], attention_mask=mask)
    with pytest.raises(ValueError, match="position_ids"), hooks.recording(tiny, sites):
        tiny(tokens, attention_mask=mask)
    with hooks.recording(tiny, sites) as values:
        tiny(tokens, attention_mask=mask, position_ids=hooks.get_position_ids(mask))
    assert_near(values[0], hooks.capture(tiny, tokens, sites, attention_mask=mask)[0])


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    "options", [dict(num_beams=2), dict(num_return_sequences=2, do_sample=True, top_k=1)]
)
def test_each_prompts_patch_reaches_all_of_its_rows_in_generate(model, options, use_cache):
    def generate(rows):
        positions = torch.tensor([4, 6, 7])[rows]
        with hooks.patching(model, [("resid", 1, None, positions)], values[:, rows]):
            tokens = TOKENS[:3][rows]
            return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)

    options = options | dict(min_new_tokens=3, max_new_tokens=3, use_cache=use_cache)
    values = 10 * torch.randn(1, 3, 32)
    expected = torch.cat([generate([row]) for row in range(3)])
    assert torch.equal(generate([0, 1, 2]), expected)


def test_a_patch_is_not_repeated_over_different_prompts(tiny):
    with pytest.raises(ValueError, match="12 prompts, but a site has 6"):
        with hooks.patching(tiny, [("z", 1, 1, 6)], torch.ones(1, 6, 8)):
            tiny(TOKENS)


def test_every_function_refuses_dropout(tiny):
    sites, values = [("z", 1, 1, 6)], torch.ones(1, 12, 8)
    clean = hooks.CleanRun(tiny, TOKENS, 6)
    tiny.train()
    for call in (
        partial(hooks.read_head, tiny, TOKENS, 1, 1),
        partial(hooks.capture, tiny, TOKENS, sites),
        partial(hooks.run_patches, tiny, TOKENS, 6, [(sites, values)]),
        partial(clean.predict, sites, values),
    ):
        with pytest.raises(ValueError, match="dropout"):
            call()
    for context in hooks.recording(tiny, sites), hooks.patching(tiny, sites, values):
        with pytest.raises(ValueError, match="dropout"), context:
            tiny(TOKENS)


@pytest.mark.parametrize("kind", hooks.KINDS)
@pytest.mark.parametrize(("model_type", "is_frozen"), [("gpt2", True), ("qwen3", False)])
def test_a_recorded_values_gradient_equals_that_of_a_patch_with_it(kind, model_type, is_frozen):
    model = build_model(model_type, **CONFIG_OPTIONS[model_type]).requires_grad_(not is_frozen)
    sites = [make_site(kind, layer, 3 + ROWS % 4) for layer in (0, 1)]
    with hooks.recording(model, sites, requires_grad=is_frozen) as values:
        model(TOKENS).logits[:, -1, 5].sum().backward()
    for site, value in zip(sites, values):
        leaf = value.detach().requires_grad_()
        with hooks.patching(model, [site], [leaf]):
            [expected] = torch.autograd.grad(model(TOKENS).logits[:, -1, 5].sum(), leaf)
        assert expected.abs().max() > 1e-3
        assert_near(value.grad, expected)
        logits = hooks.CleanRun(model, TOKENS, 6).logits([site], [leaf], VOCABULARY)
        assert_near(torch.autograd.grad(logits[:, 5].sum(), leaf)[0], expected)


def test_a_training_loop_inside_one_recording_keeps_only_the_last_graph(tiny):
    optimizer = torch.optim.SGD(tiny.requires_grad_().parameters(), lr=0.02)
    losses, references = [], []
    with hooks.recording(tiny, [("z", 1, 1, 6), ("resid", 1, None, ROWS % 7)]) as values:
        for _ in range(20):
            tiny(TOKENS)
            loss = sum(value.square().mean() for value in values)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            references.append(weakref.ref(values[0]))
    assert losses[-1] < losses[0] / 2
    assert [reference() is not None for reference in references] == [False] * 19 + [True]


def test_a_users_hook_stays_in_effect_in_every_function(model):
    tokens = TOKENS.clone()
    tokens[:, :3] = 9
    sites, earlier_run = [("z", 2, 1, 6)], hooks.CleanRun(model, tokens, 6)
    unhooked = hooks.capture(model, tokens, sites)
    # This hook depends on the position, and is in a layer and at a token before the site.
    with register_reference_hook(model, "resid", 0, lambda view: view[:, 4].neg_()):
        with hooks.recording(model, sites) as expected_values:
            model(tokens)
        assert not torch.allclose(expected_values[0], unhooked[0], atol=1e-3)
        assert_near(hooks.capture(model, tokens, sites)[0], expected_values[0])
        assert_near(hooks.read_head(model, tokens, 2, 1)[:, 6], expected_values[0])
        with hooks.patching(model, sites, unhooked):
            expected = model(tokens).logits[:, 6]
        assert_near(
            hooks.run_patches(model, tokens, 6, [(sites, unhooked)], VOCABULARY)[0], expected
        )
        assert_near(earlier_run.logits(sites, unhooked, VOCABULARY), expected)
        hooked_run = hooks.CleanRun(model, tokens, 6)
    assert_near(hooked_run.logits([], [], VOCABULARY), model(tokens).logits[:, 6])


def test_a_users_hook_receives_the_original_module_and_may_be_on_lm_head(tiny):
    modules, mlp = [], tiny.transformer.h[2].mlp
    mlp.register_forward_hook(lambda module, inputs, output: modules.append(module))
    tiny.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    [logits] = hooks.run_patches(tiny, TOKENS, 6, [([], [])], VOCABULARY)
    assert modules == [mlp]
    assert_near(logits, tiny(TOKENS).logits[:, 6])
    tiny.register_forward_hook(lambda module, inputs, output: None)
    with pytest.raises(ValueError, match="top-level"):
        hooks.CleanRun(tiny, TOKENS, 6)


def test_an_enclosing_patch_applies_to_more_prompts_than_one_batch(tiny):
    tokens, early, late = torch.randint(1, 50, (400, 12)), [("z", 0, 0, 5)], [("q", 2, 0, 11)]
    values = torch.randn(1, 400, 8)
    with hooks.patching(tiny, early, values):
        with hooks.recording(tiny, late) as expected:
            logits = tiny(tokens).logits[:, -1]
        assert_near(hooks.capture(tiny, tokens, late)[0], expected[0])
        assert_near(hooks.run_patches(tiny, tokens, 11, [([], [])], VOCABULARY[0])[0], logits)
        with pytest.raises(ValueError, match="twice"):
            hooks.run_patches(tiny, tokens, 11, [(early, values)])


def test_threads_and_pickled_results_equal_a_serial_run(tiny):
    tokens, sites, counts = torch.randint(1, 50, (400, 12)), [("v", 1, 0, 8)], []
    values = hooks.capture(tiny, tokens, sites)
    patches = [(sites, values * scale) for scale in range(8)]
    expected = hooks.run_patches(tiny, tokens, 11, patches, VOCABULARY[0])
    with ThreadPoolExecutor(4) as pool:

        def parallel_map(function, jobs):
            return pickle.loads(pickle.dumps(list(pool.map(function, jobs))))

        assert_near(hooks.capture(tiny, tokens, sites, counts.append, parallel_map), values)
        logits = hooks.run_patches(tiny, tokens, 11, patches, VOCABULARY[0], map=parallel_map)
    assert_near(logits, expected)
    assert sum(counts) == 400 and len(counts) > 1 and count_hooks(tiny) == 0


def test_capture_works_under_doctest_where_a_hook_has_no_module_name(tiny):
    text = """
    >>> handle = model.transformer.h[0].mlp.register_forward_hook(lambda m, i, output: 0 * output)
    >>> hooks.capture(model, tokens, [("mlp", 0, None, 6)]).abs().sum().item()
    0.0
    """
    names = {"hooks": hooks, "model": tiny, "tokens": TOKENS}
    test = doctest.DocTestParser().get_doctest(text, names, "capture", None, 0)
    assert tuple(doctest.DocTestRunner(verbose=False).run(test)) == (0, 2)

"""Read and overwrite the activations of a HuggingFace language model, with PyTorch forward hooks.

A hook is a function that PyTorch calls whenever a module runs. `read_head` shows the idea, and
`recording` and `patching` apply it to any list of sites:

    sites = [("z", 9, 6, 14)]  # the output of layer 9, head 6, at token 14
    with recording(model, sites) as values:
        model(other_tokens)
    with patching(model, sites, values):
        logits = model(tokens).logits

That is activation patching. A site is (kind, layer, head, positions). The kinds are a head's query,
key, value and output ("q", "k", "v", "z") and, with head=None, the MLP's output ("mlp") and the
block's ("resid"). A site has one position in each prompt: 14 is for all prompts, and [14, 12] for
the first and the second. `capture` and `run_patches` are batching loops around the two.

Tokens are (prompt, position), and positions count any padding. Padding on the right needs no mask,
since no real token attends to it. Padding on the left needs an `attention_mask`.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
lazy import transformers

type Model = transformers.PreTrainedModel
type GPT2 = transformers.GPT2LMHeadModel
type Positions = int | Sequence[int] | Tensor  # one for all prompts, or one for each
type Site = tuple[str, int, int | None, Positions]  # kind, layer, head, positions
type Values = Tensor | Sequence[Tensor]  # for each site, (prompt, width)


class Family(NamedTuple):
    """Module paths: of the blocks within `model.base_model`, and of the rest within a block."""

    blocks: str
    q: str  # q, k and v are outputs. A module that computes all three outputs [q | k | v].
    k: str
    v: str
    z: str  # z is this module's input
    mlp: str = "mlp"
    resid: str = ""  # the block itself


KINDS = Family._fields[1:]
LLAMA = Family("layers", *(f"self_attn.{name}_proj" for name in "qkvo"))
FAMILIES = {  # by config.model_type
    "gpt2": Family("h", "attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj"),
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
}


def get_family(config: transformers.PreTrainedConfig) -> Family:
    if config.model_type not in FAMILIES:
        raise ValueError(f"model type {config.model_type!r} is not in FAMILIES: {list(FAMILIES)}")
    return FAMILIES[config.model_type]


def get_blocks(model: Model) -> Any:
    return model.base_model.get_submodule(get_family(model.config).blocks)


# ---- Hooks ----


def read_head(
    model: Model, tokens: Tensor, layer: int, head: int, attention_mask: Tensor | None = None
) -> Tensor:
    """One head's output at every token, (prompt, position, d_head)."""
    mask = validate_inputs(model, tokens, attention_mask)
    point = HookPoint(model, ("z", layer, head, 0))
    outputs = []

    def hook(module: nn.Module, inputs: tuple[Tensor]) -> None:
        all_heads = inputs[0]  # (prompt, position, head * d_head)
        outputs.append(all_heads[:, :, point.columns])

    with point.module.register_forward_pre_hook(hook):  # removed on exit, even by an exception
        run_forward(model, tokens, mask)
    return outputs[0]


class HookPoint:
    """A site, resolved to a module and to columns of that module's input (z) or output."""

    def __init__(self, model: Model, site: Site) -> None:
        if not isinstance(site, tuple | list) or len(site) != 4 or site[0] not in KINDS:
            raise ValueError(
                "a site is (kind, layer, head, positions), such as ('z', 9, 6, 14) or "
                f"('resid', 8, None, 14), with a kind in {KINDS}; got {site!r}"
            )
        self.kind, self.layer, self.head, positions = site
        blocks = get_blocks(model)
        if self.layer not in range(len(blocks)):
            raise ValueError(f"layer {self.layer!r} is out of range: the model has {len(blocks)}")
        self.module = blocks[self.layer].get_submodule(getattr(get_family(model.config), self.kind))
        self.columns = get_columns(model.config, self.kind, self.head)
        self.width = self.columns.stop - self.columns.start
        self.positions = parse_positions(positions)
        self.name = f"{self.kind}{self.layer}" + ("" if self.head is None else f".{self.head}")


def get_columns(config: transformers.PreTrainedConfig, kind: str, head: int | None) -> slice:
    if kind in ("mlp", "resid"):
        if head is not None:
            raise ValueError(f"a site of kind {kind!r} takes head=None, not {head!r}")
        return slice(0, config.hidden_size)
    query_count = config.num_attention_heads
    key_count = getattr(config, "num_key_value_heads", query_count)  # query heads may share a key
    d_head = getattr(config, "head_dim", None) or config.hidden_size // query_count
    head_count = key_count if kind in ("k", "v") else query_count
    if head is None or head not in range(head_count):
        raise ValueError(f"head {head!r} is out of range: a layer has {head_count} {kind} heads")
    family = get_family(config)
    if family.q == family.v:  # one module outputs [q | k | v]
        head = head + {"k": query_count, "v": query_count + key_count}.get(kind, 0)
    return slice(head * d_head, (head + 1) * d_head)


def parse_positions(positions: Positions, prompt_count: int | None = None) -> Tensor:
    """A CPU tensor: (prompt,) given `prompt_count`, and otherwise () or (prompt,)."""
    parsed = None if isinstance(positions, str | slice | None) else torch.as_tensor(positions).cpu()
    if parsed is None or parsed.dtype not in (torch.int32, torch.int64) or parsed.min() < 0:
        raise ValueError(f"positions must be integers, counted from 0; got {positions!r}")
    if parsed.ndim > 1 or parsed.ndim == 1 and prompt_count not in (None, len(parsed)):
        raise ValueError(f"positions must be () or ({prompt_count or 'prompt'},): {parsed.shape}")
    return parsed.long() if prompt_count is None else parsed.long().expand(prompt_count)


def repeat_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Repeat each prompt's row, as `generate` does for beams and samples."""
    return tensor.repeat_interleave(row_count // len(tensor), dim=0)


class HookSet:
    """In every pass, calls callback(i, tensor, index), where tensor[index] is points[i]'s value."""

    def __init__(self, model: Model, points: Sequence[HookPoint], callback: Callable) -> None:
        self.model, self.points, self.callback = model, points, callback
        self.start = 0  # the pass's first position; earlier tokens are in a key-value cache
        self.row_count = 0
        self.visited_masks: dict[int, Tensor] = {}  # by point, (row,)

    @contextmanager
    def register_hooks(self, prepend: bool) -> Iterator[None]:
        """With `prepend`, these hooks run before the module's other hooks."""
        visit = self.visit_points
        with ExitStack() as stack:
            register = self.model.base_model.register_forward_pre_hook
            stack.enter_context(register(self.begin_pass, with_kwargs=True))
            for module, kind in {point.module: point.kind for point in self.points}.items():
                if kind == "z":
                    stack.enter_context(module.register_forward_pre_hook(visit, prepend=prepend))
                else:
                    stack.enter_context(module.register_forward_hook(visit, prepend=prepend))
            if threading.current_thread() is threading.main_thread():  # this switch is global
                stack.enter_context(torch.compiler.set_stance("force_eager"))  # runs new hooks
            yield
        for i, point in enumerate(self.points):
            if i not in self.visited_masks or not self.visited_masks[i].all():
                raise ValueError(
                    f"no pass reached {point.name} in every prompt: none ran, or its position is "
                    "out of range, was cached already, or is generate's last token (never run)"
                )

    def begin_pass(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        require_eval_mode(self.model)
        mask = kwargs.get("attention_mask")
        if mask is not None and kwargs.get("position_ids") is None and hasattr(module, "wpe"):
            if mask.ndim == 2 and not mask[:, 0].all():  # GPT-2 would count the padding
                raise ValueError("left padding needs position_ids=get_position_ids(attention_mask)")
        caches = [arg for arg in (*args, *kwargs.values()) if hasattr(arg, "get_seq_length")]
        self.start = int(caches[0].get_seq_length()) if caches else 0
        candidates = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        inputs = next(tensor for tensor in candidates if tensor is not None)
        if self.start == 0 or len(inputs) != self.row_count:  # a new sequence
            self.visited_masks = {}
        if len(inputs) != self.row_count:  # it must hold the prompts, or adjacent copies of them
            for count in {len(point.positions) for point in self.points if point.positions.ndim}:
                originals = inputs[:: max(1, len(inputs) // count)]
                if len(inputs) % count or not inputs.equal(repeat_rows(originals, len(inputs))):
                    raise ValueError(f"the pass has {len(inputs)} prompts, but a site has {count}")
        self.row_count = len(inputs)

    def visit_points(self, module: nn.Module, inputs: tuple, output: Any = None) -> Tensor:
        tensor = (inputs[0] if output is None else output).clone()  # autograd needs the original
        for i, point in enumerate(self.points):
            if point.module is module:
                positions = repeat_rows(point.positions.reshape(-1), len(tensor)) - self.start
                is_inside = (positions >= 0) & (positions < tensor.shape[1])
                self.visited_masks[i] = is_inside | self.visited_masks.get(i, False)
                index = torch.stack([torch.arange(len(tensor)), positions])[:, is_inside]
                rows, positions = index.to(tensor.device, non_blocking=True)
                self.callback(i, tensor, (rows, positions, point.columns))
        return tensor  # what a hook returns replaces what it was given


@contextmanager
def recording(
    model: Model, sites: Sequence[Site], requires_grad: bool = False
) -> Iterator[list[Tensor]]:
    """A pass inside this `with` fills the list with each site's value, (prompt, width).

    Of several passes, the last one counts. Beam search reorders its rows, so record its result.
    A backward pass fills each value's `.grad`; with frozen weights, that needs `requires_grad`.
    """
    values = [torch.empty(0)] * len(sites)

    def read(i: int, tensor: Tensor, index: tuple) -> None:
        rows, value = index[0], tensor[index]
        if len(rows) == 0:
            return
        if len(rows) < len(tensor):  # the other rows' positions are in other passes
            if len(values[i]) != len(tensor):
                values[i] = value.new_full((len(tensor), value.shape[1]), torch.nan)
            value = values[i].detach().index_put((rows,), value)
        if torch.is_grad_enabled() and (requires_grad or value.requires_grad):
            value.requires_grad_().retain_grad()
            tensor[index] = value[rows]  # the same numbers, but now the output depends on `value`
        values[i] = value

    points = [HookPoint(model, site) for site in sites]
    with HookSet(model, points, read).register_hooks(prepend=False):
        yield values


_patched_points: set[HookPoint] = set()  # of every `with patching` that is open


@contextmanager
def patching(model: Model, sites: Sequence[Site], values: Values) -> Iterator[None]:
    """Inside this `with`, a pass finds values[i] at sites[i]. Gradients reach `values`."""
    points = [HookPoint(model, site) for site in sites]
    validate_patch(points, values, len(values[0]) if len(values) and values[0].ndim else 1)
    if points and not torch.cat(list(values), dim=1).isfinite().all():
        raise ValueError("values must be finite, but contain NaN or infinity")

    def write(i: int, tensor: Tensor, index: tuple) -> None:
        value = values[i].to(tensor, non_blocking=not tensor.is_cpu)
        tensor[index] = repeat_rows(value, len(tensor))[index[0]]

    _patched_points.update(points)
    try:
        with HookSet(model, points, write).register_hooks(prepend=True):  # a recording sees it
            yield
    finally:
        _patched_points.difference_update(points)


def validate_patch(points: Sequence[HookPoint], values: Values, prompt_count: int) -> None:
    """Also expands each point's positions to (prompt,)."""
    shapes = [tuple(value.shape) for value in values]
    expected = [(prompt_count, point.width) for point in points]
    if shapes != expected:
        raise ValueError(f"values must be (site, prompt, width): expected {expected}, got {shapes}")
    for i, point in enumerate(points):
        point.positions = parse_positions(point.positions, prompt_count)
        for other in [*_patched_points, *points[:i]]:
            if other.module is point.module and other.columns == point.columns:
                if (point.positions == other.positions).any():
                    raise ValueError(f"{point.name} is patched twice at one position")


# ---- The model ----


def load_model(
    name: str, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Any, Any]:
    """A model of any family in FAMILIES, frozen and without dropout, and its tokenizer."""
    config = transformers.AutoConfig.from_pretrained(name)
    get_family(config)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"  # the same function, in one kernel
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    model, report = loaded
    if report["missing_keys"]:  # transformers would leave these weights random
        raise ValueError(f"{name} lacks weights, such as {min(report['missing_keys'])}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return model.to(device).eval().requires_grad_(False), tokenizer


def load_gpt2(
    name: str = "openai-community/gpt2", device: str = "cpu", bf16: bool = False
) -> tuple[GPT2, Any]:
    """With `bf16`, the blocks' matrix products are in bf16. The residual stream stays in fp32."""
    model_type = transformers.AutoConfig.from_pretrained(name).model_type
    if model_type != "gpt2":
        raise ValueError(f"{name} is not a GPT-2, but a {model_type}: use load_model")
    model, tokenizer = load_model(name, device)
    if bf16:
        for block in model.transformer.h:
            if model.config.activation_function == "gelu_pytorch_tanh":
                block.mlp.act = nn.GELU()  # faster, and within 0.0005: less than bf16's rounding
            for linear in (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj):
                linear.bfloat16().register_forward_pre_hook(cast_input_to_bf16)
    return model, tokenizer


def cast_input_to_bf16(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].bfloat16()


def get_position_ids(attention_mask: Tensor) -> Tensor:
    """Each token's position without the padding. By default, transformers counts the padding."""
    return (attention_mask.long().cumsum(1) - 1).clamp(min=0)


def run_forward(model: Model, tokens: Tensor, mask: Tensor, cache: Any = None) -> Tensor:
    """Run the tokens that `cache` lacks. Returns the final states (prompt, position, d_model)."""
    decoder, start = model.base_model, 0 if cache is None else cache.get_seq_length()
    mask = mask[:, : tokens.shape[1]].to(model.device)
    options = {"attention_mask": mask, "position_ids": get_position_ids(mask)[:, start:]}
    parameters = inspect.signature(decoder.forward).parameters  # a wrong keyword would be ignored
    options["cache" if "cache" in parameters else "past_key_values"] = cache
    return decoder(tokens[:, start:].to(model.device), use_cache=cache is not None, **options)[0]


def require_eval_mode(model: Model) -> None:
    if any(block.training for block in get_blocks(model)):
        raise ValueError("the model is in training mode, so dropout is on: call model.eval()")


def validate_inputs(model: Model, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Returns the attention mask on the CPU: by default, all ones."""
    require_eval_mode(model)
    config, max_length = model.config, model.config.max_position_embeddings
    if tokens.ndim != 2 or not tokens.numel() or tokens.shape[1] > max_length:
        raise ValueError(f"tokens must be (prompt, position <= {max_length}), not {tokens.shape}")
    if attention_mask is not None:
        if attention_mask.shape != tokens.shape:
            raise ValueError(f"attention_mask must have the shape of tokens, {tokens.shape}")
        return attention_mask.cpu()
    # Tokenizers pad with a special token. Only a BOS that starts every prompt is not padding.
    start = int(tokens[:, 0].unique().tolist() == [config.bos_token_id])
    first_tokens = tokens[:, start : start + 1].cpu()
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        ids = getattr(config, name, None)
        if ids is not None and torch.isin(first_tokens, torch.tensor(ids)).any():
            raise ValueError(f"token {ids} looks like left padding: pass an attention_mask")
    return torch.ones(tokens.shape, dtype=torch.long)


# ---- Coordinates. Skip these unless you want to measure distances between a head's vectors. ----


def coordinates(model: GPT2, kind: str, layer: int, head: int | None) -> tuple[Tensor, Tensor]:
    """An origin (d_head,) and a basis (d_head, d_head), to measure (a - origin) @ basis in.

    Why: stretch one coordinate of a head's v tenfold, shrink the matching row of the next matrix
    tenfold, and the model computes what it did before. So distances between raw vectors are an
    accident of training, and so is any squared error. These coordinates measure a vector by what
    it does instead. They match TransformerLens's refactored weights, as used by Makelov (2024).
    """
    if model.config.model_type != "gpt2" or kind not in ("q", "k", "v", "z"):
        raise ValueError(f"coordinates are for GPT-2's heads: got {model.config.model_type} {kind}")
    if kind in ("v", "z"):
        # These matter through what they write to the residual stream, z @ W_O. Its squared
        # length is z W_O W_Oᵀ zᵀ, so any basis with basis basisᵀ = W_O W_Oᵀ measures that.
        z: Any = HookPoint(model, ("z", layer, head, 0))
        W_O = z.module.weight[z.columns].cpu().double()  # (d_head, d_model)
        W_O = W_O - W_O.mean(1, keepdim=True)  # every layer norm ignores the mean
        value_bias = fold_layer_norm(model, "v", layer, head)[-1]  # every v, and so z, includes it
        basis = torch.linalg.cholesky(W_O @ W_O.T)
        return value_bias.float().to(model.device), basis.float().to(model.device)

    # These matter through the attention score q · k, which the matrix W_Q W_Kᵀ decides. Take its
    # singular value decomposition, and give q and k the square root of each singular value.
    # That keeps q · k. The QR factors R stand in for the tall matrices W, being small and square.
    R_q = torch.linalg.qr(fold_layer_norm(model, "q", layer, head)).R  # (d_head, d_head)
    R_k = torch.linalg.qr(fold_layer_norm(model, "k", layer, head)).R
    U, sigma, V_transposed = torch.linalg.svd(R_q @ R_k.T)
    if kind == "q":
        basis = R_q.inverse() @ U * sigma.sqrt()
    else:
        basis = R_k.inverse() @ V_transposed.T * sigma.sqrt()
    return torch.zeros(len(basis), device=model.device), basis.float().to(model.device)


def fold_layer_norm(model: GPT2, kind: str, layer: int, head: int | None) -> Tensor:
    """The weights that make q, k or v, with ln_1's gain and bias folded in: (d_model + 1, d_head).

    The last row is the bias. The result is in float64 on the CPU, since not every GPU has float64.
    """
    columns = HookPoint(model, (kind, layer, head, 0)).columns
    block = get_blocks(model)[layer]
    W = block.attn.c_attn.weight[:, columns].cpu().double()  # (d_model, d_head)
    bias = block.attn.c_attn.bias[columns].cpu().double() + block.ln_1.bias.cpu().double() @ W
    W = block.ln_1.weight.cpu()[:, None] * W
    W = W - W.mean(0)  # a layer norm's output has mean 0, so this changes nothing that it makes
    return torch.cat([W, bias[None]])


# ---- Many prompts ----
# A token affects later tokens only through its keys and values. With those in a *key-value cache*,
# a pass can start in the middle of a prompt: `capture` runs a prefix that prompts share only once,
# and `CleanRun` starts each patched pass at the patch. A user's hook may depend on the position,
# so a model that has one always runs every token through every layer.


def list_hook_tables(model: Model) -> list[dict]:
    """The dicts in which PyTorch keeps the model's forward hooks. It has no public accessor."""
    if model is not model.base_model and (model._forward_hooks or model._forward_pre_hooks):
        raise ValueError("a hook on the top-level module would not run: hook base_model or lm_head")
    tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    for module in model.modules():
        tables += [module._forward_hooks, module._forward_pre_hooks]
    return tables


def has_user_hooks(tables: list[dict]) -> bool:
    """transformers leaves hooks behind after output_hidden_states=True. Those only read."""
    for table in filter(None, tables):
        for hook in table.values():
            origin = getattr(hook, "__module__", None) or ""
            if hook is not cast_input_to_bf16 and not origin.startswith("transformers."):
                return True
    return False


def copy_modules(module: Any) -> Any:
    """A copy with the same weights and hooks, to which one thread can add hooks of its own."""
    clone = copy.copy(module)
    clone._modules = {name: copy_modules(child) for name, child in module._modules.items()}
    clone._forward_pre_hooks_with_kwargs = module._forward_pre_hooks_with_kwargs.copy()
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        table = vars(clone)[name] = getattr(module, name).copy()
        for key, hook in table.items():  # existing hooks still receive the original module
            table[key] = lambda _, *args, hook=hook: hook(module, *args)
    return clone


def split_batches(model: Model, prompts: Tensor, length: int, token_count: int) -> list[Tensor]:
    """Split prompt indices into batches of about `token_count` tokens, or of more on a GPU."""
    if model.device.type != "cpu":  # 1 GiB of block inputs in fp32: 29,000 tokens of GPT-2 small
        token_count = 2**28 // (model.config.num_hidden_layers * model.config.hidden_size)
    for hook in model.base_model._forward_pre_hooks.values():
        if isinstance(getattr(hook, "__self__", None), HookSet):
            token_count = len(prompts) * length  # an open `patching` has values for all prompts
    return [batch.sort().values for batch in prompts.split(max(1, token_count // length))]


def validate_positions(positions: Positions, mask: Tensor) -> Tensor:
    """Returns the positions as (prompt,). Each must be that of a real token."""
    parsed = parse_positions(positions, len(mask))
    if parsed.max() >= mask.shape[1] or not mask.gather(1, parsed[:, None]).all():
        raise ValueError(f"a position is out of range or on padding, in {mask.shape[1]} tokens")
    return parsed


def resolve_sites(model: Model, sites: Sequence[Site], mask: Tensor) -> list[HookPoint]:
    points = [HookPoint(model, site) for site in sites]
    for point in points:
        point.positions = validate_positions(point.positions, mask)
    return points


def select_prompts(points: Sequence[HookPoint], prompts: Tensor | slice) -> list[Site]:
    return [(point.kind, point.layer, point.head, point.positions[prompts]) for point in points]


class StopForward(Exception):
    """Raised by a hook, to end a pass whose remaining modules are not needed."""


def stop_forward(*hook_arguments: Any) -> None:
    raise StopForward


def capture(
    model: Model,
    tokens: Tensor,
    sites: Sequence[Site],
    progress: Callable[[int], Any] | None = None,
    map: Callable = map,
    attention_mask: Tensor | None = None,
) -> Any:
    """The values (site, prompt, width), in fp32 on the CPU; a list if the sites' widths differ.

    `progress` receives the prompt count of each finished batch. `map` may be a thread pool's.
    """
    mask, tokens = validate_inputs(model, tokens, attention_mask), tokens.cpu()
    points = resolve_sites(model, sites, mask)
    if not points:
        return torch.empty(0, len(tokens), 0)
    is_hooked = has_user_hooks(list_hook_tables(model))
    last_site = max(sites, key=lambda site: (site[1], KINDS.index(site[0])))

    @torch.no_grad()
    def capture_batch(prompts: Tensor) -> Tensor:
        decoder, cache = copy_modules(model.base_model), transformers.DynamicCache()
        batch, batch_mask = tokens[prompts], mask[prompts]
        if not is_hooked:
            positions = torch.stack([point.positions[prompts] for point in points])
            batch = batch[:, : int(positions.max()) + 1]
            is_shared = (batch == batch[0]).all(0) & batch_mask[:, : batch.shape[1]].bool().all(0)
            if prefix_length := int(is_shared[: positions.min()].cumprod(0).sum()):
                run_forward(decoder, batch[:1, :prefix_length], batch_mask[:1], cache)
                cache.batch_repeat_interleave(len(prompts))
        with recording(decoder, select_prompts(points, prompts)) as values, suppress(StopForward):
            if not is_hooked:
                HookPoint(decoder, last_site).module.register_forward_hook(stop_forward)
            run_forward(decoder, batch, batch_mask, cache)
        if progress:
            progress(len(prompts))
        return torch.cat(values, dim=1).float().cpu()

    _, ranks = tokens.unique(dim=0, return_inverse=True)  # sorted prompts share longer prefixes
    batches = split_batches(model, ranks.argsort(stable=True), tokens.shape[1], token_count=1024)
    widths = [point.width for point in points]
    all_values = torch.cat(list(map(capture_batch, batches)))[torch.cat(batches).argsort()]
    by_site = all_values.split(widths, dim=1)
    return torch.stack(by_site) if len(set(widths)) == 1 else list(by_site)


class CleanRun:
    """One unpatched pass, stored so that any number of patched passes can start from it.

    A patch cannot change earlier layers or earlier tokens, so those are not computed again.
    `ends` holds the position that predicts the next token.
    """

    @torch.no_grad()
    def __init__(
        self, model: Model, tokens: Tensor, ends: Positions, attention_mask: Tensor | None = None
    ) -> None:
        self.mask = validate_inputs(model, tokens, attention_mask)
        self.model, self.tokens = model, tokens.to(model.device)
        self.ends = validate_positions(ends, self.mask)
        self.hook_tables = list_hook_tables(model)
        self.decoders: dict[int, Any] = {}  # a copy for each thread
        self.block_inputs: list[Tensor] = []  # for each layer, (prompt, position, d_model)
        self.cache: Any = transformers.DynamicCache()
        if not has_user_hooks(self.hook_tables):
            decoder, inputs = copy_modules(model.base_model), self.block_inputs
            for block in get_blocks(decoder):
                block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
            run_forward(decoder, self.tokens, self.mask, self.cache)

    @torch.no_grad()
    def predict(self, sites: Sequence[Site], values: Values) -> Tensor:
        """The most likely next token under the patch, (prompt,)."""
        return self.model.get_submodule("lm_head")(self.final_state(sites, values)).argmax(1)

    def logits(self, sites: Sequence[Site], values: Values, of: Tensor) -> Tensor:
        """The logits of just the tokens `of` (prompt, token) under the patch."""
        if of.ndim != 2 or len(of) != len(self.tokens):
            raise ValueError(f"`of` must be ({len(self.tokens)}, token), not {tuple(of.shape)}")
        lm_head: Any = self.model.lm_head
        state = self.final_state(sites, values)
        if getattr(lm_head, "bias", None) is not None or has_user_hooks(self.hook_tables):
            return lm_head(state).gather(1, of.to(state.device))
        W_U = lm_head.weight.detach()[of]  # (prompt, token, d_model)
        return (W_U @ state[:, :, None])[:, :, 0]

    def final_state(self, sites: Sequence[Site], values: Values) -> Tensor:
        """What the unembedding reads at `ends`, (prompt, d_model). Gradients reach `values`."""
        require_eval_mode(self.model)
        points = resolve_sites(self.model, sites, self.mask)
        validate_patch(points, values, len(self.tokens))
        if not self.block_inputs or has_user_hooks(self.hook_tables):
            decoder = copy_modules(self.model.base_model)
            with patching(decoder, sites, values):
                states = run_forward(decoder, self.tokens, self.mask)
            return states[torch.arange(len(states)), self.ends]
        starts = torch.stack([self.ends, *(point.positions for point in points)]).amin(0)
        if starts.min() == starts.max() or not self.tokens.is_cpu:  # a GPU prefers one large pass
            return self.resume_pass(slice(None), points, values)
        groups = [torch.where(starts == start)[0] for start in starts.unique()]
        states = torch.cat([self.resume_pass(prompts, points, values) for prompts in groups])
        return states[torch.cat(groups).argsort()]

    def resume_pass(self, prompts: Tensor | slice, points: list, values: Values) -> Tensor:
        """`final_state` for some prompts, computed from the patch's first layer and token on."""
        if threading.get_ident() not in self.decoders:
            self.decoders[threading.get_ident()] = copy_modules(self.model.base_model)
        decoder = self.decoders[threading.get_ident()]
        blocks = list(get_blocks(decoder))
        first_layer = min((point.layer for point in points), default=len(blocks) - 1)
        positions = torch.stack([self.ends, *(point.positions for point in points)])[:, prompts]
        start, stop = int(positions.min()), int(positions.max()) + 1
        block_input = self.block_inputs[first_layer][prompts, start:stop]
        rows = torch.arange(len(block_input), device=block_input.device)
        ends = (self.ends[prompts] - start).to(block_input.device)

        cache = copy.copy(self.cache)  # a view of the first `start` tokens: passes append to it
        cache.layers = [copy.copy(entry) for entry in cache.layers]
        for entry in {cache.layers[0], *cache.layers[first_layer:]}:  # layer 0 gives the length
            entry.keys = entry.keys[prompts, :, :start]
            entry.values = entry.values[prompts, :, :start]

        with ExitStack() as stack:
            for block in blocks[:first_layer]:  # skip these
                block.forward = lambda *args, **kwargs: block_input
                stack.callback(delattr, block, "forward")
            # The last MLP matters only at `ends`. Its output is broadcast over the positions.
            mlp = blocks[-1].get_submodule(get_family(decoder.config).mlp)
            if not any(point.kind == "mlp" for point in points):
                handle = mlp.register_forward_pre_hook(lambda _, args: args[0][rows, ends, None])
                stack.enter_context(handle)
            with patching(decoder, select_prompts(points, prompts), [v[prompts] for v in values]):
                tokens, mask = self.tokens[prompts, :stop], self.mask[prompts]
                return run_forward(decoder, tokens, mask, cache)[rows, ends]


def run_patches(
    model: Model,
    tokens: Tensor,
    ends: Positions,
    patches: Sequence[tuple[Sequence[Site], Values]],
    logits_of: Tensor | None = None,
    progress: Callable[[int], Any] | None = None,
    map: Callable = map,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """Run each patch on its own, on any number of prompts. A patch with no sites is a clean pass.

    Returns the predicted tokens (patch, prompt). Given `logits_of`, which is (prompt, token) or
    one list (token,) for all prompts, it returns those tokens' logits (patch, prompt, token).
    `progress` and `map` are as in `capture`.
    """
    mask = validate_inputs(model, tokens, attention_mask)
    ends = validate_positions(ends, mask)
    resolved = [(resolve_sites(model, sites, mask), values) for sites, values in patches]
    for points, values in resolved:
        validate_patch(points, values, len(tokens))
    if logits_of is not None and logits_of.ndim == 1:
        logits_of = logits_of.expand(len(tokens), -1)
    if logits_of is not None and len(logits_of) != len(tokens):
        raise ValueError(f"logits_of must be ({len(tokens)}, token), not {tuple(logits_of.shape)}")

    @torch.no_grad()
    def run_patch(clean: CleanRun, prompts: Tensor, patch: tuple[list, Values]) -> Tensor:
        sites, values = select_prompts(patch[0], prompts), [value[prompts] for value in patch[1]]
        if logits_of is None:
            output = clean.predict(sites, values)
        else:
            output = clean.logits(sites, values, of=logits_of[prompts])
        if progress:
            progress(len(prompts))
        return output.cpu()

    def run_batch(prompts: Tensor) -> Tensor:
        clean = CleanRun(model, tokens[prompts], ends[prompts], mask[prompts])
        return torch.stack(list(map(partial(run_patch, clean, prompts), resolved)))

    batches = split_batches(model, torch.arange(len(tokens)), tokens.shape[1], token_count=2048)
    return torch.cat([run_batch(prompts) for prompts in batches], dim=1)


if __name__ == "__main__":
    gpt2, tokenizer = load_gpt2()
    story = "<|endoftext|>Then, {} and John went to the store. John gave a drink to"
    mary = torch.tensor([tokenizer.encode(story.format("Mary"))])
    alice = torch.tensor([tokenizer.encode(story.format("Alice"))])
    end = mary.shape[1] - 1
    heads = [(9, 9), (9, 6), (10, 0), (10, 10), (10, 6)]
    print(tokenizer.decode(mary[0, 1:]), "...")
    print("GPT-2 goes on, with some heads' outputs patched in from the same story about Alice:")
    for head_count in range(len(heads) + 1):
        patched = [("z", layer, head, end) for layer, head in heads[:head_count]]
        from_alice = [read_head(gpt2, alice, layer, head)[:, end] for _, layer, head, _ in patched]
        with patching(gpt2, patched, from_alice):
            generated = gpt2.generate(
                mary,
                attention_mask=torch.ones_like(mary),
                max_new_tokens=8,
                pad_token_id=tokenizer.eos_token_id,
            )
        print(f"  {head_count} of 144 heads ->{tokenizer.decode(generated[0, end + 1 :])!r}")

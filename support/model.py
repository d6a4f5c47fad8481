"""GPT-2 small, with `hooks.capture` and `hooks.run_patches` behind the cache and the workers."""

import sys
import uuid
import zlib
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
lazy import transformers

import hooks
from support import files
from support.cache import hash_code, hash_values, load_or_compute
from support.errors import UsageError
from support.files import Tensors
from support.parallel import parallel_map, progress_bar, single_threaded

GPT2_SMALL_WEIGHTS = "2e70ee209f58640c"  # `hash_weight_files` of openai-community/gpt2
ARCHITECTURE_FIELDS = """
n_layer n_head n_embd activation_function layer_norm_epsilon scale_attn_weights
scale_attn_by_inverse_layer_idx
""".split()


class GPT2:
    """The model and tokenizer that `settings` name, loaded on first use."""

    def __init__(self, settings: Any) -> None:
        self.name: str = settings.model
        self.device: str = settings.device
        self.bf16: bool = settings.precision == "bf16"

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        try:
            model, tokenizer = hooks.load_gpt2(self.name, self.device, self.bf16)
        except (OSError, SafetensorError) as error:
            raise UsageError(
                f"could not load {self.name}. Without a connection, pass --model DIR, a copy of "
                f"huggingface.co/openai-community/gpt2. The cause: {str(error).splitlines()[0]}"
            ) from error
        except ValueError as error:
            raise UsageError(f"could not load {self.name}: {str(error).splitlines()[0]}") from error
        validate_gpt2_small(self.name)
        if self.bf16:
            model.lm_head = ShortlistHead(model.lm_head.weight)
        return model, tokenizer

    @property
    def model(self) -> Any:
        return self.loaded[0]

    @property
    def tokenizer(self) -> Any:
        return self.loaded[1]

    @cached_property
    def code_key(self) -> str:
        return hash_code(hooks, sys.modules[__name__])

    @torch.no_grad()
    def compute_key(self) -> str:
        """The model's part of a cache key. Never memoized: a user may modify it between calls."""
        model = self.model
        if hooks.has_user_hooks(hooks.list_hook_tables(model)):
            return uuid.uuid4().hex  # a user's hook may act on prompts that the probe lacks
        # An integer sum is exact, and sees the weights that the probe's tokens don't use.
        bits = [weight.flatten().view(torch.int32) for weight in model.parameters()]
        weight_sums = torch.stack([each.sum(dtype=torch.int32) for each in bits])
        with single_threaded():
            tokens = torch.arange(8, device=model.device).view(2, 4)
            probe = model(tokens, logits_to_keep=1).logits
        return hash_values(self.code_key, self.device, weight_sums, probe)

    def capture(self, name: str, tokens: Tensor, sites: dict[str, Any], cache: Path) -> Tensors:
        """`hooks.capture` of {label: site}, as {label: values}. `name` prefixes the cache file."""

        def compute() -> Tensors:
            workers = partial(parallel_map, device=self.device)
            with progress_bar("capture", len(tokens)) as progress:
                values = hooks.capture(self.model, tokens, list(sites.values()), progress, workers)
            return dict(zip(sites, values))

        return load_or_compute(cache, name, [self.compute_key(), tokens, sites], compute)

    def run_patches(
        self, tokens: Tensor, ends: Tensor, patches: list, logits_of: Tensor | None, cache: Path
    ) -> Tensor:
        """`hooks.run_patches`. A patch that is listed twice runs once."""
        digests = [hash_values(patch) for patch in patches]
        distinct = dict(zip(digests, patches))

        def compute() -> Tensors:
            workers = partial(parallel_map, device=self.device)
            with progress_bar("patch", len(distinct) * len(tokens)) as progress:
                arguments = tokens, ends, list(distinct.values()), logits_of
                return {"output": hooks.run_patches(self.model, *arguments, progress, workers)}

        key = [self.compute_key(), tokens, ends, list(distinct), logits_of]
        outputs = dict(zip(distinct, load_or_compute(cache, "patch", key, compute)["output"]))
        return torch.stack([outputs[digest] for digest in digests])


def validate_gpt2_small(name: str) -> None:
    """The IOI circuit, and the paper's numbers that we compare with, belong to one model."""
    config = transformers.AutoConfig.from_pretrained(name)
    expected_config = transformers.GPT2Config()  # its defaults are GPT-2 small's
    for field in ARCHITECTURE_FIELDS:
        actual, expected = getattr(config, field), getattr(expected_config, field)
        if actual != expected:
            raise UsageError(f"{name} is not GPT-2 small: {field} is {actual}, not {expected}")
    directory = Path(str(transformers.utils.cached_file(name, "config.json"))).parent
    if hash_weight_files(directory) != GPT2_SMALL_WEIGHTS:
        raise UsageError(f"{name} is not GPT-2 small: its weights are not openai-community/gpt2's")


def hash_weight_files(directory: Path) -> str:
    """A digest of the weights rounded to fp16, whatever the layout of their files."""
    checksums = set()
    for path in directory.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():
                if not name.endswith((".attn.bias", ".masked_bias")):  # these are not weights
                    checksum = zlib.crc32(files.get_bytes(file.get_tensor(name).half()))
                    name = name.removeprefix("transformer.").replace("lm_head", "wte")
                    checksums.add((name, checksum))
    return hash_values(sorted(checksums))


class ShortlistHead(nn.Module):
    """GPT-2's last matrix product, which is most of the cost of a short patched pass.

    In bf16 it is much faster, but too coarse to tell the best token from the second. So bf16 only
    makes a shortlist, whose logits are computed again in fp32.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight  # (vocabulary, d_model)
        # Subtracting the mean changes no probability, and shrinks the logits.
        self.mean = nn.Parameter(weight.mean(0), requires_grad=False)
        self.coarse = nn.Parameter((weight - self.mean).bfloat16(), requires_grad=False)

    def forward(self, state: Tensor) -> Tensor:
        logits = (state.bfloat16() @ self.coarse.T).float()
        shortlist = logits.topk(8).indices
        exact = (self.weight[shortlist] - self.mean) @ state[..., None]
        return logits.scatter_(-1, shortlist, exact[..., 0])

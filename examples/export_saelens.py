"""Export one SAE to a directory that SAELens opens with `SAE.load_from_disk(directory)`.

    python examples/export_saelens.py runs/RUN/saes/gated_z9.9@END.safetensors out --setting 1

The export gives the same features and reconstructions, and records the head that it belongs to.
It takes that head's activations as HuggingFace's GPT-2 has them. TransformerLens can process
the weights, which shifts z and v. For a model in its compatibility mode, or from
`HookedTransformer.from_pretrained`, add --processed-weights.

SAELens attaches an SAE to all heads at once, so use one of these through `head_hook` below.
"""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _project  # noqa: F401
import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

import ioi_data
import sae
from support import cli, files
from support.errors import UsageError, command_context

ARCHITECTURES = {"vanilla": "standard", "gated": "gated", "topk": "topk", "jumprelu": "jumprelu"}


def export(
    trained: sae.Trained, directory: Path, site: str, processed_weights: bool = False
) -> None:
    """SAELens knows nothing of our scaling, so fold it into the weights.

    With M = basis * scale, the inner SAE's x - b_dec is (a - trained.b_dec) M.
    """
    if isinstance(trained, sae.Stack):
        raise UsageError("this is a stack: export one of its SAEs, such as stack[0]")
    if trained.variant not in ARCHITECTURES:
        raise UsageError(f"SAELens has no architecture like {trained.variant}")
    if any(directory.glob("*")):
        raise UsageError(f"{directory} is not empty")
    if processed_weights and trained.limit < math.inf:
        raise UsageError(
            "--processed-weights needs an SAE from a run, whose origin is the value bias"
        )
    kind, layer, head, role = ioi_data.parse_site(site)

    weights = trained.inner.state_dict()
    weights["W_enc"] = trained.basis * trained.scale @ weights["W_enc"]
    weights["W_dec"] = trained.W_dec
    weights["b_dec"] = trained.b_dec
    if processed_weights and kind in ("z", "v"):
        # TransformerLens moves the value bias out of the head. In a run's SAEs, that is the origin.
        weights["b_dec"] = trained.b_dec - trained.origin
    n_features, d = trained.W_dec.shape
    config = {
        "architecture": ARCHITECTURES[trained.variant],
        "d_in": d,
        "d_sae": n_features,
        "dtype": "float32",
        "metadata": {
            "sae_lens_version": "6.0.0",
            "model_name": "gpt2",
            "hook_name": f"blocks.{layer}.attn.hook_{kind}",
            "hook_head_index": head,
            "prepend_bos": True,
            "dataset_path": "IOI prompts",
            "token_role": role,  # it was trained on this one token of each prompt
            "processed_weights": processed_weights,
        },
    }
    if trained.variant == "topk":
        weights["b_enc"] = torch.zeros(n_features)
        config["k"] = trained.sparsity
    if trained.variant == "jumprelu":
        weights["threshold"] = weights.pop("log_threshold").exp()
    tensors = {name: weight.contiguous() for name, weight in weights.items()}
    files.write_atomic(directory / "sae_weights.safetensors", save(tensors))
    files.write_atomic(directory / "cfg.json", json.dumps(config, indent=1).encode())


def head_hook(lens_sae: Any, position: int) -> tuple[str, Callable]:
    """A TransformerLens hook that puts the SAE's reconstruction in its head, at one token.

    logits = model.run_with_hooks(tokens, fwd_hooks=[head_hook(lens_sae, -1)])
    """
    head = lens_sae.cfg.metadata.hook_head_index

    def reconstruct(activations: Tensor, hook: Any) -> Tensor:  # (prompt, position, head, d_head)
        activations = activations.clone()
        activations[:, position, head] = lens_sae(activations[:, position, head].clone())
        return activations

    return lens_sae.cfg.metadata.hook_name, reconstruct


def load_single_sae(file: Path, setting: float | None) -> sae.Trained:
    try:
        loaded = sae.load(file)
    except (OSError, SafetensorError, ValueError) as error:
        raise UsageError(f"could not load {file}: {error}") from error
    if not isinstance(loaded, sae.Stack):
        return loaded
    by_setting: dict[float | None, sae.Trained] = {trained.sparsity: trained for trained in loaded}
    if setting not in by_setting:
        raise UsageError(f"this file holds a stack: pass --setting, one of {list(by_setting)}")
    return by_setting[setting]


def main() -> None:
    parser = cli.Parser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="a saved SAE or stack")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--setting", type=float, help="the lambda or k to take from a stack")
    parser.add_argument("--site", help="such as z9.9@END (default: the one in the file's name)")
    parser.add_argument("--processed-weights", action="store_true", help="for TransformerLens's")
    args = parser.parse_args()
    trained = load_single_sae(args.file, args.setting)
    site = re.search(r"[qkvz]\d+\.\d+@(IO|S1|S2|END)", args.site or args.file.name)
    if not site:
        raise UsageError("pass the site that this SAE was trained on, as in --site z9.9@END")
    export(trained, args.directory, site[0], args.processed_weights)
    print(f"Wrote {args.directory}")


if __name__ == "__main__":
    with command_context():
        main()

"""Draw the tutorial's toy, as toy.png beside this file."""

from pathlib import Path

import _project  # noqa: F401
import torch

import sae
from support import figures

torch.manual_seed(0)
angles = torch.arange(5) * 2 * torch.pi / 5
hidden = torch.stack([angles.cos(), angles.sin()], dim=1)
amounts = torch.rand(4000, 5) * (torch.rand(4000, 5) < 0.1)
toy = amounts @ hidden

figure = figures.Figure((9, 5.3), layout="constrained")
for ax, penalty in zip(figure.subplots(1, 2), (0, 2)):
    trained = sae.train(toy, "vanilla", penalty, features=5, centre=False, bf16=False)
    ax.plot(*toy.T, ".", color="#999999", ms=2)
    for direction in (0.6 * torch.nn.functional.normalize(trained.W_dec)).tolist():
        arrow = {"arrowstyle": "-|>", "color": figures.COLOURS["gated"], "lw": 2}
        ax.annotate("", direction, (0, 0), arrowprops=arrow)
    title = "with a penalty" if penalty else "without a penalty"
    ax.set(title=f"{title} (λ = {penalty})", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect=1)
    ax.axis("off")
handles = [figures.make_legend_handle("a vector of the toy", "#999999", ".")]
handles.append(
    figures.make_legend_handle(
        "a direction that the SAE learned", figures.COLOURS["gated"], "", ls="-"
    )
)
figure.legend(handles=handles, loc="outside lower center", ncols=2)
out = Path(__file__).with_suffix(".png")
out.write_bytes(figures.render_png(figure))
print(f"Wrote {out}")

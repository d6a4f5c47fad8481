import pytest
import torch

import run_all
from support.errors import UsageError
from support.validation import resolve_settings


def test_a_gpu_that_torch_cannot_use_gives_the_cpu(monkeypatch, capsys):
    def raise_cuda_error(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available\nMore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    assert resolve_settings(run_all.Settings()).device == "cpu"
    assert "no kernel image is available)" in capsys.readouterr().out
    with pytest.raises(UsageError, match="no kernel image"):
        resolve_settings(run_all.Settings(device="cuda"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--preset paper --features 16", "k = 24 is above the 16 features"),
        ("--variants gated fancy", "'fancy' is not one of the variants"),
        ("--cross-sections nm", "'nm' is not one of"),
        ("--device cuda:99", "not available"),
        ("--seed x", "invalid int"),
        ("--features 10000000", "GB of memory"),
        (f"--features {10**30}", "--features must be at least 1 and at most"),
        (f"--steps {10**400}", "--steps must be at least 1 and at most"),
        ("--preset fast", "'fast' is not one of the presets"),
        ("--learning-rate 0", "above 0"),
        ("--batch-size 0", "--batch-size must be at least 1"),
        ("--lambda -1", "0 or more"),
        ("--lambda big", "takes numbers"),
        ("--k 2.5", "positive integer"),
    ],
)
def test_bad_flags_are_rejected_in_one_line(no_model, flags, cause):
    with pytest.raises(SystemExit, match=cause) as error:
        run_all.main(flags.split())
    assert "\n" not in str(error.value)


def test_mps_is_accepted_where_it_is_available(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mps, "is_available", lambda: False)
        with pytest.raises(UsageError, match="mps is not available"):
            resolve_settings(run_all.Settings(device="mps"))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    settings = resolve_settings(run_all.Settings(device="mps"))
    assert (settings.device, settings.precision) == ("mps", "fp32")

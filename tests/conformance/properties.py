"""When two different answers are both right. Each check tests the property that defines the op."""

import torch

DRAWS = 24


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def same_distribution(case, healthy, rescue, execute, close):
    """A two-sample Kolmogorov-Smirnov test on each result's mean and spread, at p = 1e-6."""
    again = [execute(case, seed=seed) for seed in range(1, 4)]
    if all(close(case, a, b) for run in again for a, b in zip(run.values(), healthy.values())):
        if not any(
            word in case.entry.lower() for word in ("dropout", "rand", "bernoulli", "multinomial")
        ):
            return False

    def summaries(run):
        flat = [
            _wide(value).real.reshape(-1).nan_to_num(0, 0, 0)
            for value in run.values()
            if value.numel()
        ]
        return torch.stack(
            [part for value in flat for part in (value.mean(), value.std(correction=0))]
        )

    ours = torch.stack([summaries(rescue(seed)) for seed in range(DRAWS)])
    theirs = torch.stack([summaries(execute(case, seed=seed)) for seed in range(DRAWS)])
    marks = torch.cat([ours, theirs]).unsqueeze(1)
    slack = 1e-2 * marks.abs() + 1e-3  # Rounding must not tell two constants apart.
    gaps = [
        (a <= marks).double().mean(1) - (b <= marks + slack).double().mean(1)
        for a, b in ((ours, theirs), (theirs, ours))
    ]
    return bool(torch.stack(gaps).max() < 2.7 * (2 / DRAWS) ** 0.5)


def as_accurate(case, found, healthy, execute, close):
    """The GPU rounds too. Against float64, we may be off by no more than twice what it is."""
    try:
        exact = execute(
            case,
            convert=lambda x: x.double() if not torch.is_tensor(x) or x.is_floating_point() else x,
        )
    except Exception:
        return False
    for ours, theirs, truth in zip(found.values(), healthy.values(), exact.values()):
        if close(case, ours, theirs) or (
            ours.shape == truth.shape and close(case, ours, truth.to(ours.dtype))
        ):
            continue
        if ours.shape != truth.shape or not (ours.is_floating_point() or ours.is_complex()):
            return False
        finite = _wide(truth).isfinite() & _wide(theirs).isfinite()
        errors = [(_wide(values) - truth)[finite].abs() for values in (ours, theirs)]
        if not finite.any() or not errors[0].max() <= 2 * errors[1].max():
            return False
    return True


def why_valid(case, found, healthy, rescue, execute, close):
    if same_distribution(case, healthy, rescue, execute, close):
        return "random draws"
    if as_accurate(case, found, healthy, execute, close):
        return "rounding"
    return None

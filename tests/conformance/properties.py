"""When two different answers are both right. Each check tests the property that defines the op."""

import torch

DRAWS = 24
_WITH_INDICES = (
    "sort",
    "topk",
    "kthvalue",
    "median",
    "nanmedian",
    "max",
    "min",
    "cummax",
    "cummin",
)
_ONLY_INDICES = ("argsort", "argmax", "argmin")


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def same_distribution(case, rescue, execute):
    """A two-sample Kolmogorov-Smirnov test on each result's mean and spread, at p = 1e-6."""

    def summaries(run):
        flat = [_wide(v).real.reshape(-1).nan_to_num(0, 0, 0) for v in run.values() if v.numel()]
        return torch.stack([part for v in flat for part in (v.mean(), v.std(correction=0))])

    ours = torch.stack([summaries(rescue(seed)) for seed in range(DRAWS)])
    theirs = torch.stack([summaries(execute(case, seed=seed)) for seed in range(DRAWS)])
    marks = torch.cat([ours, theirs]).unsqueeze(1)
    slack = 1e-2 * marks.abs() + 1e-3  # Rounding must not tell two constants apart.
    gaps = [
        (a <= marks).double().mean(1) - (b <= marks + slack).double().mean(1)
        for a, b in ((ours, theirs), (theirs, ours))
    ]
    return bool(torch.stack(gaps).max() < 2.7 * (2 / DRAWS) ** 0.5)


def _in_float64(value):
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    if torch.is_tensor(value) and value.is_complex():
        return value.cdouble()
    return value.double() if not torch.is_tensor(value) or value.is_floating_point() else value


def as_accurate(case, found, healthy, execute, close):
    """The GPU rounds too, so judge both against float64.

    We may be off by four times what the GPU is, or by two roundings of the largest result.
    """
    try:
        exact = execute(case, convert=_in_float64)
    except Exception:
        return False
    working = case.dtype if case.dtype.is_floating_point else torch.float32
    step = torch.finfo(torch.float16 if case.form == "autocast" else working).eps
    for part in ("outputs", "inputs", "gradients"):
        truths = [_wide(truth) for truth in getattr(exact, part)]
        largest = max([t.abs().nan_to_num(0, 0, 0).max() for t in truths if t.numel()], default=0)
        for ours, theirs, truth in zip(getattr(found, part), getattr(healthy, part), truths):
            if close(case, ours, theirs):
                continue
            if ours.shape != truth.shape or not (ours.is_floating_point() or ours.is_complex()):
                return False
            if close(case, ours, truth.to(ours.dtype)):
                continue
            errors = [(_wide(values) - truth).abs() for values in (ours, theirs)]
            finite = errors[1].isfinite()
            # Where the GPU overflowed, we may overflow too, or be right.
            right = ~errors[0].isfinite() | (errors[0] <= 16 * step * truth.abs() + 1e-3)
            if not right[~finite].all():
                return False
            if finite.any() and not errors[0][finite].max() <= max(
                4 * errors[1][finite].max(), 2 * step * largest
            ):
                return False
    return True


def _picked(values, index):
    """What the indices pick, along each axis that they could be for."""
    flat = index.numel() == 1 and index.max() < values.numel()
    ways = [(values.reshape(-1)[index], None) if flat else None]
    for axis in range(values.dim()):
        places = index if index.dim() == values.dim() else index.unsqueeze(min(axis, index.dim()))
        fits = places.dim() == values.dim() and places.max() < values.size(axis)
        fits = fits and all(
            a == b for d, (a, b) in enumerate(zip(places.shape, values.shape)) if d != axis
        )
        ways.append((values.gather(axis, places).view(index.shape), axis) if fits else None)
    return ways


def same_but_for_ties(case, found, healthy, close):
    """Both sets of indices pick the values that the op should pick."""
    name, values = case.entry.partition(".")[0], healthy.inputs[0]
    if not all(
        close(case, a.double().sum(), b.double().sum())
        for a, b in zip(found.gradients, healthy.gradients)
    ):
        return False
    for ours, theirs in zip(
        _picked(values, found.outputs[-1]), _picked(values, healthy.outputs[-1])
    ):
        if ours is None or theirs is None:
            continue
        if name == "mode":  # Two values may be equally frequent.
            if ours[1] is None or not all(
                torch.equal(w[0], r.outputs[0]) for w, r in ((ours, found), (theirs, healthy))
            ):
                continue
            shape = [1 if d == ours[1] else n for d, n in enumerate(values.shape)]
            if torch.equal(
                *((values == way[0].view(shape)).sum(ours[1]) for way in (ours, theirs))
            ):
                return True
        elif torch.equal(ours[0], theirs[0]) and (
            name in _ONLY_INDICES or torch.equal(ours[0], found.outputs[0])
        ):
            return True
    return False


def _is_orthonormal(columns):
    product = columns.mH @ columns
    return torch.allclose(product, torch.eye(product.size(-1)).to(product), atol=1e-3)


def same_decomposition(case, found, healthy, close):
    """The same spectrum, and factors that give the same matrix. Signs and order are free."""

    def near(a, b):
        return torch.allclose(a, b, 1e-3, 1e-3 * max(1, b.abs().max().item()))

    ours, theirs = ([_wide(part) for part in run.outputs] for run in (found, healthy))
    if "svd" in case.entry or "lowrank" in case.entry:

        def rebuilt(u, s, v):
            v = v if case.entry == "linalg.svd" else v.mH
            return (u[..., : s.size(-1)] * s.unsqueeze(-2)) @ v[..., : s.size(-1), :]

        right = near(ours[1], theirs[1]) and near(rebuilt(*ours), rebuilt(*theirs))
        right = right and ("lowrank" in case.entry or _is_orthonormal(ours[0]))
    elif case.entry in ("linalg.eig", "linalg.eigh"):
        matrices = [(v * w.unsqueeze(-2)) @ torch.linalg.inv(v) for w, v in (ours, theirs)]
        lengths = torch.linalg.vector_norm(ours[1], dim=-2)
        right = near(*matrices) and near(lengths, torch.ones_like(lengths))
    else:  # Eigenvalues alone, in any order.
        gaps = (ours[0].unsqueeze(-1) - theirs[0].unsqueeze(-2)).abs()
        right = bool(
            max(gaps.min(-1)[0].max(), gaps.min(-2)[0].max()) < 1e-3 * max(1, theirs[0].abs().max())
        )
    # torch's samples make the loss blind to signs, but not to order.
    same_order = "eig" not in case.entry or near(ours[0], theirs[0])
    gradients = (
        zip(found.gradients, healthy.gradients)
        if same_order and "lowrank" not in case.entry
        else ()
    )
    return right and all(near(a, b) for a, b in gradients)


def why_valid(case, found, healthy, rescue, execute, close):
    name = case.entry.partition(".")[0]
    if "empty" in name:
        return "uninitialised memory"
    if case.entry in (
        "svd",
        "linalg.svd",
        "svd_lowrank",
        "pca_lowrank",
        "linalg.eig",
        "linalg.eigh",
        "linalg.eigvals",
    ):
        if same_decomposition(case, found, healthy, close):
            return "signs or order of a decomposition"
        if "lowrank" not in case.entry:
            return None
    if healthy.drew:
        return "random draws" if same_distribution(case, rescue, execute) else None
    if name == "msort" and close(case, found.outputs[0], healthy.outputs[0]):
        # Among equal values, any may get the gradient of any's place.
        ranks = healthy.inputs[0].double().unique(return_inverse=True)[1].view(-1)
        sums = (
            torch.bincount(ranks, run.gradients[0].double().view(-1)) for run in (found, healthy)
        )
        return "ties" if close(case, *sums) else None
    if name in (*_WITH_INDICES, *_ONLY_INDICES, "mode") and found.outputs[-1].dtype == torch.int64:
        if same_but_for_ties(case, found, healthy, close):
            return "ties"
    return "rounding" if as_accurate(case, found, healthy, execute, close) else None

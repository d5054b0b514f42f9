"""What the model examples share: run healthy, crash, run guarded, and compare."""

import torch

import fallbackguard


def device():
    # TF32 would round the healthy run's products far more than the CPU rounds the rescued ones.
    for backend in (torch.backends.cudnn, getattr(torch.backends.cuda, "matmul", None)):
        if hasattr(backend, "allow_tf32"):
            backend.allow_tf32 = False
    return fallbackguard.testing.device()


def calibrate(network, images):
    """Give an untrained network batch norm statistics that keep its activations in range."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network.train()(images)
    return network.eval()


def difference(tensors, healthy):
    """The largest difference, as a share of the largest healthy value."""
    assert [t.shape for t in tensors] == [t.shape for t in healthy], "the shapes differ"
    worst = max((a - b).abs().max().item() for a, b in zip(tensors, healthy))
    return worst / max(tensor.abs().max().item() for tensor in healthy)


def show(run, *refused):
    """`run()` gives a list of tensors. Returns how far the rescued ones are from the healthy."""
    healthy = run()
    with fallbackguard.testing.refuse(*refused):  # A Jetson needs no help with this.
        try:
            run()
        except RuntimeError as error:
            print("unguarded:", str(error).strip().splitlines()[-1])
        with fallbackguard.enabled():
            rescued = run()
    gap = difference(rescued, healthy)
    print(f"enabled(): the relative difference from the healthy run is {gap:.1e}")
    print(fallbackguard.report())
    return gap

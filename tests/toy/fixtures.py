"""The toy extension, for the tests of any folder."""

import ctypes
import functools

import pytest

from .. import toy


@pytest.fixture(scope="session")
def ext(tmp_path_factory):
    """The toy as a pybind11 module."""
    return toy.load(toy.module(), tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def plain(ext):
    """By name, the toy's functions through ctypes."""
    loaded = ctypes.CDLL(ext.__file__)
    return lambda name: lambda place: getattr(loaded, name)(ctypes.c_long(place))


@pytest.fixture(scope="session")
def points(tmp_path_factory):
    """It gives a module with pointnet2_ops's functions, which is loaded at the first call."""
    folder = tmp_path_factory.mktemp("toy")

    @functools.lru_cache(maxsize=None)
    def load():
        module = toy.load(toy.module(), folder, "toy_points")
        module.answers["gather_points"] = gather_points
        return module

    return load


def gather_points(features, index):
    return features.cpu()[:, :, index.cpu()[0].long()].to(features.device)


@pytest.fixture
def toy_driver(monkeypatch, ext):
    toy.runtime().cuLaunchKernel.argtypes = toy.LAUNCH_ARGUMENTS
    monkeypatch.setattr("fallbackguard._launch.driver._library", toy.runtime)
    yield
    toy.runtime().toy_needs(b"", 16)
    toy.runtime().cudaGetLastError()


@pytest.fixture
def no_relaunch(monkeypatch):
    reason = "the library has no PTX for this GPU"
    monkeypatch.setattr("fallbackguard._launch.recompile._source", lambda *_: reason)


@pytest.fixture
def unhooked(monkeypatch):
    """Extensions are as if the hook could not see their launches."""
    from fallbackguard._core.launches import listener

    passing_on = listener.callbacks._replace(on_failure=lambda failed: failed.code)
    monkeypatch.setattr(listener, "callbacks", passing_on)

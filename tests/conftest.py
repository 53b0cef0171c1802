import logging

import pytest
import torch

from tests import tiny

torch.set_num_threads(1)  # the models are tiny, and threads only get in each other's way


@pytest.fixture(autouse=True)
def library_log():
    """The command line takes the library's log for itself, which would hide it from later tests."""
    log = logging.getLogger("eagle")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """The tests leave no timings in the user's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTHEAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def stock():
    return tiny.model()


@pytest.fixture(scope="session")
def target(stock):
    return tiny.target(stock)


@pytest.fixture(scope="session")
def target_folder(stock, tmp_path_factory):
    return tiny.save(stock, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def trained(target_folder, tmp_path_factory):
    """The folder of a run whose head is often right, and often wrong, about the tiny target."""
    from eagle import DataConfig, TargetConfig, TrainConfig, train

    out = tmp_path_factory.mktemp("trained")
    data = DataConfig(limit=128, heldout=16, max_new_tokens=48, max_length=96, dtype="float32")
    recipe = {"optimiser": "muon", "losses": {"greedy_ce": 1}, "unroll": 3, "learning_rate": 3e-3}
    settings = TrainConfig(max_steps=200, batch_tokens=512, precision="float32", evaluations=2, **recipe)
    train(out, TargetConfig(target_folder, device="cpu"), data=data, train=settings)
    return out


@pytest.fixture(scope="session")
def trained_head(trained, target):
    from eagle.checkpoints import Checkpoint

    return Checkpoint(trained).load(target)

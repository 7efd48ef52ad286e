import json
import os

import pytest

from .cluster import STATE, kubectl, make_namespace, pods

# Anywhere else, KUBECONFIG is the user's own.
collect_ignore_glob = [] if STATE else ["test_*.py"]


@pytest.fixture(autouse=True)
def leaves_no_pod(leaves_nothing):
    yield
    labels = (pod["metadata"]["annotations"]["anyruntime.labels"] for pod in pods())
    owners = [json.loads(json.loads(text)["anyruntime.owner"])["pid"] for text in labels]
    assert os.getpid() not in owners


@pytest.fixture
def namespace():
    """One of the test's own, with the shipped role. Its `spec` starts pods there."""
    made = make_namespace()
    yield made
    kubectl("delete", "namespace", made.name, "--wait=false")

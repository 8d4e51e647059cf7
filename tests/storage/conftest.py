import pytest

from tests.model.conftest import X, model, random_model  # noqa: F401


@pytest.fixture(scope="session")
def make_model():
    return random_model

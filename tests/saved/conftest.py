from tests.inference.conftest import X, make_model, model  # noqa: F401

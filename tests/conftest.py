import pytest
import transformers

from tests.support import tiny as tiny_models

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory, tiny):
    return tiny_models.save_similar(tmp_path_factory.mktemp("tiny_draft"), tiny)


@pytest.fixture(scope="session")
def oracle(tiny):
    return tiny_models.load_oracle(tiny)

import pytest

from tests.support.devices import EMULATOR
from tests.support.hosts import build_for_hosts
from tests.support.sharing import exclusive_folder
from tests.support.user import toy


@pytest.fixture(scope="session")
def chat_model():
    """A toy with a tokenizer and no end token, on two hosts. Beside it is `whole`, for one."""
    with exclusive_folder("cluster") as folder:
        if not (folder / "whole").exists():
            model = toy(folder / "model", max_position_embeddings=8192, tie_word_embeddings=True)
            build_for_hosts(EMULATOR, model, 2, sms=1).rename(folder / "hosts")
            build_for_hosts(EMULATOR, model, 1, sms=1).rename(folder / "whole")
    return folder / "hosts"

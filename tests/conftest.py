import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

import os
import subprocess
import uuid
from pathlib import Path

import pytest


@pytest.fixture
def programs():
    return Path(os.environ["PROGRAMS"])


@pytest.fixture
def namespace():
    return "i" + uuid.uuid4().hex[:8]


@pytest.fixture
def url_of(namespace):
    """The URL of a test broker, by its scheme."""

    def find(scheme):
        for url in os.environ.get("FERRYBUS_TEST_URLS", "").split():
            if url.startswith(scheme + "://"):
                return f"{url}{'&' if '?' in url else '?'}namespace={namespace}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {scheme} server is running")

    return find


@pytest.fixture
def open_shop(programs, tmp_path):
    """Starts the checkout on a broker, and returns once its services are listening."""
    running = []

    def start(url):
        command = [programs / "checkout", "--broker", url, "--listen", "127.0.0.1:0", "--json"]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        running.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        assert running[-1].stdout.readline().startswith(b"http://")

    yield start
    for shop in running:
        shop.kill()
        shop.communicate()

import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import uvicorn

from tests.deployment.support import DAYS
from tgplug.deployment import Deployment


@pytest.fixture
def client(run):
    example = Path(__file__).parents[2] / "examples" / "serve.py"
    service = runpy.run_path(str(example))["service"]
    server = uvicorn.Server(uvicorn.Config(service(run), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as port:
        serving = threading.Thread(target=server.run, args=([port],), daemon=True)
        serving.start()
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        with httpx.Client(base_url=address, timeout=300, trust_env=False) as client:
            yield client
        server.should_exit = True
        serving.join()


def test_the_example_answers_real_requests_while_it_learns(client, run):
    def best():
        return client.get("/recommend", params={"user": "user-01"}).raise_for_status().json()

    def post(day):
        return client.post("/events", json=day.astype(str).to_dict("records"))

    old, during = best(), []
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(post, DAYS[1])
        while not learning.done():
            during.append(best())
    new = best()
    assert learning.result().json()["events"] == 240 and old != new
    assert during[0] == old and all(answer in (old, new) for answer in during)

    refused = post(DAYS[2].rename(columns={"user": "item", "item": "user"}))
    assert refused.status_code == 422 and "look swapped" in refused.json()["detail"]
    assert client.post("/events", json=[{"who": "ann"}]).status_code == 422
    assert client.post("/events", json=[]).json()["new_events"] == 0
    Deployment.open(run.folder).rollback()
    assert best() == old

"""An application on etcd's HTTP gateway. Its folder has a user's Secret. e2e/src/application.rs has the protocol."""

import json
import sys
import time
from pathlib import Path
from urllib.parse import urlparse

import etcd3gw


def path(name):
    return name if Path(name).exists() else None


url = urlparse(Path("endpoints").read_text().split(",")[0])
client = etcd3gw.client(
    url.hostname, url.port, protocol=url.scheme, timeout=5,
    ca_cert=path("ca.crt"), cert_cert=path("tls.crt"), cert_key=path("tls.key"),
)
headers = client.session.headers


def call(key, value):
    # etcd3gw has no login of its own.
    if "Authorization" not in headers:
        user = {"name": Path("username").read_text(), "password": Path("password").read_text()}
        headers["Authorization"] = client.post(client.get_url("/auth/authenticate"), json=user)["token"]
    if value is not None:
        client.put(key, value)
        return value
    return next((found.decode() for found in client.get(key)), None)


for line in sys.stdin:
    request, errors = json.loads(line), []
    deadline = time.monotonic() + request["seconds"]
    while True:
        try:
            answer = {"value": call(request["key"], request["value"])}
            break
        except Exception as error:
            text = f"{error!r} {getattr(error, 'detail_text', '')}"
            errors.append(text)
            if "invalid auth token" in text or "revision of auth store is old" in text:
                headers.pop("Authorization", None)
            if "permission denied" in text or time.monotonic() > deadline:
                answer = {"failure": text}
                break
            time.sleep(0.2)
    print(json.dumps({**answer, "errors": errors}), flush=True)

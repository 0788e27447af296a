"""HTTP to a server that may be busy, slow or restarting. No failure here ever becomes a task's outcome."""

import os
import ssl
import threading
from collections.abc import Collection

import httpx

from editledger.errors import BadInput, Unfinished
from editledger.record.files import Json
from editledger.record.redaction import KEY, scrubbed
from editledger.schema.server import Server

FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


class HttpClient:
    """Sends requests to one address, with the key from the environment, and retries what may pass later."""

    def __init__(self, address: str, settings: Server) -> None:
        self.address, self.settings = checked_address(address), settings
        self._closed = threading.Event()
        key = os.environ.get(KEY, "").strip()
        self._client = httpx.Client(
            base_url=self.address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 30)),
            limits=httpx.Limits(max_connections=None),
            trust_env=False,  # a proxy is a host that the user did not name
            verify=ssl.create_default_context(),
        )

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def send(self, path: str, body: Json | None = None, *, expected: Collection[int] = ()) -> httpx.Response:
        """A success, or one of the `expected` refusals."""
        for attempt in range(self.settings.retries + 1):
            pause = FIRST_PAUSE * 2**attempt
            try:
                response = self._client.request("GET" if body is None else "POST", path, json=body)
            except httpx.RequestError as error:
                failure = type(error).__name__
            else:
                if response.is_success or response.status_code in expected:
                    return response
                failure = self.quote(response)
                if response.status_code in (401, 403):
                    raise BadInput(f"The server refused the key ({response.status_code}). Set {KEY} to its key.")
                if response.status_code < 500 and response.status_code not in (408, 429):
                    raise BadInput(f"The server refused {path} ({failure}).")
                asked = response.headers.get("Retry-After", "")
                if asked.isdecimal():
                    pause = int(asked)
            if attempt == self.settings.retries or self._closed.wait(min(pause, _LONGEST_PAUSE)):
                break
        raise Unfinished(
            f"The server did not answer {path} ({failure}, on try {attempt + 1}). "
            "No task counts as failed, and the same command resumes the run."
        )

    def served_model(self) -> str:
        """The base's name on the server. Adapters are listed beside it, with it as their parent."""
        bases = [own["id"] for own in self.send("/v1/models").json()["data"] if not own.get("parent")]
        return str(bases[0])

    def quote(self, response: httpx.Response) -> str:
        return f"{response.status_code} {' '.join(scrubbed(response.text, address=self.address).split())[:300]}"


def checked_address(address: str) -> str:
    """The server's root, whether or not it was given with /v1."""
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadInput("A server's address is written as http://HOST:PORT or https://HOST:PORT.")
    return address.rstrip("/").removesuffix("/v1")

"""The [stage.server] table."""

from typing import Literal

from pydantic import Field

from editledger.schema.fields import Settings


class Server(Settings):
    """An OpenAI-compatible server. Its address is given to `run`, and its key by the environment."""

    kind: Literal["vllm", "llama.cpp"]
    concurrency: int = Field(4, ge=1, le=256)
    """Requests in flight for each arm."""
    timeout: float = Field(600, gt=0)
    """Seconds for one request."""
    retries: int = Field(5, ge=0, le=20)

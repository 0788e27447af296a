"""A real llama-server on a tiny model."""

import shutil

import pytest

import tiny
from benchmark import llama_server
from benchmark.llama_server import free_port as free_port

needed = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not installed")


def write_base(folder, path):
    return llama_server.write_base(tiny.plain(folder), tiny.tokenizer(), path)


def started(command, log):
    return llama_server.started([*command, "--threads", "1", "--ctx-size", "1024"], log)

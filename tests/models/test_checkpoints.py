"""Bases as people have them, and the caches that are kept about them."""

import json
import shutil
from fnmatch import fnmatch

import pytest
from safetensors.torch import load_file, save_file

import agreement
import tiny
from editledger.engine.start import start_engine
from editledger.errors import BadInput, CheckFailed
from editledger.models.checkpoint import INDEX, Checkpoint
from editledger.models.locate import locate
from editledger.models.nf4 import converted
from editledger.schema.base import Base


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDITLEDGER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def one_digit_changed(text):
    at = max(i for i, character in enumerate(text) if character in "12345678")
    return f"{text[:at]}9{text[at + 1 :]}"


@pytest.mark.parametrize("damage", [one_digit_changed, lambda _: "{}", lambda _: "null", lambda text: text[:99]])
def test_damaged_facts_are_computed_again(base, cache, damage):
    first = Checkpoint(base("llama"))
    right = first.hashes, first.squared_norms
    whole = {file: file.read_text() for file in cache.glob("*/*.json")}
    assert len(whole) == 2
    for file, text in whole.items():
        file.write_text(damage(text))
    again = Checkpoint(base("llama"))
    assert (again.hashes, again.squared_norms) == right
    assert all(file.read_text() == text for file, text in whole.items())


def eight_bytes_changed(folder):
    file = next(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-8] + b"damaged!")


def emptied(folder):
    for file in folder.iterdir():
        file.unlink()


def setting_changed(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("1e-06", "1e-02"))


@pytest.mark.parametrize("damage", [eight_bytes_changed, emptied, setting_changed])
def test_a_damaged_nf4_copy_is_made_again(base, cache, damage):
    folder = converted(Checkpoint(base("llama"))).folder
    whole, made = {file: file.read_bytes() for file in folder.iterdir()}, (folder / INDEX).stat().st_mtime_ns
    assert (converted(Checkpoint(base("llama"))).folder / INDEX).stat().st_mtime_ns == made
    damage(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} != whole
    converted(Checkpoint(base("llama")))
    assert {file: file.read_bytes() for file in folder.iterdir()} == whole


def test_changed_line_ends_are_named_as_the_cause(base, tmp_path):
    folder, frozen = shutil.copytree(base("llama"), tmp_path / "base"), Checkpoint(base("llama")).hashes
    (folder / "config.json").write_bytes((folder / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    for checkpoint, other in (Checkpoint(folder), frozen), (Checkpoint(base("llama")), Checkpoint(folder).hashes):
        with pytest.raises(CheckFailed, match=r"line ends of the base's config\.json .* -text"):
            checkpoint.require(other)
    setting_changed(folder)
    with pytest.raises(CheckFailed, match="not the base that was frozen"):
        Checkpoint(folder).require(frozen)


def test_weights_left_as_an_lfs_pointer_are_named_so(base, tmp_path):
    folder = shutil.copytree(base("llama"), tmp_path / "base")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(BadInput, match="git lfs pull"):
        Checkpoint(folder)


def test_a_dynamic_four_bit_checkpoint_loads_whatever_names_its_skipped_layers_have(base, tmp_path):
    folder = shutil.copytree(converted(Checkpoint(base("gemma3"))).folder, tmp_path / "base")
    [file], kept = folder.glob("*.safetensors"), "language_model.model.layers.1.mlp"
    tensors = {name: values for name, values in load_file(file).items() if not name.startswith(kept)}
    tensors |= {
        name: values for name, values in load_file(base("gemma3") / "model.safetensors").items() if kept in name
    }
    file.unlink()
    (folder / INDEX).unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def skipping(names):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"]["llm_int8_skip_modules"] = names
        (folder / "config.json").write_text(json.dumps(config))

    skipping(["lm_head", "vision_tower", kept])
    engine = start_engine(Checkpoint(folder), "float32", "cpu")
    skipping(["lm_head", "model.vision_tower", "model.language_model.layers.1.mlp"])  # as stock transformers needs
    assert not engine.plain and max(agreement.stage_gaps(engine, tmp_path / "edit")) < 1e-4


COMMIT = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository whose shards have unusual names, and the snapshot into which it is fetched."""
    remote, snapshot = tiny.save(tmp_path / "remote", "llama", shard="300KB"), tmp_path / COMMIT
    for file in remote.glob("model-*"):
        file.rename(remote / file.name.replace("model-", "model.safetensors-"))
    (remote / INDEX).write_text((remote / INDEX).read_text().replace('"model-', '"model.safetensors-'))
    (remote / "consolidated.safetensors").write_text("another program's copy")
    snapshot.mkdir()

    def download(_name, revision, allow_patterns, local_files_only=False, **_):
        for file in () if local_files_only else remote.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return remote, snapshot


@pytest.mark.parametrize(
    "present", [(), ("config.json", "tokenizer.json", INDEX, "*00001-of*"), ("config.json", "model*")]
)
def test_whatever_shards_the_index_names_are_fetched_even_into_a_partial_snapshot(hub, tmp_path, present):
    remote, snapshot = hub
    for pattern in present:
        for file in remote.glob(pattern):
            shutil.copy(file, snapshot)
    checkpoint = locate(Base(model="someone/tiny", revision=COMMIT), tmp_path)
    assert checkpoint.hashes == Checkpoint(remote).hashes and len(checkpoint.files) > 1
    assert not (snapshot / "consolidated.safetensors").exists()

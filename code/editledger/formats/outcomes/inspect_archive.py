"""Inspect's `.eval` files: ZIP archives whose members are packed with deflate or zstd."""

import io
import json
import struct
import sys
import zipfile
import zlib
from pathlib import Path

from editledger.errors import BadInput
from editledger.formats.rows import Row
from editledger.formats.tables import check_file, check_size

_ZSTD = 93  # ZIP's number for the method
_DAMAGED = (zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError)
_MALFORMED = (KeyError, TypeError, ValueError, RuntimeError)


def read_archive(path: Path) -> Row:
    """An `.eval` file in the shape of a JSON log. The samples' summaries hold all that is needed."""
    check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = set(archive.namelist())
            header = "header.json" if "header.json" in names else "_journal/start.json"
            journal = [name for name in names if name.startswith("_journal/summaries/")]
            parts = ["summaries.json"] if "summaries.json" in names else sorted(journal, key=_numerically)
            members = [archive.getinfo(name) for name in (header, *parts)]
            check_size(f"{path}, unpacked,", sum(member.file_size for member in members))
            log, *summaries = (json.loads(_unpack(path, archive, member)) for member in members)
            samples = [sample for part in summaries for sample in part]
            return Row(path, 1, log | {"eval": dict(log["eval"]), "samples": samples}, typed=True)
    except (*_DAMAGED, *_MALFORMED):
        raise BadInput(f"{path} is damaged, or is not an Inspect log. Copy it again.") from None


def _numerically(name: str) -> tuple[int, str]:
    return len(name), name


def _unpack(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type != _ZSTD:
        with archive.open(member) as file:
            return file.read(member.file_size)
    try:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
    except ImportError:
        raise BadInput(f"{path} is compressed with zstd: run `pip install 'editledger[inspect]'`.") from None
    # Inspect writes a large member as several frames, and zipfile stops after the first.
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field
        file.seek(sum(struct.unpack("<HH", file.read(4))), io.SEEK_CUR)
        packed = io.BytesIO(file.read(member.compress_size))
    try:
        data = zstd.ZstdFile(packed).read(member.file_size)
    except zstd.ZstdError as error:
        raise zipfile.BadZipFile from error
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile
    return data

"""Install a wheel, and the git repository, each in a new environment, and take every template from init to site.

python tools/install_check.py [--whole]

Task files are cut to their first rows unless --whole is given. Gemma's templates are left to the tests.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()


def call(*line: object, cwd: Path) -> str:
    done = subprocess.run([str(part) for part in line], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, line))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check(folder: Path, source: str, whole: bool) -> None:
    venv.create(folder / "env", with_pip=True)
    call(folder / "env/bin/pip", "install", "-c", ROOT / "constraints.txt", source, cwd=folder)
    command, work = folder / "env/bin/editledger", folder / "my work"
    call(command, "init", work, cwd=folder)
    templates = [
        path.parent.name
        for path in ROOT.glob("code/editledger/templates/*/entry.toml")
        if "gemma" not in path.parent.name
    ]
    for template in sorted(templates):
        call(command, "new", template, "--template", template, cwd=work)
        for name, rows in () if whole else (("questions-fit.jsonl", 80), ("questions-screen.jsonl", 8)):
            if (file := work / "materials" / name).exists():
                file.write_text("".join(file.read_text().splitlines(keepends=True)[:rows]))
        call(command, "freeze", template, cwd=work)
        print(
            f"  {template}: {json.loads(call(command, 'run', template, '--json', cwd=work))[0]['verdict']}", flush=True
        )
    for step in ("build", "verify", "site"):
        call(command, step, cwd=work)
    if not all(template in (work / "site/index.html").read_text() for template in templates):
        raise SystemExit("The index lacks an entry.")
    without_extra = subprocess.run(
        [command, "export", "adapter", "--out", "a.gguf"], cwd=work, capture_output=True, text=True
    )
    if without_extra.returncode != 2 or without_extra.stderr.count("\n") != 1:
        raise SystemExit(f"A missing extra was not explained in one line:\n{without_extra.stderr}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", scratch, ROOT, cwd=ROOT)
        for name, source in (("wheel", str(next(Path(scratch).glob("*.whl")))), ("git", f"git+{ROOT.as_uri()}")):
            print(name, flush=True)
            check(Path(scratch) / name, source, options.whole)

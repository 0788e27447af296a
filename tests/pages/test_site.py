"""The site: as files, and as a browser shows it."""

import json
import os
import shutil
import subprocess
import sys
import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import msgspec
import pytest
from test_pages import copy, scene  # noqa: F401

from editledger import BadInput
from editledger.experiments.programme import Programme
from editledger.record.files import sha256
from editledger.record.log import Record, records
from editledger.record.overview import Calibration, Champion, overview
from editledger.record.workspace import Workspace
from lab import CONFIRM, SCREEN, questions

# ruff: noqa: F811


@cache
def _drawn(lab):
    return lab.site(out=lab.root.parent / "published" / "under a path").index.parent


@pytest.fixture
def site(scene):
    return _drawn(scene)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_process_draws_the_same_bytes_without_torch(copy, site, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "editledger", "-C", copy.root, "site"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert " torch" not in done.stderr and "failing verification: damaged" in done.stdout
    assert contents(copy.root / "site") == contents(site)


def test_no_path_of_this_machine_is_published(scene, site):
    for name, data in contents(site).items():
        assert str(scene.root.parent).encode() not in data, name


def test_only_changed_pages_are_drawn_and_only_our_own_files_removed(copy, site):
    out = shutil.copytree(site, copy.root / "site")
    times = {path: path.stat().st_mtime_ns for path in out.rglob("*.html")}
    assert (copy.site().drawn, copy.site().kept) == (0, 10)
    assert times == {path: path.stat().st_mtime_ns for path in times}

    copy.note("invalid", "A loose cable.")
    (out / "entries/odd/index.html").unlink()
    (out / "entries/draft/mine.txt").write_text("kept")
    for name in ("draft", "broken"):
        shutil.rmtree(copy.root / "ledger" / name)
    assert copy.site().drawn == 2
    assert "A loose cable." in (out / "entries/invalid/index.html").read_text()
    assert not (out / "entries/broken").exists() and list(contents(out / "entries/draft")) == [Path("mine.txt")]


def test_an_unchanged_site_recomputes_nothing_and_still_sees_any_changed_byte(copy, site, monkeypatch):
    out = shutil.copytree(site, copy.root / "site")
    copy.site()
    with monkeypatch.context() as patch:
        patch.setattr("editledger.commands.publishing.audit_entry", None)
        again = copy.site()
    assert (again.drawn, again.kept, again.failing) == (0, 10, ["damaged"])

    (out / "entries/odd/index.html").write_text("Defaced.")
    assert copy.site().drawn == 1
    copy.write("pool.jsonl", questions("c", 201))
    assert '<td class="n">201</td>' in copy.site().index.read_text()
    rows = next(copy.root.glob("ledger/confirmed/observations/confirm-edit-*"))
    was = rows.stat()
    rows.write_bytes(rows.read_bytes().replace(b'"solved":1', b'"solved":0', 1))
    os.utime(rows, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert rows.stat().st_size == was.st_size and "confirmed" in copy.site().failing


def test_a_page_is_marked_once_its_evidence_changes(copy, site):
    out = shutil.copytree(site, copy.root / "site")
    (changed := next(copy.root.glob("ledger/assay/observations/assay-001-*"))).write_text("{}\n")
    assert copy.site().failing == ["assay", "damaged"]
    assert "fails verification" in (out / "entries/assay/index.html").read_text()
    assert not list(out.rglob(changed.name))


def test_a_record_that_makes_no_sense_stops_no_other_page(copy, site):
    shutil.copytree(site, copy.root / "site")
    other = Record(Workspace(copy.root), "frozen").frozen
    Record(Workspace(copy.root), "draft").append(msgspec.structs.replace(other, entry={"edit": 3}))
    assert copy.site().failing == ["damaged", "draft"]
    assert "cannot be read" in (copy.root / "site/entries/draft/index.html").read_text()


def test_nothing_is_read_or_written_outside(copy, site, tmp_path):
    out = shutil.copytree(site, copy.root / "site")
    (secret := tmp_path / "secret.txt").write_text('title = "not for the site"')
    for linked in (copy.root / "ledger/draft/entry.toml", next(copy.root.glob("ledger/invalid/observations/*"))):
        linked.unlink()
        linked.symlink_to(secret)
    manifest = json.loads((out / "editledger-site.json").read_text())
    manifest["../.."] = {"key": "", "files": {"secret.txt": sha256(secret.read_bytes())}}
    (out / "editledger-site.json").write_text(json.dumps(manifest))
    copy.site()
    assert secret.exists() and not any(b"not for the site" in data for data in contents(out).values())

    (out / "index.html").unlink()
    (out / "index.html").symlink_to(secret)
    for place in (out, copy.root / "ledger"):
        with pytest.raises(BadInput):
            copy.site(out=place)
    assert "not for the site" in secret.read_text()


def test_the_overview_counts_only_sound_entries_and_true_forecasts(scene):
    ledger = records(Workspace(scene.root))
    found = overview(ledger, [scene.show(name) for name in ledger], [])
    assert [(own.stage, [gain.entry for gain in own.gains]) for own in found.sets] == [
        ("screen", ["confirmed", "harmful"]),
        ("confirm", ["confirmed"]),
    ]
    assert found.champions == [Champion(Path(scene.model).name, 1, "confirmed", "solved", 1, 1, 0)]
    held = scene.show("assay").predictions[0].outcome == "held"
    assert found.calibration == [Calibration("another", 2, 0, 0), Calibration("tests", held, 3 - held, 1)]
    assert found.pretests == {scene.show("harmful").pretest["verdict"]: {"harmful": 1}}
    pools = Programme(Workspace(scene.root)).pools()
    assert [(pool.tasks, pool.fresh) for pool in pools] == [(200, 100)]


def test_the_line_of_champions_adds_up_its_gains(lab):
    lab.write("pool.jsonl", questions("c", 400))
    shares = []
    for generation, (name, recipe) in enumerate([("first", "writer-subspace"), ("second", "contrast")]):
        lab.freeze(lab.edit(name, recipe, stage=[SCREEN, CONFIRM | {"limit": 100}], base={"generation": generation}))
        lab.outcomes(name, "screen", lambda arm, i: arm == "edit")
        tasks = lab.outcomes(name, "confirm", lambda arm, i: arm == "edit" and i % 4 > 0).runs[-1].measures["tasks"]
        shares.append(sum(i % 4 > 0 for i in range(tasks.value)) / tasks.value)
        lab.promote(name)
    ledger = records(Workspace(lab.root))
    line = overview(ledger, [lab.show(name) for name in ledger], []).champions
    assert [(own.gain, own.total, own.drift) for own in line] == [
        (shares[0], shares[0], 0),
        (shares[1], sum(shares), 0),
    ]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A phone's tab, which fails the test on any error, dialog or request that leaves the machine."""
    tab, faults = browser.new_page(viewport={"width": 390, "height": 800}), []
    tab.on("console", lambda message: faults.append(message.text))
    for event in ("pageerror", "dialog", "requestfailed"):
        tab.on(event, lambda fault: faults.append(fault))
    tab.route(lambda url: urlparse(url).hostname not in (None, "127.0.0.1"), lambda route: route.abort())
    yield tab
    tab.close()
    assert faults == []


def test_every_page_fits_a_phone_and_every_link_leads_somewhere(page, site):
    pages = sorted(site.rglob("index.html"))
    assert len(pages) == 11
    for path in pages:
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        assert page.locator("svg:not([aria-label])").count() == 0
        for link in map(urlparse, page.evaluate("[...document.links].map(link => link.href)")):
            if link.hostname != "example.invalid":
                assert (target := Path(unquote(link.path))).is_file() and target.is_relative_to(site), link
                assert not link.fragment or f'id="{link.fragment}"' in path.read_text()


def test_a_users_text_stays_text_in_the_browser(page, site):
    page.goto((site / "entries/harmful/index.html").as_uri())
    text = page.inner_text("main")
    assert all(f"<script>alert({n})</script>" in text for n in (1, 2, 5))
    assert "<|channel>thought" in text and "[here](javascript:alert(3))" in text
    assert page.locator("main :is(script, img, [href^=javascript])").count() == 0
    assert page.locator(".prose em").first.inner_text() == "helps"


def test_the_first_screen_holds_the_verdict_and_plots_follow_the_theme(page, site):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto((site / "entries/confirmed/index.html").as_uri())
    for part in (".verdict", ".opening svg", ".brief > :last-child"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] <= 800, part
    inks = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        inks.add(ink := page.evaluate("getComputedStyle(document.body).color"))
        assert page.locator("svg text", has_text="edit").first.evaluate("text => getComputedStyle(text).fill") == ink
    assert len(inks) == 2


def test_the_index_filters_sorts_and_links_under_a_sub_path(page, site):
    def listed():
        return page.eval_on_selector_all("#entries tbody tr:visible", "rows => rows.map(row => row.dataset.name)")

    def follow(link):
        with page.expect_navigation():  # until it has loaded: leaving sooner would abort the request for its script
            page.click(link)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/{site.name}/")
        assert len(listed()) == 10
        for field, value, names in (
            ("verdict", "fails verification", ["damaged"]),
            ("author", "another", ["confirmed"]),
        ):
            page.select_option(f"[name={field}]", value)
            assert listed() == names
            page.select_option(f"[name={field}]", "")
        page.select_option("[name=model]", index=1)
        page.click("button[value=verdict]")
        assert listed()[0] == "confirmed" and len(rising := listed()) == 8
        page.click("button[value=verdict]")
        assert listed() == rising[::-1]
        page.fill("[name=search]", "ENTRY inval")
        assert listed() == ["invalid"] and page.inner_text("output") == "1 of 10"
        follow("#entries a:visible")
        assert page.inner_text(".verdict") == "invalid"
        for again in (page.go_back, page.reload):
            again()
            assert listed() == ["invalid"] and page.input_value("[name=search]") == "ENTRY inval"
        page.fill("[name=search]", "")
        assert listed() == rising[::-1]
        page.go_forward()
        follow("text=Ledger")
        assert page.inner_text("h1") == "The ledger"
        server.shutdown()

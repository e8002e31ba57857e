"""The labeling page, in headless Chromium."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfrobust

sync_api = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed.")


@pytest.fixture
def page():
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, errors = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


def add_classes(page, *names):
    for name in names:
        page.keyboard.type(f"{name}\n")
    page.keyboard.press("Escape")


def save_labels(page, path):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == path.name
    download.value.save_as(path)


def test_images_are_labeled_by_keyboard_and_trained_on(page, tmp_path, skip_extra_attacks):
    (pool := tmp_path / "pool").mkdir()
    for index in range(60):
        pixels = np.random.default_rng(index).integers(100, size=(8, 8)) + 150 * (index % 2)
        Image.fromarray(np.uint8(pixels)).save(pool / f"{index}.png")
    path = tmp_path / "labels.csv"
    table = tfrobust.suggest_examples(data=pool, label_budget=20, out=path)
    expected = [int(name.removeprefix("pool/").removesuffix(".png")) % 2 for name in table.input]

    page.goto(path.with_suffix(".html").as_uri())
    add_classes(page, "dark", "light, 1")
    for index, label in enumerate(expected):
        if index == 5:
            page.keyboard.press(str(2 - label))
            page.keyboard.press("Backspace")
        if index == 12:
            page.reload()
            assert page.inner_text("#progress") == "12 of 20 labeled"
        page.keyboard.press(str(1 + label))
    assert page.evaluate("document.querySelector('#example img').naturalWidth") == 8
    save_labels(page, path)

    assert pd.read_csv(path).label.tolist() == [["dark", "light, 1"][k] for k in expected]
    options = {"epsilon": 0.05, "method": "supervised", "steps": 40, "attacks": "none"}
    report = tfrobust.train(data=path, run_dir=tmp_path / "run", **options)
    assert (report.clean_accuracy, report.examples, report.training["labels"]) == (1, 4, 16)


def test_the_text_of_rows_and_classes_stays_text(page, tmp_path):
    cells = ["</script><img src=x onerror=alert(1)>", '=1+1,"é"\nb']
    pool = pd.DataFrame({"<b>kind</b>": cells * 5, "size": np.arange(10) / 3})
    tfrobust.suggest_examples(data=pool, label_budget=4, out=(path := tmp_path / "labels.csv"))
    before = pd.read_csv(path, dtype=str)

    page.goto(path.with_suffix(".html").as_uri())
    add_classes(page, "=<i>a</i>")
    for cell in before["<b>kind</b>"]:
        assert page.inner_text("dd >> nth=0") == cell
        page.click("#classes button >> nth=0")
    assert page.locator("#example img, #example b, #classes i").count() == 0
    save_labels(page, path)
    pd.testing.assert_frame_equal(pd.read_csv(path, dtype=str), before.assign(label="'=<i>a</i>"))

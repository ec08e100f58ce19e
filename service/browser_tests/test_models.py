"""Storing models, their versions, and links to them."""

import shutil

import pytest
from playwright.sync_api import expect

from browsing import cells, drop, field, press, scaling, store, visit, wait_for_model
from console_models import picture_classifier


def versions(server, name):
    described = server.client.get(f"/v1/models/{name}").json()
    return [each["version"] for each in described["versions"]], described["defaultVersion"]


def expect_factor(page, factor):
    field(page).fill("[[1, 1, 1]]")
    page.click("#send")
    expect(cells(page)).to_have_text([str(factor)] * 3)


def test_the_page_follows_another_clients_upload(page, server):
    visit(page, server, "shared", scaling(1))
    expect_factor(page, 1)
    store(server, "shared", scaling(2))
    store(server, "shared", scaling(3))
    expect(page.locator("#summary")).to_contain_text("version 3")
    expect(page.get_by_role("link", name="shared")).to_contain_text("version 3")
    expect(cells(page)).to_have_count(0)
    expect_factor(page, 3)


def test_stage_open_promote_and_remove(page, server):
    visit(page, server, "rolled", scaling(1))
    drop(page, {"model.json": scaling(2)})
    page.get_by_label("Name for model.json").fill("rolled")
    expect(page.locator("#upload")).to_contain_text("the next version of rolled")
    page.uncheck("#activate")
    page.click("#store")
    expect(page.locator("#summary")).to_contain_text("version 2 (the default is 1)")
    expect(page.get_by_label("Open version 2")).to_contain_text("staged")
    expect_factor(page, 2)
    page.get_by_label("Open version 1").click()
    expect(page.locator("#summary")).to_contain_text("version 1 ·")
    expect_factor(page, 1)

    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Remove version 2")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Promote version 2")
    expect(page.locator("#summary")).to_contain_text("version 1 (the default is 2)")
    assert versions(server, "rolled") == ([1, 2], 2)
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Remove version 1")
    expect(page.locator("#summary")).to_contain_text("version 2 ·")
    assert versions(server, "rolled") == ([2], 2)


def test_every_dropped_model_is_stored_or_has_its_error(page, server):
    visit(page, server, "affine")
    drop(page, {"first one.json": scaling(1), "notes.txt": b"not a model", "second.json": scaling(2)})
    page.click("#store")
    expect(page.locator(".upload small").last).to_have_text("Stored as version 1.")
    expect(page.locator(".upload:has(.error) b")).to_have_text("notes.txt")
    assert versions(server, "first_one") == versions(server, "second") == ([1], 1)


def test_a_name_without_ascii_letters_has_to_be_given(page, server):
    visit(page, server, "affine")
    drop(page, {"模型.json": scaling(1)})
    expect(page.locator(".upload .error")).to_contain_text("Give it a name")
    page.click("#store")
    page.get_by_label("Name for 模型.json").fill("moxing")
    page.click("#store")
    wait_for_model(page, "moxing")
    assert server.client.get("/v1/models/_").status_code == 404


@pytest.mark.parametrize("way", ["folder", "archive", "files"])
def test_a_model_of_several_files(page, server, tmp_path, way):
    folder = picture_classifier(tmp_path / f"as-{way}")
    (folder / f"{'ü' * 100}.txt").write_text("A long name, for the archive's headers.")
    visit(page, server, "affine")
    if way == "folder":
        page.set_input_files("#folder", folder)
    elif way == "archive":
        page.set_input_files("#file", shutil.make_archive(folder, "gztar", folder))
    else:
        drop(page, {path.name: path.read_bytes() for path in folder.iterdir()})
        page.check("#together")
        page.locator(".upload input").fill(folder.name)
    page.click("#store")
    wait_for_model(page, folder.name)
    expect(page.locator(".field b")).to_have_text("image")
    described = server.client.get(f"/v1/models/{folder.name}").json()
    assert described["size"] == sum(path.stat().st_size for path in folder.iterdir())


def test_a_link_to_an_unknown_model_opens_no_other(page, server):
    page.goto(f"{server.url}/#later")
    expect(page.locator("#empty")).to_have_text("This server has no model called later.")
    expect(page.locator("aside")).to_be_hidden()
    store(server, "later", scaling(1))
    wait_for_model(page, "later")
    page.goto(f"{server.url}/#later@7")
    expect(page.locator("#empty")).to_have_text("later has no version 7.")


def test_choosing_by_keyboard_keeps_the_focus(page, server):
    visit(page, server, "other", scaling(1))
    page.get_by_role("link", name="affine").press("Enter")
    wait_for_model(page, "affine")
    expect(page.get_by_role("link", name="affine")).to_be_focused()

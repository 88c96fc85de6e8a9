"""The chat page, driven in headless Chromium against a real server."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

from tests.checkpoints import ROOT
from tests.helpers import need
from tests.server.browser import LAN_NAME, Actor, chromium
from tests.server.hostile import HOSTILE
from tests.serving import Server, eventually

pytestmark = pytest.mark.slow

STORED = ROOT / "tests/stored"
PATIENCE = 60_000
# These stand in for another release of the page.
WRITE_DATABASE = """async ({version, stores}) => {
    const request = indexedDB.open("bonsai-mlx", version);
    request.onupgradeneeded = () => {
        for (const [name, entries] of Object.entries(stores)) {
            const store = request.result.createObjectStore(name);
            for (const [key, value] of Object.entries(entries)) store.put(value, key);
        }
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
    request.result.close();
}"""
READ_DATABASE = """async () => {
    const answer = (asked) => new Promise((give) => (asked.onsuccess = () => give(asked.result)));
    const database = await answer(indexedDB.open("bonsai-mlx"));
    const stores = {};
    for (const name of database.objectStoreNames) {
        const store = database.transaction(name).objectStore(name);
        const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(answer));
        stores[name] = Object.fromEntries(keys.map((key, n) => [key, values[n]]));
    }
    database.close();
    return {version: database.version, stores};
}"""


class Tab:
    def __init__(self, page):
        self.page = page
        self.prompt, self.notices = page.locator("#prompt"), page.locator("#notices")
        self.questions = page.locator(".bubble")
        self.answers = page.locator(".assistant > .markdown")
        self.last = page.locator("article").last
        self.titles = page.locator("#chats a")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def open(self, url, model="demo"):
        self.page.goto(url)
        expect(self.page.locator("#model")).to_have_text(model)
        return self

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def ask(self, text):
        count = self.answers.count()
        self.send(text)
        expect(self.answers).to_have_count(count + 1)
        expect(self.last).to_have_attribute("aria-busy", "false")

    def pick(self, label, *files):
        with self.page.expect_file_chooser() as chooser:
            self.button(label).click()
        chooser.value.set_files(files)

    def download(self, label="Export"):
        with self.page.expect_download() as download:
            self.button(label).click()
        return download.value.path()

    def stored(self):
        return self.page.evaluate(READ_DATABASE)

    def has_stored(self, text):
        eventually(lambda: text in json.dumps(self.stored()))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need("chromium")
    expect.set_options(timeout=PATIENCE)
    with chromium(tmp_path_factory.mktemp("home")) as made:
        yield made


@pytest.fixture(scope="module")
def shared_server(browser, tmp_path_factory):
    """A server that starts after the browser, and so in the browser's network namespace."""
    with Actor(tmp_path_factory.mktemp("actor"), "--allow-host", LAN_NAME) as made:
        yield made


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.forget()


@pytest.fixture
def new_tab(browser):
    """Tabs of one new profile. No script may fail, and nothing may be asked of another host."""
    contexts, faults = [], []

    def make(**device):
        if not contexts:
            # With no GPU, an animation would keep a core busy.
            contexts.append(browser.new_context(reduced_motion="reduce", **device))
            contexts[0].set_default_timeout(PATIENCE)
        page = contexts[0].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", note)
        return Tab(page)

    def note(request):
        if not re.match(rf"(blob:)?http://(127\.0\.0\.1|{LAN_NAME}):", request.url):
            faults.append(request.url)

    yield make
    contexts[0].close()
    assert faults == []


@pytest.fixture
def tab(new_tab, server):
    return new_tab(permissions=["clipboard-read", "clipboard-write"]).open(server.url)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_the_model_answers_and_the_page_shows_the_server_s_counts(tab, server):
    tab.ask("What is 2 + 2?")
    expect(tab.answers).to_have_text(["2 + 2 = 4."])
    usage = server.ask("/v1/chat/completions", {"messages": [user("What is 2 + 2?")]})[1]["usage"]
    figures = rf"^{usage['completion_tokens']} tokens · [\d.]+ tokens/s$"
    expect(tab.last.locator(".figures")).to_have_text(re.compile(figures))
    expect(tab.page.locator("#context")).to_have_text(f"{usage['total_tokens']} of 4,096 tokens")


def test_a_hybrid_thinks_until_it_is_told_not_to_and_samples_to_suit(new_tab):
    with Server("--temp", 0, "--threads", 1, model=ROOT / "tests/toy_hybrid.gguf") as server:
        tab = new_tab().open(server.url, "toy_hybrid")
        penalty = tab.page.get_by_label("Presence penalty")
        for thinks, usual, country in ((True, "1", "France"), (False, "1.5", "Japan")):
            expect(tab.button("Think")).to_have_attribute("aria-pressed", str(thinks).lower())
            tab.ask(f"What is the capital of {country}?")
            expect(tab.answers.last).to_contain_text(f"The capital of {country} is")
            expect(tab.last.locator("summary")).to_be_visible(visible=thinks)
            tab.button("Settings").click()
            expect(penalty).to_have_attribute("placeholder", usual)
            tab.button("Cancel").click()
            tab.button("Think").click()


def test_a_reply_is_rendered_as_it_streams_with_its_thinking_folded(tab, server):
    code = "if a < b:\n    print(a)"
    server.will_say(
        "<think>\nA *list*.",
        "\n</think>\n\n1. **oak**\n\n2",
        f". elm\n\n```py\n{code}",
        "\n```\nSee [this][1].\n\nAnd\n\n[1]: https://trees.invalid",
    )
    tab.button("Think").click()
    tab.send("Trees?")
    expect(tab.last.get_by_text("Thinking…")).to_be_visible()
    expect(tab.last.locator("details em")).to_be_hidden()
    assert server.heard["think"] is True
    server.go_on()
    expect(tab.answers.locator("strong")).to_have_text("oak")
    expect(tab.answers).to_have_text("oak 2", use_inner_text=True)
    server.go_on()
    expect(tab.answers.locator("code .k")).to_have_text("if")
    expect(tab.answers.locator("ol").first.locator("li")).to_have_text(["oak", "elm"])
    server.go_on()
    expect(tab.answers.get_by_role("link", name="this")).to_be_visible()

    tab.last.locator("summary").click()
    expect(tab.last.locator("details em")).to_have_text("list")
    tab.button("Copy code").click()
    eventually(lambda: tab.page.evaluate("navigator.clipboard.readText()") == code)


@pytest.mark.parametrize("opening", ["", "```\n"], ids=["paragraphs", "one block"])
def test_a_long_reply_costs_the_server_a_bounded_multiple_of_its_length(tab, opening):
    sent = []
    tab.page.on("request", lambda request: sent.append(len(request.post_data or "")))
    line = "Oak, ash and elm. " * 5 + "\n\n"
    lines_shown = tab.page.evaluate(
        """async ([text, line]) => {
            const pause = setTimeout;
            window.setTimeout = (then) => then();  // As if each line took longer than the pause.
            const markdown = new (await import("./page/views/markdown.js")).Markdown();
            document.body.append(markdown.element);
            const shown = () => markdown.element.textContent.split("Oak").length - 1;
            for (let count = 1; count <= 120; count++) {
                markdown.show((text += line), true);
                while (shown() < 5 * count) await new Promise((then) => pause(then));
            }
            return shown() / 5;
        }""",
        [opening, line],
    )
    # The whole text at every line would be 60 times its length.
    assert lines_shown == 120 and 1 < sum(sent) / (120 * len(line)) < (20 if opening else 3)


def test_stop_keeps_the_words_and_frees_the_server_and_continue_goes_on(tab, server):
    server.will_say("One, two", ", never")
    tab.send("Count.")
    expect(tab.answers).to_have_text(["One, two"])
    left = server.log.count("route=/page/reply")
    tab.button("Stop").click()
    expect(tab.last).to_contain_text("Stopped.")
    eventually(lambda: server.log.count("route=/page/reply") > left)
    server.forget()

    server.will_say(", three.")
    tab.button("Continue").click()
    expect(tab.answers).to_have_text(["One, two, three."])
    assert server.heard["messages"] == [user("Count."), assistant("One, two")]
    assert server.heard["continue_final_message"]


def test_an_edit_or_a_second_try_is_a_new_version_and_the_old_ones_stay(tab, server):
    for question, answer in (("Oak?", "Yes."), ("Elm?", "No.")):
        server.will_say(answer)
        tab.ask(question)
    server.will_say("Perhaps.")
    tab.button("Regenerate").click()
    expect(tab.answers).to_have_text(["Yes.", "Perhaps."])
    assert server.heard["messages"] == [user("Oak?"), assistant("Yes."), user("Elm?")]

    server.will_say("Never.")
    tab.page.get_by_title("Edit").first.click()
    tab.page.get_by_label("Edited message").fill("Ash?")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["Never."])
    assert server.heard["messages"] == [user("Ash?")]

    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["Yes.", "Perhaps."])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["Yes.", "No."])
    expect(tab.questions).to_have_text(["Oak?", "Elm?"])


def test_chats_settings_a_draft_and_half_a_reply_survive_a_reload(tab, server):
    tab.button("Settings").click()
    tab.page.get_by_label("System prompt").fill("Be brief.")
    tab.page.get_by_label("Start new chats").check()
    tab.page.get_by_label("Temperature").fill("0")
    tab.button("Save").click()
    server.will_say("**Yes.**")
    tab.ask("Oak?")
    tab.button("New chat").click()
    expect(tab.questions).to_have_count(0)
    server.will_say("Half of", " it")
    tab.send("Elm?")
    tab.prompt.fill("And ash")
    tab.has_stored("Half of")

    tab.page.reload()
    expect(tab.titles).to_have_text(["Elm?", "Oak?"])
    expect(tab.answers).to_have_text(["Half of"])
    expect(tab.button("Continue")).to_be_visible()
    expect(tab.prompt).to_have_value("And ash")
    server.forget()
    tab.page.get_by_label("Search chats").fill("yes")
    expect(tab.titles).to_have_text(["Oak?"])
    tab.titles.click()
    expect(tab.answers.locator("strong")).to_have_text("Yes.")
    tab.ask("What is 2 + 2?")
    assert server.heard["messages"][0] == {"role": "system", "content": "Be brief."}
    assert server.heard["temperature"] == 0


@pytest.mark.slow
def test_the_page_opens_without_the_key_and_asks_until_it_is_right(new_tab, tmp_path):
    with Actor(tmp_path, "--api-key", "clé") as server:
        for route in ("model", "reply", "markdown"):
            assert server.ask(f"/page/{route}", {})[0] == 401
        tab = new_tab()
        tab.page.goto(server.url)
        key, wrong = tab.page.locator("[name=key]"), tab.page.get_by_text("That key is wrong.")
        expect(key).to_be_focused()
        expect(wrong).to_be_hidden()
        key.fill("guess")
        key.press("Enter")
        expect(wrong).to_be_visible()
        tab.button("Cancel").click()
        expect(tab.notices).to_contain_text("The API key is missing or wrong.")

        tab.send("What is 2 + 2?")
        key.fill("clé")
        key.press("Enter")
        expect(tab.answers).to_have_text(["2 + 2 = 4."])
        tab.open(server.url)
        tab.button("Settings").click()
        tab.button("Forget the API key").click()
        eventually(lambda: tab.stored()["stores"]["settings"] == {})


@pytest.mark.slow
def test_a_server_that_goes_away_leaves_the_words_so_far_and_a_way_on(new_tab, tmp_path):
    with Actor(tmp_path) as server:
        tab = new_tab().open(server.url)
        server.will_say("One, two", ", never")
        tab.send("Count.")
        expect(tab.answers).to_have_text(["One, two"])
    expect(tab.last.locator(".error")).to_contain_text("The connection to the server was lost")
    tab.ask("What is 2 + 2?")
    expect(tab.last.locator(".error")).to_contain_text("The server cannot be reached")

    with Actor(tmp_path, "--port", server.port, "--think", "--max-tokens", 99) as server:
        server.will_say("Four.")
        tab.button("Try again").click()
        expect(tab.answers).to_have_text(["One, two", "Four."])
        # The page has taken up the new server's flags.
        expect(tab.button("Think")).to_have_attribute("aria-pressed", "true")
        assert server.heard["max_tokens"] == 99


def test_html_and_script_links_stay_text_and_the_content_policy_backs_that_up(tab, server):
    server.will_say("\n\n".join(HOSTILE))
    tab.ask(HOSTILE[1])
    expect(tab.answers.locator("math").first).to_be_visible()
    for text in HOSTILE[:5]:
        expect(tab.answers).to_contain_text(text)
    expect(tab.questions).to_have_text([HOSTILE[1]])
    expect(tab.titles).to_have_text([HOSTILE[1]])
    expect(tab.page.locator("#thread :is(img, script, style, iframe, b)")).to_have_count(0)
    links = tab.answers.locator("[href]:not(use)").evaluate_all("all => all.map(a => a.protocol)")
    assert set(links) == {"http:"}

    refused = tab.page.evaluate(
        """async () => {
            const seen = new Set();
            onsecuritypolicyviolation = (event) => seen.add(event.effectiveDirective);
            try { document.body.innerHTML = "<b>" } catch {}
            const script = document.createElement("script");
            script.append("window.ran = 1");
            document.body.append(script);
            new Image().src = "data:image/png;base64,AAAA";
            while (seen.size < 2) await new Promise((then) => setTimeout(then, 10));
            return [...seen];
        }"""
    )
    assert set(refused) == {"require-trusted-types-for", "img-src"}
    assert tab.page.evaluate("window.ran") is None


def test_a_chat_outlives_the_context_and_a_message_that_cannot_fit_says_so(tab, server):
    server.will_say("Read.")
    tab.ask("§" * 1500)
    expect(tab.last).not_to_contain_text("The context is full")
    tab.ask("¶" * 1500)
    expect(tab.last).to_contain_text("the model no longer sees the first turn.")
    tab.ask("§" * 5000)
    expect(tab.last.locator(".error")).to_contain_text("4,096")


def test_text_files_are_attached_as_people_save_them_and_others_are_refused(tab, server, tmp_path):
    files = {
        "plain.txt": "Été\r\n".encode("utf-8-sig"),
        "wide.txt": "Été\r\n".encode("utf-16"),
        "picture.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "huge.txt": b"a" * 4_000_001,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    tab.pick("Attach text files", *(tmp_path / name for name in files))
    expect(tab.notices).to_contain_text("huge.txt is over the limit of 4 MB.")
    expect(tab.notices).to_contain_text("picture.png is not text")
    server.will_say("Summer.")
    tab.ask("Translate.")
    parts = [f'<file name="{name}.txt">\nÉté\n\n</file>' for name in ("plain", "wide")]
    assert server.heard["messages"] == [user("\n".join([*parts, "Translate."]))]
    expect(tab.page.locator(".user summary")).to_have_text(["plain.txt", "wide.txt"])
    expect(tab.questions).to_have_text(["Translate."])


def test_a_saved_chat_comes_in_goes_on_and_goes_out_to_python(tab, server, demo):
    saved = json.loads((STORED / "chat.json").read_text())
    tab.pick("Import chats", STORED / "chat.json")
    folds = ["System prompt", "Thoughts", "Called get_weather", "Tool result"]
    expect(tab.page.locator("summary:visible")).to_have_text(folds)
    assert tab.download().read_bytes() == (STORED / "chat.json").read_bytes()

    server.will_say("Yes.")
    tab.ask("Cold?")
    chat = demo.chat()
    chat.load(tab.download())
    assert chat.messages == [*saved, user("Cold?"), assistant("Yes.")]


def test_an_import_keeps_what_the_page_has_no_use_for(tab, tmp_path):
    picture = {"type": "image_url", "image_url": {"url": "http://pictures.invalid/a.png"}}
    call = {"function": {"name": "find", "arguments": {"id": 2**64 + 1}}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}], "name": "\ud800"},
        user([picture, {"type": "text", "text": "This?"}]),
        assistant(""),
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "system", "content": "Be briefer."},
    ]
    saved = {"model": "ternary-8b", "messages": messages}
    (tmp_path / "odd.json").write_text(json.dumps(saved), "utf-16")
    tab.pick("Import chats", tmp_path / "odd.json")
    tab.has_stored("Be briefer.")
    tab.page.reload()
    expect(tab.questions).to_have_text(["This?"])
    assert json.loads(tab.download().read_text()) == saved


def test_a_file_that_is_no_chat_is_refused_by_name(tab, tmp_path):
    cases = {
        "[1,": "is not a saved chat",
        "null": "does not hold a list of messages",
        "[null]": "needs one of the roles",
        '[{"role": "user", "content": [null]}]': "needs text or a list of parts",
        '[{"role": "assistant", "tool_calls": 1}]': "needs its tool_calls",
        "[" * 99 + "]" * 99: "is nested over 64 deep",
        json.dumps([user("")] * 10_001): "is over the limit of 10,000 messages",
    }
    for n, text in enumerate(cases):
        (tmp_path / f"{n}.json").write_text(text)
    tab.pick("Import chats", *sorted(tmp_path.iterdir()))
    for n, reason in enumerate(cases.values()):
        expect(tab.notices).to_contain_text(f"{n}.json {reason}")
    assert tab.stored()["stores"]["chats"] == {}


def test_two_tabs_keep_in_step_and_neither_writes_over_the_other(tab, new_tab, server):
    server.will_say("Yes.")
    tab.ask("Oak?")
    other = new_tab().open(tab.page.url)
    server.will_say("Half of", " it")
    tab.send("Elm?")
    expect(other.answers).to_have_text(["Yes.", "Half of"])
    # A rename that meets one of the first tab's writes becomes the copy; otherwise that tab's does.
    other.page.get_by_label("Title of this chat").fill("Trees")
    other.page.keyboard.press("Enter")
    expect(other.titles).to_have_count(2)
    server.go_on()
    tab.has_stored("Half of it")
    expect(tab.answers).to_have_text(["Yes.", "Half of it"])
    titles = {chat["title"] for chat in tab.stored()["stores"]["chats"].values()}
    assert titles in ({"Trees", "Oak? (copy)"}, {"Trees (copy)", "Oak?"})

    tab.button("Delete").click()
    expect(other.titles).to_have_count(1)
    tab.button("Undo").click()
    expect(other.titles).to_have_count(2)


def test_a_full_quota_loses_nothing_and_the_chat_is_saved_once_there_is_room(
    new_tab, server, tmp_path
):
    tab = new_tab()
    tools = tab.page.context.new_cdp_session(tab.page)
    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1_000_000})
    tab.open(server.url).pick("Import chats", STORED / "chat.json")
    tab.has_stored("Oslo")
    before = tab.stored()

    large = [user("Oak?") | {"noise": random.Random(0).randbytes(1_000_000).hex()}]
    (tmp_path / "large.json").write_text(json.dumps(large))
    tab.pick("Import chats", tmp_path / "large.json")
    expect(tab.notices).to_contain_text("not saved. The browser has no room left.")
    assert tab.stored() == before
    assert json.loads(tab.download("Export them").read_text()) == large

    tools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    tab.has_stored("noise")


def test_a_newer_version_s_data_is_left_alone_and_the_page_still_works(tab, new_tab, server):
    server.will_say("Yes.")
    tab.ask("Oak?")
    tab.has_stored("Yes.")
    newer = new_tab()
    newer.page.goto(f"{server.url}/health")
    newer.page.evaluate(WRITE_DATABASE, {"version": 1000, "stores": {"future": {"a": 1}}})
    before = newer.stored()

    for older in (tab, new_tab().open(server.url)):
        older.ask("Elm?")
        expect(older.answers.last).to_have_text("Yes.")
        expect(older.notices).to_contain_text("not saved. A newer bonsai-mlx")
    assert newer.stored() == before and len(before["stores"]["chats"]) == 1


def test_what_an_earlier_release_stored_still_opens(new_tab, server):
    tab = new_tab()
    tab.page.goto(f"{server.url}/health")
    tab.page.evaluate(WRITE_DATABASE, json.loads((STORED / "page.json").read_text()))
    tab.open(server.url)
    expect(tab.prompt).to_have_value("A draft")
    expect(tab.page.locator("#attachments")).to_have_text("notes.txt")
    expect(tab.page.locator("html")).to_have_css("color-scheme", "dark")
    expect(tab.titles).to_have_text(["Oak?", "chat"])
    tab.titles.last.click()
    expect(tab.questions).to_have_text(["Weather in Oslo?"])
    assert tab.download().read_bytes() == (STORED / "chat.json").read_bytes()

    tab.titles.first.click()
    expect(tab.last).to_contain_text("Stopped.")
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["A tree."])
    tab.ask("What is 2 + 2?")
    assert server.heard["messages"][0]["content"] == "Be brief."
    assert (server.heard["temperature"], server.heard["think"]) == (0.25, True)


def test_the_keyboard_alone_is_enough(tab, server):
    keyboard = tab.page.keyboard
    server.will_say("One", " more")
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    expect(tab.answers).to_have_text(["One"])
    assert server.heard["messages"] == [user("a\nb")]
    keyboard.press("Escape")
    expect(tab.last).to_contain_text("Stopped.")
    keyboard.press("ArrowUp")
    expect(tab.page.get_by_label("Edited message")).to_be_focused()
    keyboard.press("Escape")
    expect(tab.prompt).to_be_focused()
    keyboard.press("Control+Shift+O")
    expect(tab.questions).to_have_count(0)
    keyboard.press("Control+k")
    expect(tab.page.get_by_label("Search chats")).to_be_focused()


def test_a_phone_on_the_local_network_fits_follows_the_reply_and_copies(new_tab, server):
    tab = new_tab(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True)
    tab.open(server.url.replace("127.0.0.1", LAN_NAME))
    assert tab.page.evaluate("navigator.clipboard") is None
    wide = "w" * 120
    server.will_say("Line\n\n" * 30, f"{wide}\n\n|{wide}|\n|-|\n\n```\n{wide}\n```")
    tab.send("Enter is a new line")
    expect(tab.prompt).to_have_value("Enter is a new line\n")
    tab.button("Send").tap()
    expect(tab.answers.locator("p").nth(29)).to_be_in_viewport()
    scroller = tab.page.locator("#scroller")
    scroller.evaluate("node => node.scrollTo(0, 0)")
    expect(tab.button("Go to the end")).to_be_visible()
    server.go_on()
    expect(tab.last).to_have_attribute("aria-busy", "false")
    expect(tab.answers.locator("pre")).to_have_text(wide)
    assert scroller.evaluate("node => [node.scrollTop, node.scrollWidth <= 360]") == [0, True]

    tab.button("Copy code").tap()
    tab.prompt.press("Control+v")
    expect(tab.prompt).to_have_value(wide)
    expect(tab.titles).to_be_hidden()
    tab.button("Chats").tap()
    expect(tab.titles).to_be_visible()

"""The status page in Chromium, before a real gateway and scripted attention services."""

import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from moesplit.v1 import inference_pb2 as pb
from tests.support.gateway.browser import behind_prefix, chromium
from tests.support.gateway.scripted import Scripted, info_for, scripted
from tests.support.models.images import picture, saved
from tests.support.models.tiny import TEMPLATE
from tests.support.services import Services

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<b>bold</b> &amp;"
KEY = "sésame"
LAYERS, EXPERTS = 61, 384
# The page takes its rates from the server's clock, so polling faster changes no figure.
HASTE = "{ const wait = setTimeout; window.setTimeout = (work, ms) => wait(work, ms / 10); }"


def busy_status():
    node = {"experts_assigned": 9, "experts_held": 7, "held_bytes": 3 << 30, "load": 0.5}
    return pb.GetStatusResponse(
        experts=LAYERS * EXPERTS,
        nodes=[
            {"name": name, "state": "STATE_SERVING", "memory_bytes": 4 << 30, **node}
            for name in (MARKUP, "birch")
        ],
        activity={
            "instance_id": "first",
            "kv_pages": {"capacity": 200, "used": 30, "cached": 20},
            "states": {"capacity": 10, "used": 1, "cached": 3},
        },
    )


def get_status(service, request, context):
    """Each call is a second later, with 50 more steps of 10 ms and a token each."""
    if service.status is None:
        return super(Scripted, service).GetStatus(request, context)
    if service.status.HasField("activity"):
        gains = {"uptime_s": 1, "steps": 50, "generated_tokens": 50, "computed_tokens": 80}
        for name, gain in (gains | {"attention_s": 0.15, "hop_s": 0.05, "experts_s": 0.3}).items():
            setattr(service.status.activity, name, getattr(service.status.activity, name) + gain)
        service.status.expert_load.CopyFrom(
            pb.ExpertLoad(first_layer=3, experts_per_layer=EXPERTS, tokens=service.tokens.tobytes())
        )
    return service.status


def reset(service):
    service.status, service.tokens = busy_status(), np.full((LAYERS, EXPERTS), 100, "<u8")
    service.script, service.finishes = ["why ", "not</think>", MARKUP, " é"], True
    service.cancelled.clear()
    return service


@contextmanager
def attention(services):
    info = info_for(TEMPLATE + "<think>")
    info.name = MARKUP
    with scripted(services, [], info=info) as service:
        yield reset(service)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scripted, "GetStatus", get_status)
        yield browser


@pytest.fixture(scope="module")
def running(browser):
    with Services() as services, attention(services) as service:
        service.url = services.gateway(service.address).address
        yield service


@pytest.fixture
def service(running):
    return reset(running)


@pytest.fixture
def page(browser):
    """No script may fail, or break the content security policy."""
    page, complaints = browser.new_page(), []
    page.add_init_script(HASTE)
    page.on("pageerror", complaints.append)
    page.on("console", lambda line: "Policy" in line.text and complaints.append(line.text))
    yield page
    page.close()
    assert not complaints


def shows(page, selector, *texts):
    for text in texts:
        expect(page.locator(selector)).to_contain_text(text, use_inner_text=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_it_shows_the_figures_and_names_stay_text(page, service):
    page.goto(service.url)

    shows(page, "#speed", "50.0 generated", "80.0 with prompts")
    shows(page, "#step", "10.0 ms at present", "Attention 3.0 ms · 30%", "Hop 1.0 ms · 10%")
    shows(page, "#cache", "25% of 200 KV pages", "Free 150", "40% of 10 recurrent states")
    shows(page, ".node >> nth=0", MARKUP, "serving", "3.0 GiB of 4.0 GiB", "7 of 9 experts")
    shows(page, "#top", MARKUP, "ready")


def test_it_shows_experts_on_the_device_only_where_there_are_some(page, service):
    page.goto(service.url)
    shows(page, "#top", "ready")
    expect(page.locator("#device")).to_be_hidden()

    counts = {"hits": 90, "misses": 10, "fills": 1234, "filled_bytes": 2 << 30}
    experts = pb.DeviceExperts(slots=LAYERS * EXPERTS // 4, streamed_bytes=5 << 20, **counts)
    service.status.device_experts.CopyFrom(experts)

    shows(page, "#device", "90% hits", "Cached 25%", "Fills 1,234 · 2.0 GiB", "Streamed 5.0 MiB")


def test_it_follows_a_lost_node_a_restart_and_an_old_release(page, service):
    service.status.activity.generated_tokens = 10**6
    page.goto(service.url)
    shows(page, "#speed", "50.0 generated")

    service.status.nodes[1].MergeFrom(pb.NodeStatus(state="STATE_DOWN", problem="is down (why)"))
    shows(page, ".node >> nth=1", "It is down (why)")
    shows(page, "#health", "degraded")

    # Its uptime is no lower, as when it restarted between two distant polls.
    restarted = busy_status()
    restarted.activity.instance_id = "second"
    restarted.activity.uptime_s = service.status.activity.uptime_s + 5
    restarted.activity.generated_tokens = 2 * 10**6
    service.status = restarted
    shows(page, "#health", "ready")
    shows(page, "#speed", "50.0 generated", "peak 50.0")

    service.status = pb.GetStatusResponse(problem="it is loading")
    shows(page, "#notice", "is not ready: it is loading")
    expect(page.locator("#load")).to_be_hidden()
    expect(page.locator("#figures")).not_to_contain_text(re.compile(r"\d|NaN"))


def test_it_shows_every_service_and_says_what_has_gone(page, service, services):
    with attention(services) as other:
        other.status.activity.kv_pages.capacity = 500
        gateway = services.gateway(f"{service.address},{other.address}")
        page.goto(gateway.address)
        expect(page.locator(".node")).to_have_count(4)
        page.get_by_role("combobox").select_option(other.address)
        shows(page, "#cache", "of 500 KV pages")

    shows(page, "#notice", f"{other.address} does not answer")
    states = ["ready", "ready", "serving", "serving", "unreachable", "unknown", "unknown"]
    expect(page.locator("#topology .state")).to_have_text(states)
    expect(page.locator("#figures")).not_to_contain_text(re.compile(r"\d|NaN"))
    gateway.process.kill()
    shows(page, "#health", "unreachable")
    say(page, "anyone?")
    shows(page, ".assistant", "Failed")
    expect(page.get_by_label("Message")).to_have_value("anyone?")


def test_a_large_heat_map_fits_a_phone_and_reads_out_by_keyboard(page, service):
    service.tokens[1, 10] = 400
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(service.url)
    shows(page, "#load", "The busiest is layer 4, expert 10: 400 tokens, 4.0×")  # noqa: RUF001

    def brightness(expert):
        read = "(map, x) => [...map.getContext('2d').getImageData(x, 1, 1, 1).data]"
        return sum(page.locator("canvas").evaluate(read, expert))

    assert brightness(10) < brightness(11)
    page.emulate_media(color_scheme="dark")
    page.get_by_role("button", name="Count from now").press("Enter")
    shows(page, "#load", "No tokens yet")
    service.tokens[1, 10:12] = 407, 0  # the second as when its node restarts
    for key in "Tab", "ArrowDown", "ArrowDown", "Shift+ArrowRight":
        page.keyboard.press(key)
    shows(page, "#load", "In layer 4, expert 10: 7 tokens")
    assert brightness(10) > brightness(11) == brightness(12)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("canvas").bounding_box()["width"] >= 2 * EXPERTS


def test_a_chat_streams_with_reasoning_apart_and_stops_and_clears(page, service):
    page.goto(service.url)
    say(page, "one")
    shows(page, ".assistant", "4 tokens")
    expect(page.locator(".assistant details p")).to_have_text("why not")
    expect(page.locator(".assistant [data-part=content]")).to_have_text("<b>bold</b> & é")

    service.finishes = False
    say(page, "two")
    shows(page, ".assistant >> nth=1", "<b>bold</b>")
    assert re.search(f"one.*{MARKUP} é.*two", service.prompt, re.DOTALL)
    page.get_by_role("button", name="Stop").press("Enter")
    shows(page, ".assistant >> nth=1", "Stopped")
    expect(page.get_by_label("Message")).to_be_focused()
    assert service.cancelled.wait(10)

    say(page, "three")
    shows(page, ".assistant >> nth=2", "<b>bold</b>")
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "four")
    shows(page, ".assistant", "<b>bold</b>")
    assert not re.search("one|two|three", service.prompt)


def test_behind_a_prefix_it_asks_for_the_key_and_keeps_it_out_of_urls(page, service, services):
    urls = []
    page.on("request", lambda request: urls.append(request.url))

    def unlock(key):
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(key)
        page.keyboard.press("Enter")

    with behind_prefix(services.gateway(service.address, "--api-key", KEY).address, "/a/b") as url:
        page.goto(url, wait_until="commit")
        unlock("barley")
        shows(page, "#unlock", "refused")
        unlock(KEY)
        shows(page, "#health", "ready")
        page.reload()
        say(page, "hello")
        shows(page, ".assistant", "<b>bold</b>")
        page.get_by_role("button", name="Forget the key").click()
        expect(page.get_by_label("API key")).to_be_visible()

    assert all(each.startswith(url.removesuffix("a/b")) for each in urls)
    assert not re.search(r"barley|same|\?", "".join(urls))


def test_markdown_is_rendered_with_a_copy_button_and_nothing_runs_or_loads(page, service):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    hostile = "<img src=probe onerror=alert(1)> ![p](probe) [j](javascript:alert(1)) [r](probe)"
    service.say(
        f"</think># Title\n\n**bold** [site](https://a.example)\n\n3. three\n\n{hostile}\n\n"
        "```py\nif a < b:\n  go()\n```\n|x|\n|-|\n|1|"
    )
    page.goto(service.url)

    say(page, "**mine**")

    answer = page.locator(".assistant")
    for tag, text in {"h1": "Title", "strong": "bold", "ol[start='3']": "three", "td": "1"}.items():
        expect(answer.locator(tag)).to_have_text(text)
    expect(answer.locator("[href]")).to_have_attribute("href", "https://a.example")
    expect(answer.locator("img, script")).to_have_count(0)
    shows(page, ".assistant", "<img src=probe")
    shows(page, ".user", "**mine**")
    page.get_by_role("button", name="Copy").click()
    shows(page, ".code", "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n  go()\n"
    assert not [url for url in urls if "probe" in url or not url.startswith(service.url)]


def test_a_double_click_sends_once_and_a_reload_keeps_the_chat(page, service):
    gate = threading.Event()
    service.script = [gate, "why</think>", "**yes**"]
    page.goto(service.url)
    page.get_by_label("Message").fill("one")

    page.get_by_role("button", name="Send").dblclick(delay=30)
    gate.set()

    shows(page, ".assistant", "yes", "2 tokens")
    page.reload()
    expect(page.locator(".assistant strong")).to_have_text("yes")
    say(page, "two")
    shows(page, ".assistant >> nth=1", "tokens")
    assert re.search(r"one.*\*\*yes\*\*.*two", service.prompt, re.DOTALL)


def test_counting_from_now_outlasts_a_failed_poll(page, service):
    page.goto(service.url)
    page.get_by_role("button", name="Count from now").click()

    page.route("**/status", lambda route: route.abort())
    shows(page, "#health", "unreachable")
    service.tokens[0, 0] += 9
    page.unroute("**/status")

    shows(page, "#load", "Count all", "9 tokens")


def test_trouble_gets_advice_and_a_banner_that_leaves_the_controls_in_view(page, service):
    private = "unix:/tmp/moesplit-a1_b2/expert1"
    service.status.nodes[1].MergeFrom(pb.NodeStatus(state="STATE_DOWN", address=private))
    page.goto(service.url)
    shows(page, "#notice", "The node birch is down")
    shows(page, "#topology", "local expert1")

    service.status.problem = f"the node at {private} is gone; " * 60
    shows(page, "#notice", "is not ready")
    assert "moesplit-a1" not in page.content()
    for size in {"width": 1280, "height": 600}, {"width": 360, "height": 640}:
        page.set_viewport_size(size)
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

    try:
        for code, advice in (11, "Clear the chat"), (8, "The server is busy"):
            service.failure = {"code": code, "message": "raw"}
            say(page, "hello")
            shows(page, ".assistant >> nth=-1", advice)
    finally:
        service.failure = None


def test_the_api_page_fits_a_phone_and_follows_dark_mode(browser, service):
    page = browser.new_page(
        viewport={"width": 360, "height": 640}, is_mobile=True, color_scheme="dark"
    )
    page.goto(f"{service.url}/docs")

    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
    page.close()


def test_an_image_that_is_chosen_goes_with_the_message_and_outlasts_a_reload(page, services):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": saved(picture(30, 20))}
    with attention(services) as service:
        service.info.takes_images = service.status.model.takes_images = True
        page.goto(services.gateway(service.address).address)
        with page.expect_file_chooser() as choosing:
            page.get_by_role("button", name="Image").click()
        choosing.value.set_files(file)
        expect(page.get_by_title("Remove this image")).to_be_visible()

        say(page, "what")
        shows(page, "#chat", " é")
        page.reload()

        expect(page.get_by_alt_text("An attached image")).to_have_js_property("naturalWidth", 30)
        assert [each.image for each in service.requests[-1].prompt if each.image] == [
            file["buffer"]
        ]

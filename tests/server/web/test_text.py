"""How a reply's text is drawn: Markdown, tokens and direction."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.web.driving import button, fill, finished, pasted, send
from tests.support.servers import Turnstile

# Draws Markdown in steps of `step` characters with the page's own modules. When `shaded`, each character
# is a token that knows its place. Returns the HTML, and for each token its place and what it shows.
DRAW = """async ([text, step, shaded]) => {
    const { MarkdownReader } = await import("./web/markdown.js");
    const { drawTrees, tokensOf } = await import("./web/text-view.js");
    const spans = text.split("").map((_, at) => ({ start: at, end: at + 1, tokens: [{ logprob: 0, at }] }));
    const reader = new MarkdownReader();
    const node = document.createElement("div");
    for (let end = step; end < text.length + step; end += step) {
        drawTrees(node, reader.blocks(text.slice(0, end)), shaded ? spans : []);
    }
    const tokens = [...node.querySelectorAll(".token")].map(each => [tokensOf(each)[0].at, each.textContent]);
    for (const caption of node.querySelectorAll("figcaption")) caption.remove();
    return { html: node.innerHTML, tokens };
}"""

# The words of an element from left to right, as they lie on the screen.
WORDS_AS_SEEN = """node => {
    const letters = [];
    const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        for (let at = 0; at < walker.currentNode.length; at++) letters.push([walker.currentNode, at]);
    }
    const words = [...node.textContent.matchAll(/[\\p{L}\\d]+|[.!]/gu)].map(word => {
        const [text, at] = letters[word.index];
        const range = new Range();
        range.setStart(text, at);
        range.setEnd(text, at + 1);
        return [range.getBoundingClientRect().left, word[0]];
    });
    return words.sort((a, b) => a[0] - b[0]).map(([, word]) => word);
}"""


def link(address, text, extra=""):
    return f'<a href="{address}" title="{address}" target="_blank" rel="noreferrer"{extra}>{text}</a>'


def item(text, value=None):
    opening = f'<li value="{value}">' if value else "<li>"
    return f'{opening}<p class="tight">{text}</p></li>'


STYLED = {
    "## **Title**": "<h2><strong>Title</strong></h2>",
    "*a* _b_ ***c*** ~~d~~": "<p><em>a</em> <em>b</em> <em><strong>c</strong></em> <s>d</s></p>",
    "**x**2 + y**2**": "<p><strong>x**2 + y**2</strong></p>",
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    "`` a`b `` \\*c\\*": '<p><code dir="ltr">a`b</code> *c*</p>',
    "| a | b |\n|---|--:|\n| 1 | x\\|y |": (
        '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td>1</td><td class="right">x|y</td></tr></tbody></table></div>'
    ),
    "- a\n  - b": f'<ul><li><p class="tight">a</p><ul>{item("b")}</ul></li></ul>',
    "3. a\n2. b": f'<ol start="3">{item("a")}{item("b", 2)}</ol>',
    "1. a\n1. b": f'<ol start="1">{item("a")}{item("b")}</ol>',
    "a\n\n1. b\n\n2. c": '<p>a</p><ol start="1"><li><p>b</p></li><li value="2"><p>c</p></li></ol>',
    "> a\r\n> b\r\n\r\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    "~~~\n*a*\n\n\nb": '<figure dir="ltr"><pre><code>*a*\n\n\nb</code></pre></figure>',
    "[a](https://a.test/(b))": f"<p>{link('https://a.test/(b)', 'a')}</p>",
    "See http://a.test.": f"<p>See {link('http://a.test', 'http://a.test')}.</p>",
    "<me@a.test>": f"<p>{link('mailto:me@a.test', 'me@a.test')}</p>",
    "![a](http://a.test/b)": "<p>" + link("http://a.test/b", "a", ' class="image"') + "</p>",
    "[1]: http://a.test": f"<p>[1]: {link('http://a.test', 'http://a.test')}</p>",
}
AS_WRITTEN = [
    "x**2 + y**2",
    "2*3*4 = (a)*(b)*(c) and a * b * c",
    "f(*args, **kwargs) in __init__.py, snake_case_name and main.py",
    "\\(a \\\\ \\{b\\}\\) in C:\\Users",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) [c](java&#115;cript:alert(1))",
    "[a](data:text/html,x) [b](file:///x) [c](/stats) [d](//a.test) ![e](data:image/png;base64,AA)",
]


def test_markdown_whole_and_streamed(visit, actor):
    page = visit(actor.url)
    cases = STYLED | {text: f"<p>{text.replace('&', '&amp;')}</p>" for text in AS_WRITTEN}
    for step in (1000, 1):
        assert {text: page.evaluate(DRAW, [text, step, False])["html"] for text in cases} == cases

    everything = "\n\n".join(sorted(cases, key=lambda text: text.startswith("~~~")))
    whole = page.evaluate(DRAW, [everything, len(everything), True])
    assert page.evaluate(DRAW, [everything, 1, True]) == whole
    assert all(everything[at] == shown for at, shown in whole["tokens"] if shown.strip())

    stuck = "*" * 20_000 + "a" + "*" * 20_000
    assert ">a<" in page.evaluate(DRAW, [stuck, len(stuck), False])["html"]

    # What is shown has a ^ before it. It also occurs in the marks, and must not be shaded as those.
    marked = '1. ^1\n\n# ^#^a\n\n[^a](http://b.c "d")^b^.\n\n**\\^***\n\n```py\n^p^y\n```'
    text = marked.replace("^", "")
    places = [mark.start() - number for number, mark in enumerate(re.finditer(r"\^", marked))]
    assert [at for at, _ in page.evaluate(DRAW, [text, 1, True])["tokens"]] == places


def test_a_long_reply_is_not_parsed_again_at_each_step(visit, actor):
    parsed_characters = """async text => {
        const { MarkdownReader } = await import("./web/markdown.js");
        const { parser } = await import("./web/markdown-parser.js");
        let parsed = 0;
        parser.core.ruler.push("count", state => (parsed += state.src.length));
        const reader = new MarkdownReader();
        for (let end = 0; end < text.length; end += 50) reader.blocks(text.slice(0, end));
        return parsed;
    }"""
    text = "## Part\n\nSome *words* about it.\n\n- one\n- two\n\n" * 500
    assert len(text) < visit(actor.url).evaluate(parsed_characters, text) < 3 * len(text)


def test_a_streamed_table_is_drawn_as_it_comes_and_keeps_a_selection(visit, actor, monkeypatch):
    start = "Sum\n\n|x|y|\n|-|-|\n|1|2"
    actor.backend.say(f"{start}|\n|3|4|")
    page = visit(actor.url)
    fill(page, temperature=0)
    with Turnstile(actor.runtime, monkeypatch) as turnstile:
        send(page, "Go")
        turnstile.let_through(len(start))
        expect(page.locator("td")).to_have_text(["1", "2"])
        page.locator("th").first.select_text()
    expect(finished(page).locator("td")).to_have_text(["1", "2", "3", "4"])
    assert page.evaluate("String(getSelection())") == "x"


@pytest.mark.parametrize("shaded", [False, True])
def test_model_text_never_becomes_html(visit, actor, shaded):
    html = "<img src=x onerror=alert(1)><script>alert(2)</script> [a](javascript:alert(3)) &amp;"
    code = "</code></pre><b>🙂</b>\n```\n  **kept**"
    actor.backend.say(f"<think><i>hm</i></think>{html} **bold**\n\n````<u>html\n{code}\n````\nThe `<end>`")
    page = visit(actor.url)
    fill(page, temperature=0)
    page.set_checked("#shade", shaded)
    assert ("logprobs" in send(page, html)) == shaded
    reply = finished(page)
    assert reply.locator(".text p").all_text_contents() == [f"{html} bold", "The <end>"]
    assert reply.locator("pre").text_content() == code
    assert reply.locator("details p").text_content() == "<i>hm</i>"
    expect(page.locator("#transcript").locator("img, script, a, u, i, pre b")).to_have_count(0)
    reply.locator("figure button").click()
    expect(reply.locator("figure button")).to_have_text("Copied")
    assert pasted(page) == code


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_alternatives_by_keyboard_and_for_parts_of_a_character(visit, actor, mode):
    actor.backend.say("é🙂 the")
    page = visit(actor.url)
    fill(page, temperature=0)
    page.get_by_role("radio", name=mode).check()
    page.check("#shade")
    send(page, "🙂")
    assert finished(page).locator(".token").all_text_contents() == ["é", "🙂", " the"]
    assert page.locator(".token[tabindex]").count() == 0
    for chosen in (["\\xc3", "\\xa9"], ["\\xf0", "\\x9f", "\\x99", "\\x82"], ["·the"]):
        page.press(".text", "ArrowRight")
        expect(page.locator("#alternatives .chosen code")).to_have_text(chosen)
    expect(page.locator("#alternatives li")).to_have_count(5)
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()


@pytest.mark.parametrize("shaded", [False, True])
def test_each_paragraph_reads_in_its_own_direction(visit, actor, shaded):
    as_seen = {
        "It is שלום here.": ["It", "is", "שלום", "here", "."],
        "קניתי iPhone ב 2024!": ["!", "2024", "ב", "iPhone", "קניתי"],
        "Python لغة برمجة منذ 1991.": [".", "1991", "منذ", "برمجة", "لغة", "Python"],
    }
    english, hebrew, arabic = as_seen
    lines = "\n".join(as_seen)
    page = visit(actor.url)
    fill(page, temperature=0)
    page.set_checked("#shade", shaded)

    def seen(selector):
        finished(page)
        return [node.evaluate(WORDS_AS_SEEN) for node in page.locator(selector).all()]

    table = f"|{english}|\n|-|\n|{hebrew}|"
    actor.backend.say(f"<think>{lines}</think>{english}\n\n{hebrew}\n\n- {arabic}\n\n{table}\n\n{lines}")
    send(page, lines)
    for selector in (".said .line", "details .line", ".text .line"):
        assert seen(selector) == list(as_seen.values())
    blocks = seen(".text :is(p, th, td):not(:has(.line))")
    assert blocks == [as_seen[text] for text in (english, hebrew, arabic, english, hebrew)]
    assert (page.locator(".token").count() > 0) == shaded

    page.get_by_role("radio", name="Completion").check()
    actor.backend.say(lines[20:])
    send(page, lines[:20])
    assert seen(".text .line") == list(as_seen.values())


def test_shading_says_when_it_is_too_late_for_a_reply(visit, actor):
    actor.backend.say("Hi")
    page = visit(actor.url)
    hint = page.get_by_text("Shading applies from the next reply.")
    fill(page, temperature=0)
    page.check("#shade")
    expect(hint).to_be_hidden()
    page.uncheck("#shade")
    send(page, "Hello")
    finished(page)
    page.check("#shade")
    expect(hint).to_be_visible()
    button(page, "Regenerate").click()
    expect(page.locator(".token")).to_have_text(["H", "i"])
    expect(hint).to_be_hidden()

"""Writes the grammars that hold a reply to its form, in llguidance's Lark.

In this Lark, `@name` is another grammar, `&` is intersection and `~` is negation. A name in capitals is one
lexeme. The lexer is greedy and never backs up, so texts that begin alike must be whole lexemes.
"""

from collections.abc import Iterable

from octavo.server.text.reply_formats.patterns import SPACE, quoted, tags, to_lark
from octavo.server.text.reply_formats.reply_form import ReplyForm, Start

# The name of the grammar for structured content with no reasoning before it. A user's regex may well match
# `<think>`, so the engine must rule this grammar out once the parser has seen that tag.
CONTENT_WITHOUT_REASONING = "content at once"
ANY = "ANY: /(?s:.*)/"
_PADDING = r"/[ \t\r\n]*/"


def reply_grammars(form: ReplyForm, control_markers: Iterable[str]) -> dict[str, str]:
    """Writes a grammar for each kind of answer, by name: structured "content", free "text" or tool "calls".

    A reply must match one of them. `control_markers` spell the control tokens that it may have.
    """
    grammars = {}
    answers = {}
    if form.tool_choice != "required":
        if form.structured:
            answers["content"] = f"answer: {_content_start(form)} @content"
            if form.start is Start.TURN:
                grammars[CONTENT_WITHOUT_REASONING] = f"start: {_content_start(form)} @content"
        else:
            answers["text"] = f"answer: TEXT\nTEXT: {_text(form)}"
    if form.tools and form.tool_choice != "none":
        answers["calls"] = _call_rules(form)
    terminals = f"FREE: {_free_text(form, control_markers)}\n{ANY}"
    for name, rules in answers.items():
        grammars[name] = f"{_start_rules(form, name)}\n{rules}\n{terminals}"
    return grammars


def _start_rules(form: ReplyForm, answer_name: str) -> str:
    """Writes the rules for any reasoning, and then an answer."""
    end = form.format.reasoning.end
    marker = end.rstrip()
    # Any other answer may start with whitespace of its own.
    space = quoted(end.removeprefix(marker)) if form.structured else ""
    rest = f"ANY {quoted(marker)}\nthought: thinking {space}"
    match form.start:
        case Start.REASONING:
            return f"start: thought answer\nthinking[lazy]: {rest}"
        case Start.TURN:
            # Structured content with no reasoning has a grammar of its own.
            thought = "thought" if answer_name == "content" else "thought?"
            padding = to_lark([SPACE]) if form.allows_padding else ""
            return (
                f"start: {thought} answer\nthinking[lazy]: {padding} {to_lark(form.reasoning_starts)} {rest}"
            )
    return "start: answer"


def _content_start(form: ReplyForm) -> str:
    content = form.format.content
    return to_lark(content.starts) if content and form.start is not Start.CONTENT else ""


def _text(form: ReplyForm) -> str:
    if content := form.format.content:
        return f"{_content_start(form)} FREE {to_lark([content.end, ''])}"
    return f"(FREE & ~({_PADDING} {to_lark(form.triggers)} ANY)) {to_lark([form.format.sign_off, ''])}"


def _free_text(form: ReplyForm, control_markers: Iterable[str]) -> str:
    """Writes the terminal for content, which does not open the reasoning and has no other part's marker."""
    reply_format = form.format
    syntax = reply_format.tools
    markers = {syntax.trigger, *control_markers}
    if form.is_marked:
        markers |= {block.end for block in (reply_format.content, reply_format.preamble) if block}
    else:
        markers -= {tag[0] for pattern in reply_format.text_patterns() for tag in tags(pattern)}
        # A closing tag, as in `</tool_call>`, would otherwise leak from a call that the model has botched.
        markers.add(syntax.trigger.replace("<", "</", 1))
    markers.discard("")
    free = f"ANY & ~(ANY {to_lark(sorted(markers))} ANY)" if markers else "ANY"
    if form.start is Start.TURN and not form.is_marked:
        return f"{free} & ~({_PADDING} {to_lark(form.reasoning_starts)} ANY)"
    return free


def _call_rules(form: ReplyForm) -> str:
    """Writes the rules for an answer of tool calls, with any text that may come before them."""
    syntax = form.format.tools
    is_optional = form.tool_choice == "auto" and not form.structured
    opening = to_lark(syntax.openings)
    if not form.structured:
        opening = (
            f"{_PADDING if is_optional else to_lark([SPACE])} {to_lark(map(str.lstrip, syntax.openings))}"
        )
    headers = [f"{quoted(name)} {to_lark(syntax.before_arguments, quoted(name))}" for name in form.tools]
    rules = _any_call("call", headers)
    if is_optional and form.calls_may_follow_text:
        rests = [opening.lstrip().removeprefix(syntax.trigger) for opening in syntax.openings]
        rules += ["first: text OPENING call" if any(rests) else "first: text call"]
        rules += [f"text[lazy]: FREE {quoted(syntax.trigger)}", f"OPENING: {to_lark(rests)}"]
    elif syntax.trigger and not form.is_marked:
        rules += ["first: OPENING call", f"OPENING: {opening}"]
    else:  # only the tool's name tells the opening from another part's marker
        rules += _any_call("first", [f"OPENING {header}" for header in headers])
        rules += [f"OPENING: {opening}"]

    before = ""
    preamble = form.format.preamble
    if preamble and (is_optional or form.start is Start.CONTENT):
        before = "preamble" if form.start is Start.CONTENT else "preamble?"
        start = "" if form.start is Start.CONTENT else to_lark(preamble.starts)
        rules.append(f"preamble[lazy]: {start} {'FREE' if is_optional else ''} {quoted(preamble.end)}")
    if form.parallel and syntax.separators:
        # With no room for whitespace at the end, a model that wrote some would have to make another call.
        rules += [f"answer: {before} first (SEPARATOR call)* CLOSING"]
        rules += [f"SEPARATOR: {to_lark(syntax.separators)}"]
        rules += [f"CLOSING: {to_lark(closing + SPACE for closing in syntax.closings)}"]
    elif any(syntax.closings):
        rules += [f"answer: {before} first CLOSING", f"CLOSING: {to_lark(syntax.closings)}"]
    else:
        rules += [f"answer: {before} first"]
    return "\n".join(rules)


def _any_call(rule: str, headers: list[str]) -> list[str]:
    """Writes a rule for any one tool's header and arguments."""
    lexeme = rule.upper()
    calls = " | ".join(f"{lexeme}_{number} @tool_{number}" for number in range(len(headers)))
    return [f"{rule}: {calls}", *(f"{lexeme}_{number}: {header}" for number, header in enumerate(headers))]

"""The names that `octavo` exports, with their arguments, methods and attributes."""

import dataclasses
import inspect
from contextlib import suppress
from functools import partial

import numpy as np

import octavo
from tests.released.survey import probes

SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__add__")
# No program can use these: the first takes only private objects, and the second is the sampler's own cache.
PRIVATE = ("Application()", "SamplingParams.bias_arrays")


def survey(models, keywords):
    """`keywords` are tried on each function that takes `**keywords`, whose signature does not name them."""
    for name in octavo.__all__:
        yield from (fact for fact in declared(name, getattr(octavo, name)) if not fact.startswith(PRIVATE))

    model = models / "llama.gguf"
    with octavo.LLM(model, backend="numpy", kv_cache_tokens=1024) as llm:
        calls = {
            "LLM": partial(octavo.LLM, model),
            "create_app": partial(octavo.create_app, model),
            "LLM.generate": partial(llm.generate, "Hi"),
            "LLM.chat": partial(llm.chat, probes.QUESTION),
            "LLM.stream": partial(llm.stream, probes.QUESTION),
        }
        for name, call in calls.items():
            named = inspect.signature(call.func).parameters.keys()
            yield from (f"{name}() takes {word}=" for word in keywords - named if accepts(call, word))
        for name, value in results(llm, model):
            yield from attributes(name, value)


def declared(name, value):
    yield f"{name} exists"
    if callable(value):
        yield from (f"{name}() {fact}" for fact in arguments(value))
    if not inspect.isclass(value):
        return
    if dataclasses.is_dataclass(value):
        yield f"{name} is a dataclass"
    own = [base for base in value.__mro__ if base.__module__.startswith("octavo")]
    foreign = [base for base in value.__mro__ if base not in own]
    yield from (f"{name} derives from {base.__name__}" for base in foreign if base is not object)
    for member in {member for base in own for member in vars(base)}:
        is_inherited = any(member in vars(base) for base in foreign)
        if member in SPECIAL_METHODS or not (member.startswith("_") or is_inherited):
            yield f"{name}.{member} exists"
            if inspect.isfunction(method := getattr(value, member)):
                yield from (f"{name}.{member}() {fact}" for fact in arguments(partial(method, None)))


def arguments(function):
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    for count in range(len(positional) + 1):
        with suppress(TypeError):  # so a new argument that is required takes this fact away
            signature.bind(*[None] * count)
            yield f"can be called with {count} arguments"
    for each in parameters:
        if each in positional:
            yield f"has {each.name} in place {positional.index(each) + 1}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"takes {each.name}="
        if each.default is None or isinstance(each.default, int | float):
            yield f"has the default {each.name}={each.default}"


def accepts(call, keyword):
    """Passes a value that no argument takes, so that nothing is loaded or run."""
    try:
        call(**{keyword: object()})
    except (TypeError, octavo.SettingsError, octavo.RequestError) as error:
        return "unexpected keyword" not in str(error)
    return False  # it was ignored


def results(llm, model):
    """Yields an instance of each exported class, under the name of the call that made it."""
    brief = octavo.SamplingParams(max_tokens=2, logit_bias={probes.LETTER: 100})
    calling = octavo.SamplingParams(seed=1, max_tokens=200, logit_bias=probes.CALL["logit_bias"])
    tools = {"tools": [probes.FUNCTION], "tool_choice": "required", "parallel_tool_calls": False}
    yield "LLM()", llm
    yield "SamplingParams()", octavo.SamplingParams()
    yield "LLM.generate()", llm.generate("Hi", brief, logprobs=1)
    yield "LLM.chat()", llm.chat(probes.QUESTION, calling, **tools)
    yield "LLM.stream()", list(llm.stream("Hi", brief))
    yield "LLM.embed()", llm.embed(["a", "b"])
    failures = {
        "LLM() of an absent file": partial(octavo.LLM, model.with_name("absent.gguf")),
        "LLM() with a bad setting": partial(octavo.LLM, model, threads=0),
        "LLM.generate() of a long prompt": partial(llm.generate, [probes.LETTER] * 9000),
    }
    for name, call in failures.items():
        try:
            call()
        except Exception as error:
            yield f"{name} raises error", error


def attributes(path, value):
    """Yields lines such as `LLM.generate()[].usage.prompt_tokens: int`."""
    exported = [name for name in octavo.__all__ if getattr(octavo, name) in type(value).__mro__]
    if isinstance(value, np.ndarray):
        yield f"{path}: array of {value.dtype}, with {value.ndim} axes"
    elif exported:
        yield from (f"{path}: {name}" for name in exported)
        properties = [name for name, _ in inspect.getmembers(type(value), inspect.isdatadescriptor)]
        for name in {*getattr(value, "__dict__", ()), *properties}:
            if not name.startswith(("_", "model_")):  # pydantic's own are not Octavo's to keep
                yield from attributes(f"{path}.{name}", getattr(value, name))
    else:
        # A subclass, such as an enum of strings, is as good as the built-in type.
        kind = next(base for base in type(value).__mro__ if base.__module__ == "builtins")
        yield f"{path}: {kind.__name__}"
        for item in value if isinstance(value, list) else ():
            yield from attributes(f"{path}[]", item)

"""The commands, with their arguments, flags, variables, JSON output and exit statuses."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

from tests.released.running import output, run
from tests.released.stored import write_download
from tests.released.survey.shapes import shape


def helps():
    """Returns each command's `--help`. The program's own is under the name `octavo`."""
    own = output("--help")
    names = [entry.split()[0] for entry in entries(own, "Commands")]
    with ThreadPoolExecutor(2) as pool:
        texts = pool.map(lambda name: output(name, "--help"), names)
        return {"octavo": own, **dict(zip(names, texts, strict=True))}


def flag_names(helps):
    """Spelt as Python's keywords."""
    return {
        name.replace("-", "_") for text in helps.values() for name in re.findall(r"--([a-z][\w-]+)", text)
    }


def survey(helps, models, scratch):
    for command, text in helps.items():
        yield f"{command} exists"
        for number, entry in enumerate(entries(text, "Arguments"), start=1):
            yield f"{command} argument {number} exists"
            yield from (f"{command} argument {number} {fact}" for fact in parameter(entry))
            if "..." in entry.split()[0]:
                yield f"{command} argument {number} repeats"
        for entry in entries(text, "Options"):
            yield from (f"{command} {fact}" for fact in option(entry))

    cache = scratch / "hub"
    write_download(cache, "owner/tiny-GGUF", models / "llama.gguf")
    for command in (["list"], ["show", "owner/tiny-GGUF"]):
        printed = json.loads(output(*command, "--json", HF_HUB_CACHE=str(cache)))
        yield from (f"{command[0]} --json {line}" for line in shape(printed))
    yield f"octavo exits with {run('--absent').returncode} after a wrong flag"
    yield f"octavo exits with {run('serve', '--threads=0').returncode} after an error"


def entries(text, heading):
    """The entries of one section of a help. An entry's later lines are indented more than its first."""
    section = re.search(rf"^{heading}:\n((?: .*\n?)+)", text, re.MULTILINE)
    return [entry.strip() for entry in re.split(r"\n(?=  \S)", section[1])] if section else []


def option(entry):
    head = re.split(r"\s\s|\n", entry)[0]
    flags = re.findall(r"(?:^|, | / )(--?[\w-]+)", head)
    value = head.rpartition(flags[-1])[2].strip()
    for flag in flags:
        yield f"{flag} takes {'a value' if value else 'no value'}"
        yield from (f"{flag} {fact}" for fact in parameter(entry))
        if "|" in value:
            yield from (f"{flag} takes {choice}" for choice in value.strip("<>[]").split("|"))
        if not flag.startswith("--"):
            yield from (f"{flag} is short for {long}" for long in flags if long.startswith("--"))


def parameter(entry):
    notes = " ".join(entry.split())
    if not notes.endswith("required]"):
        yield "is optional"
    for variables in re.findall(r"\[env var: ([\w, ]+)", notes):
        yield from (f"reads {variable}" for variable in variables.split(", "))

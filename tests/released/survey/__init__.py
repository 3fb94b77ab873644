"""Lists the public interface of the Octavo that Python imports, as one fact to a line.

A fact is worded so that it stays true when something is added, and so a later listing holds an earlier one.
"""

from tests.released.survey import commands, library, replies, requests


def survey(models, scratch):
    """Returns each listing's facts by its name. `models` is a folder of the files that `record.py` writes."""
    helps = commands.helps()
    served, openapi = replies.survey(models, scratch)
    request_facts = set(requests.survey(openapi))
    keywords = commands.flag_names(helps) | requests.field_names(openapi)
    return served | {
        "requests": request_facts,
        "commands": set(commands.survey(helps, models, scratch)) | served["commands"],
        "python": set(library.survey(models, keywords)),
    }

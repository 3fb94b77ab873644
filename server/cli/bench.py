"""octavo bench"""

import json
from typing import Annotated

import typer


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8000",
    users: Annotated[int, typer.Option(min=1, max=4096, help="Requests sent at once.")] = 1,
    input_tokens: Annotated[int, typer.Option(min=1, help="In each prompt, after any shared prefix.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="In each reply.")] = 128,
    shared_tokens: Annotated[
        int, typer.Option(min=0, help="In a prefix that the users of a round share.")
    ] = 0,
    rounds: Annotated[int, typer.Option(min=1, help="Requests from each user.")] = 3,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="OCTAVO_BENCH_API_KEY", help="Sent as a bearer token.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Measure a server's latency and throughput."""
    from octavo.server.cli.load import Target, Workload

    figures = Target(url, model, api_key).measure(
        Workload(users, input_tokens, output_tokens, shared_tokens), rounds
    )
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        shown = "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
        print(f"{name.replace('_', ' '):<34}{shown:>10}")

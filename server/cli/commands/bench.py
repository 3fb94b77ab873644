"""`octavo bench`: benchmarks any OpenAI-compatible server."""

import json
from typing import Annotated

import typer

from octavo.server.cli.options import ClientKeyOption, JsonOption


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="Any OpenAI-compatible server.")
    ] = "http://127.0.0.1:8000",
    users: Annotated[int, typer.Option(min=1, max=4096, help="Requests sent at once.")] = 1,
    input_tokens: Annotated[
        int, typer.Option(min=1, help="Tokens in each prompt, after any shared prefix.")
    ] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens in each reply.")] = 128,
    shared_tokens: Annotated[
        int, typer.Option(min=0, help="Tokens in a prefix that the users of a round share.")
    ] = 0,
    rounds: Annotated[int, typer.Option(min=1, help="Requests from each user.")] = 3,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    api_key: ClientKeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a server's latency and throughput.

    \b
    Example:
      octavo bench http://127.0.0.1:8000 --users 8 --output-tokens 64
    """
    from octavo.server.cli.load_generator import LoadGenerator, Workload
    from octavo.server.progress import progress_bar

    target = LoadGenerator(url, model, api_key)
    workload = Workload(users, input_tokens, output_tokens, shared_tokens)
    with progress_bar("Measuring") as report:
        metrics = target.measure(workload, rounds, report)
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    for name, value in metrics.items():
        print(f"{name.replace('_', ' '):<34}{_format_metric(value):>10}")


def _format_metric(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"

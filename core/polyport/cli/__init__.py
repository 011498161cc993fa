"""The `polyport` command. Heavy libraries are imported inside the commands, so that `--help` answers at once."""

import sys

import typer

from polyport.cli import bench, chat, conformance, generate, inspection, serve
from polyport.cli.terminal import printable
from polyport.errors import PolyportError

app = typer.Typer(
    help="Run language models on the best kernels that this machine has.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    chat.chat,
    generate.generate,
    serve.serve,
    inspection.devices,
    inspection.explain,
    conformance.conformance,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (PolyportError, OSError) as error:
        sys.exit(f"Error: {printable(str(error))}")

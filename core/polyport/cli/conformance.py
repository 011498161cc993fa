"""`polyport conformance`."""

from typing import Annotated

import typer

from polyport.cli.flags import JsonFlag
from polyport.cli.terminal import as_json, printable
from polyport.errors import BindingError
from polyport.options import EngineOptions


def conformance(
    backend: Annotated[
        list[str] | None, typer.Option(help="May be repeated.", show_default="all that run here")
    ] = None,
    device: Annotated[str, typer.Option(help="A platform, with an optional :index.")] = "auto",
    dtype: Annotated[str, typer.Option(help="One dtype, or auto for all that the device has.")] = "auto",
    json: JsonFlag = False,
) -> None:
    """Run the op cases against a backend, ours or a plugin's. The exit status is 1 if any fails."""
    options = EngineOptions(device=device, dtype=dtype)

    from polyport.conformance.kit import run_kit
    from polyport.registry.discovery import find_backends, open_platform

    platform = open_platform(options.device)
    catalogue = find_backends(platform)
    dtypes = [] if dtype == "auto" else [platform.dtype_named(dtype)]
    for name in backend or ():
        catalogue.require(name)
    reports = []
    for name in backend or catalogue.kernels:
        reports.append(report := run_kit(name, platform, catalogue, dtypes))
        if not json:
            failures = (f"  {each['case']}: {each['failure']}" for each in report["failed"])
            print(
                printable("\n".join([f"{name}: {report['passed']} passed, {len(report['failed'])} failed", *failures]))
            )
    if json:
        print(as_json(reports, indent=2))
    if any(report["failed"] for report in reports):
        raise typer.Exit(1)
    if idle := [report["backend"] for report in reports if backend and not report["passed"]]:
        raise BindingError(f"{', '.join(idle)} accepts none of the cases here, which proves nothing")

"""`polyport devices` and `polyport explain`."""

from typing import Any

from polyport.cli.flags import Flags, JsonFlag, ModelName, with_flags
from polyport.cli.terminal import as_json, printable
from polyport.options import EngineOptions
from polyport.quick_start import import_in_own_process


def devices(json: JsonFlag = False) -> None:
    """List the platforms and backends found, and why each other one is unavailable."""
    import torch

    import polyport
    from polyport.registry.plugins import PLATFORMS

    found = {name: _survey(name) for name in PLATFORMS.names()}
    versions = {"polyport": polyport.__version__, "torch": str(torch.__version__)}
    if json:
        print(as_json({"versions": versions, "platforms": found}, indent=2))
        return
    lines = [_versions(versions)]
    for name, platform in found.items():
        lines += ["", f"{name}: {_status(platform, ', '.join(platform.get('device', {}).values()))}"]
        for backend, state in platform.get("backends", {}).items():
            lines.append(f"  {backend:10} {_status(state, _versions(state.get('versions', {})))}")
    print(printable("\n".join(lines)))


def _survey(name: str) -> dict[str, Any]:
    from polyport.registry.discovery import find_backends
    from polyport.registry.plugins import PLATFORMS

    try:
        kind = PLATFORMS.load(name)
        if absence := kind.absence():
            return {"available": False, "reason": absence, "hardware_seen": kind.has_hardware()}
        platform = kind()
        device, catalogue = platform.describe(), find_backends(platform)
    except Exception as error:  # a plugin's too
        return {"available": False, "reason": str(error)}
    versions = {"reference": {}, **catalogue.versions}
    backends: dict[str, Any] = {backend: {"available": True, "versions": own} for backend, own in versions.items()}
    backends |= {backend: {"available": False, "reason": why} for backend, why in catalogue.unavailable.items()}
    return {"available": True, "device": device, "parallelism": platform.parallelism, "backends": backends}


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items()))


def _status(state: dict[str, Any], detail: str) -> str:
    if not state["available"]:
        return f"unavailable ({state['reason']})"
    return f"available ({detail})" if detail else "available"


@with_flags
def explain(model: ModelName, engine: Flags, json: JsonFlag = False) -> None:
    """Show which backend would run each op, and why not the others. No weights are loaded."""
    options = EngineOptions(**engine)
    import_in_own_process()

    from polyport.checkpoint.files import ModelFiles
    from polyport.engine.startup import ALONE, bind_model
    from polyport.parallel.preview import FirstRank
    from polyport.registry import report
    from polyport.registry.discovery import open_platform

    platform = open_platform(options.device)
    ranks = FirstRank(options) if options.is_parallel else ALONE
    binding = bind_model(ModelFiles(model, options.revision), platform, options, to_load=False, ranks=ranks).binding
    print(as_json(report.report(binding), indent=2) if json else printable(report.explain(binding)))

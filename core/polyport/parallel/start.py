"""Starting the ranks of a parallel engine, each of which then leads a replica or follows."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from polyport.checkpoint.architecture import choose_dtype, read_config
from polyport.checkpoint.files import ModelFiles
from polyport.engine.startup import BoundModel, bind_model, build_model, load_model, warm_up
from polyport.errors import EngineError, OptionError, PolyportError
from polyport.intake import Intake
from polyport.options import EngineOptions
from polyport.parallel.journal import Follower
from polyport.parallel.launcher import Assignment, Launcher, LocalLauncher, TorchrunLauncher, on_loopback, open_store
from polyport.parallel.layout import Layout
from polyport.parallel.leader import Leader
from polyport.parallel.rank import Rank
from polyport.parallel.replicas import Replicas, serve_replica
from polyport.parallel.splitting import check_layout
from polyport.parallel.stalls import arrivals, arrive, stalls_limited
from polyport.parallel.world import World
from polyport.platform import Platform
from polyport.registry.discovery import open_platform

logger = logging.getLogger(__name__)
_T = TypeVar("_T")


class Started(NamedTuple):
    platform: Platform
    bound: BoundModel
    intake: Intake
    engine: Leader


def start_parallel(files: ModelFiles, platform: Platform, options: EngineOptions) -> Started:
    """In the user's process. Under torchrun, ranks other than 0 work here until the engine closes, and then exit."""
    if not isinstance(options.device, str):
        raise OptionError("each worker opens its own device: give the device's name")
    kind, config = read_config(files)
    whole = build_model(kind, config, choose_dtype(options.dtype, config, platform), files, options)
    check_layout(whole, options)
    intake, backend, size = Intake(files, config, whole, options), options.distributed_executor_backend, options.ranks
    launcher, rank, neighbours = Launcher(), 0, size
    model = str(files.folder.resolve()) if backend in (None, "mp") or not files.on_hub else files.name
    plain = vars(options) | {"revision": files.folder.name if model == files.name and files.on_hub else None}
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(size) if options.is_under_torchrun else backend != "ray"
    with ExitStack() as undo, on_loopback() if is_local else nullcontext():
        if backend == "ray":
            launcher = _ray().RayLauncher(model, plain, platform, size)
            device, neighbours = launcher.device, launcher.neighbours
        elif options.is_under_torchrun:
            launcher = TorchrunLauncher()
            rank, device, neighbours, launcher.store = _from_torchrun(platform, size)
        else:
            devices = platform.devices_for(size)
            if options.load_format != "dummy":
                files.weight_files()  # one download, not one for each worker
            launcher, device = LocalLauncher(model, plain, devices), devices[0]
        undo.callback(launcher.close)
        platform = open_platform(device)
        platform.share_machine(neighbours)
        if rank:
            sys.exit(0 if _work(files, platform, options, rank, launcher.store, launcher.give_up) else 1)
        with stalls_limited(launcher.store, size, options.distributed_timeout_seconds, launcher.give_up):
            world = _await_workers(launcher, size, partial(_connect, platform, options, 0, launcher.store))
            undo.callback(world.close)
            undo.callback(launcher.close)  # first, or closing the groups could wait for a worker
            try:
                bound, parts = _start_rank(files, platform, options, world)
            except RuntimeError as error:
                time.sleep(0.2)
                raise EngineError(f"the start failed: {launcher.failure() or error}") from error
        engine = (Replicas if world.orders else Leader)(world, launcher, options.distributed_timeout_seconds, *parts)
        undo.pop_all()
    return Started(platform, bound, intake, engine)


def work(assignment: Assignment) -> bool:
    """A worker's whole life. Returns whether it was dismissed in good order."""
    options = EngineOptions(**assignment.options)
    platform = open_platform(assignment.device)
    platform.share_machine(assignment.neighbours)
    files = ModelFiles(assignment.model, options.revision)
    return _work(files, platform, options, assignment.rank, open_store(assignment.store))


def _work(
    files: ModelFiles,
    platform: Platform,
    options: EngineOptions,
    rank: int,
    store: distributed.Store,
    give_up: Callable[[str], None] | None = None,
) -> bool:
    arrive(store, rank)
    with stalls_limited(store, options.ranks, options.distributed_timeout_seconds, give_up):
        world = _connect(platform, options, rank, store)
        try:
            bound, (runner, drafter, *rest) = _start_rank(files, platform, options, world)
        except PolyportError:  # rank 0 has it too, and reports it
            world.close()
            return False
    if options.is_under_torchrun and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):  # torchrun signals every rank, and rank 0 has requests to finish
            signal.signal(number, signal.SIG_IGN)
    try:
        if world.layout.leads:
            engine = Leader(world, Launcher(), options.distributed_timeout_seconds, runner, drafter, *rest)
            kind, config = read_config(files)
            serve_replica(engine, Intake(files, config, kind(config, bound.model.dtype), options).grammars)
            engine.close()
        else:
            Follower(runner, *rest).follow(world.journal)
            if runner.lora:
                runner.lora.store.close()
            world.close()
    except (RuntimeError, PolyportError) as error:
        time.sleep(0.2)  # if the cause is that its parent has ended, it ends meanwhile, quietly
        logger.error("The worker of rank %d is ending: %s", rank, error)
        return False
    return True


def _connect(platform: Platform, options: EngineOptions, rank: int, store: distributed.Store) -> World:
    # Later than the leader's own watcher, which gives a clearer error.
    seconds = 1.25 * options.distributed_timeout_seconds
    with platform.active():
        world = World(Layout.of(options, rank), store, platform.collective_backend, seconds)
        world.connect_steps(platform.device)
    return world


def _start_rank(
    files: ModelFiles, platform: Platform, options: EngineOptions, world: World
) -> tuple[BoundModel, tuple[Any, ...]]:
    """Also returns the arguments of an engine."""
    rank = Rank(world, options)
    bound = rank.bind(partial(bind_model, files, platform, options, to_load=True, ranks=rank))
    capacity = rank.fit(bound, partial(load_model, bound, platform, options, rank))
    runner, drafter = warm_up(bound, platform, options, capacity, rank)
    world.agree(None)
    return bound, (runner, drafter, platform, capacity, options.enable_prefix_caching)


def _await_workers(launcher: Launcher, size: int, connect: Callable[[], World]) -> World:
    """Connecting takes a thread, since it waits without end for a worker that has failed to."""
    world = Future[World]()

    def run() -> None:
        try:
            world.set_result(connect())
        except Exception as error:
            world.set_exception(EngineError(f"the ranks could not connect: {error}"))

    arrive(launcher.store, 0)
    _wait_until(lambda: all(arrivals(launcher.store, size)), launcher)
    threading.Thread(target=run, name="polyport-connecting", daemon=True).start()
    _wait_until(world.done, launcher)
    return world.result()


def _wait_until(condition: Callable[[], bool], launcher: Launcher) -> None:
    while not condition():
        if cause := launcher.failure():
            raise EngineError(f"the start failed: {cause}")
        time.sleep(0.02)


def _from_torchrun(platform: Platform, size: int) -> tuple[int, str, int, distributed.Store]:
    if os.environ.get("WORLD_SIZE") != str(size):
        raise OptionError(
            f"the layout needs {size} processes from torchrun, which started {os.environ.get('WORLD_SIZE', 'none')}"
        )
    store, rank, _ = next(distributed.rendezvous("env://"))
    place, neighbours = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    attempt = f"polyport {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return rank, platform.devices_for(neighbours)[place], neighbours, distributed.PrefixStore(attempt, store)


def _ray() -> Any:
    try:
        return import_module("polyport.parallel.ray_launcher")
    except ImportError as error:
        raise OptionError(f"the executor backend ray needs the extra `ray`: {error}") from error

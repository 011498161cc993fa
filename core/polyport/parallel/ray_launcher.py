"""Workers as actors of a cluster that was made with `ray start`. The user's process is rank 0, on one of its nodes."""

import logging
import socket
import threading
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from torch import distributed

from polyport.errors import OptionError
from polyport.parallel.launcher import Assignment, Launcher
from polyport.platform import Platform

_SECONDS_TO_PLACE = 120


class _Actor:
    def place(self, resource: str) -> tuple[str, list[str]]:
        """Its node, and the devices that Ray gave it."""
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_accelerator_ids().get(resource, [])

    def work(self, assignment: Assignment) -> bool:
        from polyport.parallel.start import work

        return work(assignment)


def _serve_store(host: str) -> distributed.TCPStore:
    """On that address only. Left to itself, a store listens on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class RayLauncher(Launcher):
    def __init__(self, model: str, options: dict[str, Any], platform: Platform, size: int) -> None:
        self._joined, self._actors = not ray.is_initialized(), list[Any]()
        self._asking = threading.Lock()
        """One thread watches the workers, and another may shut Ray down."""
        try:
            if self._joined:
                ray.init(address="auto", logging_level=logging.WARNING, log_to_driver=False)
        except ConnectionError as error:
            raise OptionError(f"there is no Ray cluster to join: start one with `ray start`. {error}") from error
        try:
            self._start(model, options, platform, size)
        except BaseException:
            self.close()
            raise

    def _start(self, model: str, options: dict[str, Any], platform: Platform, size: int) -> None:
        resource, here = platform.ray_resource, ray.get_runtime_context().get_node_id()
        if (free := int(ray.available_resources().get(resource, 0))) < size:
            raise OptionError(f"the layout needs {size} of Ray's resource {resource}, and the cluster has {free} free")
        wanted: dict[str, Any] = {"num_cpus": int(resource == "CPU"), "num_gpus": int(resource == "GPU")}
        wanted["resources"] = {} if resource in ("CPU", "GPU") else {resource: 1}
        # Each sees all of its node's devices, which collectives need in order to reach each other directly.
        visible = platform.visible_devices_variable
        wanted["runtime_env"] = {"env_vars": {f"RAY_EXPERIMENTAL_NOSET_{visible}": "1"}} if visible else None
        kind, places = ray.remote(_Actor), list[tuple[str, list[str], Any]]()
        for rank in range(size):  # the first only reserves the device of this process
            strategy = "DEFAULT" if rank else NodeAffinitySchedulingStrategy(here, soft=False)
            self._actors.append(kind.options(**wanted, scheduling_strategy=strategy).remote())
            if rank in (0, size - 1):
                places += self._places(self._actors[len(places) :], resource)
        places[1:] = sorted(places[1:], key=lambda each: (each[0] != here, each[0]))  # neighbours talk the most
        nodes, host = Counter(node for node, *_ in places), ray.util.get_node_ip_address()
        self.store = store = _serve_store(host)
        devices = [f"{platform.name}:{ids[0]}" if ids else platform.name for _, ids, _ in places]
        self.device, self.neighbours = devices[0], nodes[here]
        self._work = {
            actor.work.remote(Assignment(model, options, rank, devices[rank], nodes[node], (host, store.port))): rank
            for rank, (node, _, actor) in enumerate(places)
            if rank
        }

    def _places(self, actors: list[Any], resource: str) -> list[tuple[str, list[str], Any]]:
        try:
            found = ray.get([actor.place.remote(resource) for actor in actors], timeout=_SECONDS_TO_PLACE)
        except ray.exceptions.RayError as error:
            raise OptionError(f"Ray could not place the workers, of which one is on this node: {error}") from error
        return [(*place, actor) for place, actor in zip(found, actors, strict=True)]

    def failure(self) -> str | None:
        with self._asking:
            return self._first_ended()

    def _first_ended(self) -> str | None:
        for ended in ray.wait(list(self._work), timeout=0)[0] if self._actors else ():
            try:
                ray.get(ended)
            except ray.exceptions.RayError as error:
                return f"the worker of rank {self._work[ended]} has ended: {error}"
            return f"the worker of rank {self._work[ended]} has ended"
        return None

    def give_up(self, cause: str) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def close(self, patience: float = 0) -> None:
        with self._asking:
            while self._actors:
                ray.kill(self._actors.pop())
            if self._joined:
                self._joined = False
                ray.shutdown()

"""Several machines, through TensorFlow's own distributed runtime.

`connect` is the client's side and `serve` the worker's. TensorFlow's servers have no
authentication, and a client runs one too, so each listens on one host only: see sockets.py.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from typing import NoReturn

import tensorflow as tf
from absl import logging

from tf_cluster_pass import progress
from tf_cluster_pass.errors import BadInputError, UnsupportedGraphError, did_you_mean
from tf_cluster_pass.placement.devices import set_remote_devices
from tf_cluster_pass.placement.host_memory import ALLOCATOR_CAP, ALLOCATOR_SWITCH
from tf_cluster_pass.runtime.distributed import sockets, worker_memory
from tf_cluster_pass.runtime.distributed.watchdog import Watchdog, Worker
from tf_cluster_pass.runtime.grappler.live_pause import paused
from tf_cluster_pass.settings import Settings
from tf_cluster_pass.tf_internals import eager_context

_DEFAULT_PORT = 2222
_CLIENT_JOB = "localhost"
_SERVING_JOBS = ("worker", "ps")
_MIB = 2**20

_surveyed: list[Worker] = []


def connect(settings: Settings) -> None:
    """Connects to the cluster, if one is set, and finds the memory of any that is connected."""
    wanted = [worker for worker in _workers_of(settings.cluster) if not _is_this_client(worker)]
    if not set(wanted) <= set(connected_workers()):
        with progress.stage("connecting to the workers"):
            _join(Watchdog(wanted, settings.worker_timeout_seconds))
    watchdog = Watchdog(connected_workers(), settings.worker_timeout_seconds)
    if watchdog.workers != _surveyed:
        with paused():
            devices = watchdog.run(
                lambda: worker_memory.worker_devices(watchdog.workers),
                "its memory size was being read",
            )
        set_remote_devices(devices)
        _surveyed[:] = watchdog.workers


def connected_workers() -> list[Worker]:
    """The other tasks of the cluster that TensorFlow is connected to, by us or by the user."""
    server = eager_context.get_server_def()
    if server is None:
        return []
    tasks = [(job.name, *task) for job in server.cluster.job for task in job.tasks.items()]
    own = (server.job_name, server.task_index)
    return [Worker(*task) for task in sorted(tasks) if task[:2] != own]


def serve(
    settings: Settings,
    *,
    task: str | None = None,
    address: str | None = None,
    memory: int | None = None,
) -> NoReturn:
    """Runs one worker until it is interrupted or terminated."""
    worker = _choose_worker(settings.cluster, task)
    host, port = _claim(address or worker.address)
    if memory is not None:
        _cap_memory(memory)
    worker_memory.publish_memory(cap_source=None if memory is None else "--memory")
    tasks = _spec(_workers_of(settings.cluster))
    tasks.setdefault(worker.job, {})[worker.task] = sockets.join_address(host, port)
    server = tf.distribute.Server(tasks, worker.job, worker.task, start=False)
    _confine(host, port)
    server.start()

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    if not sockets.is_loopback(host):
        logging.warning(
            "Whoever can reach port %d can run any code as this user. Try: keep it behind a "
            "firewall, or listen on this machine alone with --address 127.0.0.1:%d.",
            port,
            port,
        )
    print(f"Worker {worker.name} is listening on {sockets.join_address(host, port)}.", flush=True)
    stop.wait()
    os._exit(0)  # a started server cannot be stopped, and aborts the process when it is freed


def _workers_of(cluster: Mapping[str, Sequence[str]]) -> list[Worker]:
    jobs = sorted(cluster)
    return [Worker(job, *task) for job in jobs for task in enumerate(cluster[job])]


def _spec(workers: Sequence[Worker]) -> dict[str, dict[int, str]]:
    jobs: dict[str, dict[int, str]] = {}
    for worker in workers:
        jobs.setdefault(worker.job, {})[worker.task] = worker.address
    return jobs


def _own_task() -> str | None:
    """This process's task by TF_CONFIG, as "job:index"."""
    try:
        task = json.loads(os.environ["TF_CONFIG"])["task"]
        return f"{task.get('type', 'worker')}:{task.get('index', 0)}"
    except (KeyError, ValueError, TypeError, AttributeError):
        return None


def _is_this_client(worker: Worker) -> bool:
    """TF_CONFIG lists the chief, which is this process, along with the servers."""
    return worker.job not in _SERVING_JOBS and f"{worker.job}:{worker.task}" == _own_task()


def _join(watchdog: Watchdog) -> None:
    if not tf.executing_eagerly():
        raise UnsupportedGraphError(
            "A cluster cannot be connected inside a tf.function or a tf.Graph.",
            hint="load the model first, outside of it.",
        )
    if earlier := connected_workers():
        logging.warning(
            "Connecting to %s in place of %s. Models on the earlier workers stop working.",
            *(", ".join(worker.address for worker in side) for side in (watchdog.workers, earlier)),
        )
    # Workers fetch a call's inputs from the client, so they need an address that reaches it.
    host, port = sockets.claim(min(watchdog.await_workers(), key=sockets.is_loopback))
    client = Worker(_CLIENT_JOB, 0, sockets.join_address(host, port))
    cluster = tf.train.ClusterSpec(_spec([*watchdog.workers, client]))

    gc.collect()  # TensorFlow logs an error for each older function that is freed afterwards

    def join() -> None:
        tf.config.experimental_connect_to_cluster(cluster, job_name=_CLIENT_JOB)
        tf.config.list_logical_devices()  # TensorFlow puts off connecting until it is needed

    watchdog.run(join, "connecting")
    if sockets.can_confine():
        _confine(host, port)
    else:
        logging.warning(
            "TensorFlow listens on port %d of every network interface, without authentication. "
            "Try: keep this machine behind a firewall.",
            port,
        )


def _choose_worker(cluster: Mapping[str, Sequence[str]], task: str | None) -> Worker:
    given = task or _own_task() or "0"
    job, _, index = given.strip().removeprefix("/job:").replace("/task:", ":").rpartition(":")
    job = job or (next(iter(cluster)) if len(cluster) == 1 else "worker")
    if not (index.isascii() and index.isdigit() and len(index) < 5 and job.isidentifier()):
        raise BadInputError(f'"{given}" is not a task: expected one such as "1" or "ps:0".')
    if not cluster:
        return Worker(job, int(index), f"{sockets.LOOPBACK}:{_DEFAULT_PORT + int(index)}")
    if int(index) >= len(cluster.get(job, ())):
        known = [f"{worker.job}:{worker.task}" for worker in _workers_of(cluster)]
        raise BadInputError(
            f'The cluster has no task "{job}:{index}": expected one of {", ".join(known)}.'
            f"{'' if job in cluster else did_you_mean(job, cluster)}",
            hint="choose one with --task.",
        )
    return Worker(job, int(index), cluster[job][int(index)])


def _claim(address: str) -> tuple[str, int]:
    try:
        host, port = sockets.claim(*sockets.split_address(address))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise BadInputError(
            f"The worker cannot listen on {address}: {reason}.",
            hint="give a free port on one of this machine's addresses with --address.",
        ) from None
    if not sockets.can_confine() and host not in ("0.0.0.0", "::"):
        raise UnsupportedGraphError(
            f"The worker cannot listen on {host} alone: only on Linux can TensorFlow be kept "
            "from listening on every network interface.",
            hint=f"accept that with --address 0.0.0.0:{port}, behind a firewall.",
        )
    return host, port


def _confine(host: str, port: int) -> None:
    try:
        sockets.confine(host, port)
    except OSError as error:
        raise UnsupportedGraphError(
            f"TensorFlow listens on port {port} of every network interface, and could not be "
            f"restricted to {host}: {error}.",
            hint="end this program. Behind a firewall, start workers with --address 0.0.0.0:PORT "
            "and connect with tf.config.experimental_connect_to_cluster.",
        ) from None


def _cap_memory(memory: int) -> None:
    if memory < _MIB:
        raise BadInputError(f"--memory is too small: expected at least 1 MiB, got {memory} bytes.")
    os.environ[ALLOCATOR_SWITCH] = "true"
    os.environ[ALLOCATOR_CAP] = str(memory // _MIB)

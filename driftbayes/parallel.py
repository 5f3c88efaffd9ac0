"""Independent jobs on local processes or a Dask cluster: streams, replicate filters, calibration runs."""

import gc
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

import joblib
import numpy as np
from joblib.externals.loky.process_executor import TerminatedWorkerError
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

import driftbayes


class WorkerError(RuntimeError):
    """The workers could not be reached, or died under a job."""


def map_in_order[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    scheduler: Any = None,
    on_error: Callable[[Item, Exception], Result] | None = None,
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item, in order, computing them in parallel.

    Results do not depend on where they are computed, provided that each item carries its own seed.
    The jobs' warnings are raised again in the caller.

    Parameters
    ----------
    function : callable
        It travels by cloudpickle, so closures and PyMC models may be part of it.
    items : iterable
    workers : int, optional
        Local processes; by default one for each core. With 1, the jobs run in this process.
    scheduler : str or distributed.Client, optional
        A Dask cluster to use instead. The jobs of a worker that is lost are run again on the others.
    on_error : callable, optional
        Turns an item and its exception into a result. Without it, the first exception is raised.

    Examples
    --------
    >>> list(map_in_order(abs, [-1, 2], workers=2))
    [1, 2]
    """
    if workers is not None and (not isinstance(workers, Integral) or workers < 1):
        raise ValueError(f"workers must be a whole number, 1 or more, not {workers!r}.")
    if workers is not None and scheduler is not None:
        raise ValueError("Give either workers, for local processes, or a scheduler, but not both.")
    jobs, task = list(items), partial(_attempt, function)
    outcomes = _on_processes(task, jobs, workers) if scheduler is None else _on_dask(task, jobs, scheduler)

    def results() -> Iterator[Result]:
        with closing(outcomes):  # an error cancels the other jobs at once
            for item, outcome in zip(jobs, outcomes, strict=True):
                for warning in outcome.warnings:
                    warnings.warn(warning, stacklevel=2)
                if outcome.error is None:
                    yield outcome.result
                elif on_error is None:
                    raise outcome.error
                else:
                    yield on_error(item, outcome.error)

    return results()


@dataclass(frozen=True)
class _Outcome:
    result: Any = None
    error: Exception | None = None
    warnings: tuple[Any, ...] = ()


@lru_cache(1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Search the loaded libraries only when more has been imported, since it takes as long as a short job."""
    return ThreadpoolController()


def _attempt(function: Callable[[Any], Any], item: Any) -> _Outcome:
    # One BLAS thread everywhere: the order of a sum, and so its last bit, depends on the number of threads.
    with _thread_pools(len(sys.modules)).limit(limits=1), warnings.catch_warnings(record=True) as caught:
        try:
            return _Outcome(function(item), warnings=tuple(warning.message for warning in caught))
        except Exception as error:
            return _Outcome(error=error)


def _on_processes(
    task: Callable[[Any], _Outcome], jobs: list[Any], workers: int | None
) -> Generator[_Outcome]:
    count = min(workers or joblib.cpu_count(), len(jobs))
    if count <= 1:
        yield from map(task, jobs)
        return
    pool = joblib.Parallel(
        count,
        backend="loky",
        return_as="generator",
        max_nbytes=None,  # or large arrays would be mapped read-only, which Numba compiles for afresh
        initializer=_prepare_worker,
        initargs=(os.getpid(), gc.get_threshold()),
    )
    outcomes = pool(joblib.delayed(task)(job) for job in jobs)
    try:
        for outcome in outcomes:  # noqa: UP028 (yield from would close it outside the filter below)
            yield outcome
    except TerminatedWorkerError as error:
        raise WorkerError(
            "A worker process was killed, perhaps for lack of memory. Use fewer workers."
        ) from error
    finally:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that jobs were cancelled
            outcomes.close()


@contextmanager
def starting_workers(needs: Any, jobs: int, workers: int | None) -> Iterator[None]:
    """While the block runs, let local workers for at least so many ``jobs`` start and import ``needs``."""
    count = min(workers or joblib.cpu_count(), jobs)
    with ThreadPoolExecutor(1) as background:
        if count > 1:
            background.submit(list, map_in_order(bool, [needs] * count, workers=count))
        yield


def _prepare_worker(parent: int, gc_threshold: tuple[int, ...]) -> None:
    """Collect garbage as seldom as the parent does, and end if the parent is killed."""
    gc.set_threshold(*gc_threshold)

    def watch() -> None:  # or the worker would stay on, with its memory and the log held open
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


def _on_dask(task: Callable[[Any], _Outcome], jobs: list[Any], scheduler: Any) -> Generator[_Outcome]:
    try:
        import distributed
    except ImportError as error:
        raise WorkerError(
            'A scheduler needs the dask extra: pip install ".[dask]" in the project.'
        ) from error
    own = isinstance(scheduler, str)
    try:
        client = distributed.Client(scheduler, set_as_default=False) if own else scheduler
    except OSError as error:
        raise WorkerError(f"No Dask scheduler answers at {scheduler}. Check the address.") from error
    futures: list[Any] = []
    try:
        if not client.nthreads():
            warnings.warn("The Dask cluster has no workers yet. Waiting for one.", stacklevel=1)
        with warnings.catch_warnings():
            # Dask would rather have the data scattered, but scattered data is lost with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            # Each job is wrapped, or Dask would look inside its lists and tuples for tasks.
            futures = client.map(_call, [_Job(task, job) for job in jobs], pure=False)
        for future in futures:
            try:
                yield future.result()
            except distributed.KilledWorker:
                yield _Outcome(error=WorkerError("Every worker that tried this job died."))
    except (distributed.CancelledError, OSError) as error:
        raise WorkerError(f"The Dask cluster was lost: {error}") from error
    finally:
        futures.clear()
        if own:
            client.close()


class _Job:
    def __init__(self, task: Callable[[Any], _Outcome], item: Any) -> None:
        self.task, self.item = task, item


_ONE_JOB_AT_A_TIME = threading.Lock()  # a worker's threads would share its warning filters and thread limits


def _call(job: _Job) -> _Outcome:
    with _ONE_JOB_AT_A_TIME:
        return job.task(job.item)


@dataclass(frozen=True)
class StreamResult:
    """What became of one stream.

    Attributes
    ----------
    classifier
        After the last batch; if the stream failed, as it was given.
    probabilities : list of arrays of shape (rows, classes)
        For each batch, after the update on it. Columns follow ``classifier.classes_``.
    error : Exception or None
        Why the stream failed. ``probabilities`` is then empty.
    """

    classifier: Any
    probabilities: list[NDArray[np.float64]]
    error: Exception | None = None


def classify_streams[Name: Hashable](
    streams: Mapping[Name, Iterable[Any]],
    classifier: Any = None,
    *,
    workers: int | None = None,
    scheduler: Any = None,
) -> dict[Name, StreamResult]:
    """Classify independent streams in parallel. A stream that fails is reported, and the rest finish.

    Parameters
    ----------
    streams : mapping from a name to that stream's batches
        Each batch is ``X``, ``(X, y)`` or ``(X, y, dt)``. A new stream starts with a labelled batch.
    classifier : stream classifier, or a mapping from each name to one, optional
        Each stream gets its own copy, which goes on from where it is if it is fitted.
        By default ``DriftClassifier(random_state=0)``.
    workers : int, optional
        Local processes; by default one for each core. With 1, the streams run in this process.
    scheduler : str or distributed.Client, optional
        A Dask cluster to use instead.

    Returns
    -------
    dict
        From each name to a result with three attributes. ``classifier`` is as it stands after the last batch.
        ``probabilities`` has an array of shape (rows, classes) for each batch, after the update on it.
        ``error`` is None, or why the stream failed, in which case its classifier is as it was given.

    Examples
    --------
    >>> streams = {seed: db.simulate.rotating(steps=5, random_seed=seed).batches() for seed in range(3)}
    >>> db.classify_streams(streams, workers=1)[2].probabilities[-1].shape
    (200, 2)
    """
    if classifier is None:
        classifier = driftbayes.DriftClassifier(random_state=0)
    starts = classifier if isinstance(classifier, Mapping) else dict.fromkeys(streams, classifier)
    if missing := [name for name in streams if name not in starts]:
        raise ValueError(f"There is no classifier for the streams {missing}.")
    jobs = [(starts[name], list(batches)) for name, batches in streams.items()]
    results = map_in_order(
        _classify_stream,
        jobs,
        workers=workers,
        scheduler=scheduler,
        on_error=lambda job, error: StreamResult(job[0], [], error),
    )
    return dict(zip(streams, results, strict=True))


def _classify_stream(job: tuple[Any, list[Any]]) -> StreamResult:
    if not job[1]:
        raise ValueError("The stream has no batches.")
    classifier = deepcopy(job[0])
    found = [classifier.update(*(batch if isinstance(batch, tuple) else (batch,))) for batch in job[1]]
    classes = len(classifier.classes_)  # a class that came later had no probability before it did
    return StreamResult(classifier, [np.pad(p, [(0, 0), (0, classes - p.shape[1])]) for p in found])

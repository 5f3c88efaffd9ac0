"""Running replicate filters over a model's own data: where, with a progress bar, and with warnings."""

import importlib.util
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from driftbayes.inference import errors, numerics, smc
from driftbayes.limits import LimitError
from driftbayes.parallel import map_in_order

from .arguments import check_count

_LARGEST_BYTES = 8 * 2**30
_LARGEST_DISAGREEMENT = 1.0  # in posterior SDs
_PATIENCE = 2.0  # seconds before a progress bar appears


def run_replicates(
    sampler: smc.Sampler[Any],
    *,
    draws: int,
    replicates: int,
    smooth: bool,
    predictive: bool = False,
    threads: int = 1,
    workers: int | None = None,
    scheduler: Any = None,
    progressbar: bool | None = None,
) -> list[smc.Run]:
    """Return independent runs, of which the first has the sampler's own seed."""
    check_count("draws", draws)
    check_count("replicates", replicates)
    _check_size(sampler, draws * replicates, smooth)
    job = partial(smc.run_filter, draws=draws, smooth=smooth, predictive=predictive)
    samplers = [sampler.with_settings(sampler.settings.replicate(number)) for number in range(replicates)]
    steps, runs = sampler.space.steps, list[smc.Run]()
    with progress("Filtering", steps * replicates, progressbar) as report:
        if workers is None and scheduler is None:
            for done, one in enumerate(samplers):
                runs.append(job(one, threads=threads, progress=partial(report, start=done * steps)))
        else:
            for run in map_in_order(job, samplers, workers=workers, scheduler=scheduler):
                runs.append(run)
                report(steps * len(runs))
    return runs


def _check_size(sampler: smc.Sampler[Any], draws: int, smooth: bool) -> None:
    space = sampler.space
    kept = sampler.memory(space.steps) * (space.stages[-1].width + 2) * sampler.settings.particles
    if smooth and 8 * kept > _LARGEST_BYTES:
        raise LimitError(
            f"Smoothing would hold {8 * kept / 2**30:.0f} GiB of particles. Use fewer, or history= "
            "for the last steps."
        )
    size = (
        8 * space.steps * draws * sum(math.prod(space.variables[name].other_shape) for name in space.reported)
    )
    if size > _LARGEST_BYTES:
        raise LimitError(
            f"The result would hold {size / 2**30:.0f} GiB of draws. Ask for fewer draws, or use step()."
        )


@contextmanager
def progress(
    title: str, total: int | None, show: bool | None, patience: float = _PATIENCE
) -> Iterator[Callable[..., None]]:
    """Yield a function to call with the work done. By default, a terminal gets a bar if that is slow."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    can_draw = (
        importlib.util.find_spec("ipywidgets") is not None if console.is_jupyter else console.is_terminal
    )
    wanted = can_draw if show is None else show
    bar = Progress(
        console=console,
        transient=show is None,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, due = bar.add_task(title, total=total), time.monotonic() + (patience if show is None else 0.0)

    def report(done: int, start: int = 0) -> None:
        nonlocal due
        if wanted and time.monotonic() >= due:
            bar.start()
            bar.update(task, completed=start + done, refresh=True)
            due = time.monotonic() + 0.2

    token = numerics.on_progress.set(lambda: report(int(bar.tasks[0].completed)))
    try:
        yield report
        bar.update(task, completed=total)
    finally:
        numerics.on_progress.reset(token)
        if bar.live.is_started:
            bar.stop()


class StepProgress:
    """A context in which long work gets a bar with no end. It costs next to nothing until then."""

    def __enter__(self) -> None:
        self._began = time.monotonic()
        self._bar: ExitStack | None = None
        self._token = numerics.on_progress.set(self._show)

    def _show(self) -> None:
        if time.monotonic() - self._began >= _PATIENCE:
            self._bar = ExitStack()
            self._bar.enter_context(progress("Moving the particles", None, None, patience=0.0))(0)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        numerics.on_progress.reset(self._token)


def warn_of_trouble(runs: list[smc.Run], stacklevel: int = 3) -> None:
    """Warn once, of the worst step if any went wrong, and else of replicates that disagree."""
    troubles = [(run.infos[now].ess, now, text) for run in runs for now, text in run.troubles.items()]
    if troubles:
        count, (_, when, text) = len({now for _, now, _ in troubles}), min(troubles)
        message = f"At {count} of {len(runs[0].infos)} steps, and worst at step {when}, {text}"
    elif apart := [name for name, gap in smc.disagreements(runs).items() if gap > _LARGEST_DISAGREEMENT]:
        message = (
            f"The replicates' means of {apart} differ by more than their posterior SDs, so each has lost "
            "part of the posterior. Try more particles, or narrower priors for the static parameters."
        )
    else:
        return
    warnings.warn(message, errors.CollapseWarning, stacklevel=stacklevel)

"""Progress through an audit's steps, with the time left for them all."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from neuroprofile.progress import progress
from neuroprofile.run.audit.sizes import share_to_fit_on
from neuroprofile.run.audit.subject import Subject

# The shares of a grid that the exact and the approximate search try, and the preprocessings that are checked.
_EXACT, _APPROXIMATE, _RECIPES = 0.8, 0.18, 9


def planned_passes(subject: Subject, views: int) -> dict[str, float]:
    """About how many forward passes each step takes."""
    sizes, n, names = subject.sizes, len(subject.test), list(subject.families)
    fitted = share_to_fit_on(n)
    lessons = len(names) * min(sizes.errors_size, 4 * fitted * n)
    tried = min(n, sizes.search_size) * (_APPROXIMATE if sizes.approximate else _EXACT)
    plan = {"preprocessing": _RECIPES * min(n, sizes.check_size), "unchanged": float(n)}
    plan |= dict.fromkeys(names, sizes.copies)
    for name, family in subject.families.items():
        plan[f"{name} search"] = tried * len(family.grid(subject.dataset.shape))
    plan["error model"] = (fitted * n + lessons) * (1 + views) + 5 * sizes.errors_size * bool(views)
    plan["risks"] = views * (1 - fitted) * (n + len(names) * sizes.copies)
    if subject.train:
        plan["training"] = len(subject.train)
        plan["error model"] += (2 + len(names) / 2) * min(sizes.errors_size, len(subject.train))
    if subject.unfamiliar is not None:
        plan["unfamiliar"] = len(subject.unfamiliar)
    return plan


class TimeLeft:
    """Goes by the time that a pass has taken so far, with all the work around it."""

    def __init__(self, plan: dict[str, float]) -> None:
        self._waiting, self._count = dict(plan), len(plan)
        self._bar: tqdm | None = None
        self._planned = self._passes = self._seconds = self._since = 0.0

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._planned, self._since = self._waiting.pop(name, 0), time.monotonic()
        with progress(f"step {self._count - len(self._waiting)} of {self._count}, {name}", None) as self._bar:
            try:
                yield
            finally:
                self._bar = None

    def skip(self, name: str) -> None:
        self._waiting.pop(name, 0)
        with progress(f"step {self._count - len(self._waiting)} of {self._count}, {name}", None) as bar:
            bar.bar_format = "{desc}: kept from an earlier audit"

    def count(self, images: int) -> None:
        if self._bar is None:
            return
        now = time.monotonic()
        self._passes, self._seconds, self._since = (
            self._passes + images,
            self._seconds + now - self._since,
            now,
        )
        passes = max(0, self._planned - self._bar.n - images) + sum(self._waiting.values())
        left = passes * self._seconds / self._passes
        self._bar.set_postfix_str(f"about {tqdm.format_interval(left)} left in all", refresh=False)
        self._bar.update(images)

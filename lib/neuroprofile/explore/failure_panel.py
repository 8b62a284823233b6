"""A browser of the stored failures, a page of pictures at a time."""

import math
from typing import Any

import ipywidgets as widgets
import numpy as np

from neuroprofile.changes.families import change_text
from neuroprofile.explore import markup
from neuroprofile.explore.controls import Updates, labelled
from neuroprofile.explore.failures import SUITE_STAGES, matching, stored_failures
from neuroprofile.explore.probe import Probe
from neuroprofile.plots.theme import short
from neuroprofile.run.folder import Run
from neuroprofile.run.manifest import RUN
from neuroprofile.wording import listed

PAGE_SIZE = 12
_ANY = "any"  # not None, which a dropdown may take for no choice and show as blank


class FailurePanel:
    def __init__(self, run: Run, probe: Probe, updates: Updates) -> None:
        self._failures = stored_failures(run, probe)
        self._titles, self._value_range = probe.dataset.titles, probe.dataset.values[:2]

        classes = [(_ANY, _ANY), *((title, k) for k, title in enumerate(self._titles))]
        families = [(_ANY, _ANY), *((name, name) for name in self._failures.family.unique())]
        self.label = widgets.Dropdown(options=classes, **labelled("True class", "230px"))
        self.family = widgets.Dropdown(options=families, **labelled("Family", "230px"))
        self.unflagged = widgets.Checkbox(
            description="Not flagged", indent=False, disabled=not probe.monitor, layout={"width": "auto"}
        )
        self.page = widgets.BoundedIntText(1, min=1, **labelled("Page", "160px"))
        self.gallery = widgets.HTML()

        title = markup.heading("Stored failures")
        stages = SUITE_STAGES.values() if run.manifest.kind == RUN else ()
        if missing := [stage for stage in stages if not run.manifest.stands(stage)]:
            title += markup.lines(f"This run lacks the failures that come from {listed(missing)}.")
        filters = widgets.Box(
            [self.label, self.family, self.unflagged, self.page], layout={"flex_flow": "row wrap"}
        )
        browser = [filters, self.gallery] if len(missing) < len(SUITE_STAGES) else []
        self.widget = widgets.VBox([widgets.HTML(markup.card(title)), *browser])

        self._filter()
        updates.on_change(self._filter, self.label, self.family, self.unflagged)
        updates.on_change(self._redraw, self.page)

    def _filter(self) -> None:
        label, family = (None if menu.value == _ANY else menu.value for menu in (self.label, self.family))
        self._matches = matching(self._failures, label=label, family=family, unflagged=self.unflagged.value)
        self.page.value, self.page.max = 1, max(1, math.ceil(len(self._matches) / PAGE_SIZE))
        self._redraw()

    def _redraw(self) -> None:
        cases = self._matches.iloc[(self.page.value - 1) * PAGE_SIZE :].head(PAGE_SIZE)
        count = f"{len(self._matches):,} of {len(self._failures):,} failures match."
        self.gallery.value = markup.card(
            markup.lines(f"{count} Page {self.page.value:,} of {self.page.max:,}."),
            markup.side_by_side([self._tile(case) for case in cases.itertuples()], 120),
        )

    def _tile(self, case: Any) -> str:
        label, prediction = (short(self._titles[k]) for k in (case.label, case.prediction))
        caption = [
            f"{label} → {prediction}",
            f"test image {case.source}",
            f"{case.family} {change_text(case)}",
            *([] if np.isnan(case.distance) else [f"{case.distance:,.0f} nats"]),
            *([] if np.isnan(case.p_value) else [f"p = {case.p_value:.3g}"]),
        ]
        picture = markup.picture(case.image, self._value_range, 84, f"{label}, taken for {prediction}")
        return f'{picture}<div style="font-size:11.5px">{markup.lines(*caption)}</div>'

"""A finished audit, at work on new images."""

import threading
import warnings
from typing import Any, Self

import pandas as pd

from neuroprofile.checks import require_number
from neuroprofile.detectors.calibration import FALSE_ALARM_RATE
from neuroprofile.files import PathLike
from neuroprofile.run.audit.places import finished_audit
from neuroprofile.run.cautions import deafness
from neuroprofile.run.scoring import Scorer
from neuroprofile.summary import Summarised


class Audit(Summarised):
    """Made by `Audit.load`. `figures` is the content of audit.json."""

    def __init__(self, scorer: Scorer, figures: dict[str, Any]) -> None:
        self._scorer, self.figures, self._one_call_at_a_time = scorer, figures, threading.Lock()

    @classmethod
    def load(cls, folder: PathLike, *, trust: bool = False, model: Any = None) -> Self:
        """Read all that `score` needs. `model` is the audited model, or its name, if it is no longer where it was."""
        run = finished_audit(folder, trust=trust)
        return cls(Scorer(run, model), run.facts("audit"))

    def score(self, images: Any, *, false_alarm_rate: float = FALSE_ALARM_RATE) -> pd.DataFrame:
        """The table of `neuroprofile score`, with a row for each image. Any thread may call it.

        `images` is an array of one image or of many, a Pillow picture, a path, or a list of those.
        """
        require_number("false_alarm_rate", false_alarm_rate, above=0, at_most=1)
        # A framework spreads one call over the cores, so taking turns costs little.
        with self._one_call_at_a_time:
            data = self._scorer.inputs(images)
            monitor, titles = self._scorer.monitor, self._scorer.dataset.titles
            deaf = deafness(monitor, false_alarm_rate, titles) if monitor else ()
            for caution in filter(None, [self._scorer.scale_caution(data), *deaf]):
                warnings.warn(caution, stacklevel=2)
            tables = self._scorer.tables(data, false_alarm_rate, self._scorer.tally())
            return pd.concat(tables, ignore_index=True)

    def threshold(self, *, max_error: float = 0.02) -> float:
        """Accept predictions whose risk is at most this. See `ErrorModel.threshold`."""
        assert self._scorer.errors, "every audit has an error model"
        return self._scorer.errors.threshold(max_error=max_error)

    def _summary(self) -> dict[str, str]:
        figures = self.figures
        return {"model": figures["model"], "test": figures["test"], "accuracy": f"{figures['accuracy']:.1%}"}

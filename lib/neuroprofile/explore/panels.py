"""The panels put together, as explore.ipynb shows them."""

import ipywidgets as widgets
from IPython.display import HTML

from neuroprofile.explore import markup
from neuroprofile.explore.choice import chosen_run
from neuroprofile.explore.controls import Updates
from neuroprofile.explore.failure_panel import FailurePanel
from neuroprofile.explore.image_panel import ImagePanel
from neuroprofile.explore.neuron_panel import NeuronPanel
from neuroprofile.explore.probe import Probe
from neuroprofile.files import PathLike
from neuroprofile.run.folder import Run


class Explorer(widgets.VBox):
    """Every panel is drawn once at the start, which also warms TensorFlow and numba up."""

    def __init__(self, run: Run) -> None:
        probe, updates = Probe(run), Updates()
        self.alert = updates.alert
        self.neurons = NeuronPanel(probe, updates)
        self.images = ImagePanel(probe, updates, self.neurons.show)
        self.failures = FailurePanel(run, probe, updates)
        title = widgets.HTML(markup.card(markup.heading(f"{run.dataset.name}, in {run.folder}")))
        super().__init__([title, self.alert, self.images.widget, self.neurons.widget, self.failures.widget])


def explore(run_dir: PathLike | None = None, *, trust: bool = False) -> Explorer | HTML:
    """The explorer for the run that `chosen_run` finds, or else what to do about there being none."""
    try:
        return Explorer(chosen_run(run_dir, trust=trust))
    except ValueError as error:
        return HTML(markup.card(markup.heading("The explorer cannot open."), markup.lines(str(error))))

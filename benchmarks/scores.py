"""The speed of the distance and the monitor, on the training profiles of a finished run."""

from functools import partial

import numpy as np
from _common import run_from_arguments, show_ratio, timed
from dnn_tip.surprise import MDSA, MultiModalSA

from neuroprofile import Monitor, ProfileModel, Trace
from neuroprofile.study.baselines import sorted_by_class
from neuroprofile.study.baselines.neighbours import fit_neighbours


def main() -> None:
    run = run_from_arguments(__doc__, "02_extract")
    stored, labels = run.trace("train"), np.array(run.split("train").labels)
    train = Trace(np.array(stored.activations), np.array(stored.logits))
    activations, predictions = train.activations, train.predictions
    images, net = np.array(run.split("test").images), run.classifier()
    print(f"training profiles: {activations.shape}; test images: {len(images)}")

    one_pass = timed(lambda: activations.sum(axis=1), 9)[0]
    fitting, profiles = timed(lambda: ProfileModel().fit(activations, labels))
    show_ratio("ProfileModel.fit / sum", fitting, one_pass)
    show_ratio(
        "ProfileModel.distance / sum",
        timed(lambda: profiles.distance(activations, predictions), 9)[0],
        one_pass,
    )

    forward, test = timed(lambda: net.trace(images))
    mdsa = MultiModalSA.build_by_class(activations, labels, lambda members, _: MDSA(members))
    distance = timed(lambda: profiles.distance(test.activations, test.predictions), 9)[0]
    show_ratio(
        "dnn-tip's MDSA / ProfileModel.distance",
        timed(lambda: mdsa(test.activations, test.predictions), 1)[0],
        distance,
    )

    fitting, monitor = timed(lambda: Monitor().fit(train, labels), 1)
    show_ratio("Monitor.fit / forward pass over as many images", fitting, forward * len(train) / len(test))
    scoring = timed(lambda: monitor.score(test), 9)[0]
    show_ratio("Monitor.score / forward pass", scoring, forward)
    variants = {each.options: each for each in fit_neighbours(*sorted_by_class(train, labels))}
    for scope in ("class", "all"):
        nearest = variants[f"among: {scope}, k: 1"]
        # A new trace for each try, since a baseline remembers its work on the last.
        searching = timed(partial(lambda rival: rival.score(test[:]), nearest), 2)[0]
        show_ratio(f"neighbours ({scope}) / Monitor.score", searching, scoring)


if __name__ == "__main__":
    main()

"""`Audit.refit` on 300 labels, from PACS photographs to each other domain. See docs/refit.md.

Each domain is halved as in _subjects.py. The design saw only first halves. The labels are drawn from the second half,
and the refitted audit is judged on the rest of that half.
"""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
from _real import DOMAINS, PACS, SMALL_PHOTOGRAPHS, with_head_for
from _subjects import halves, pictures

from neuroprofile import Audit
from neuroprofile.data.dataset import Split
from neuroprofile.stats.detection import auroc

N_LABELS = 300
MAX_JUDGED = 900  # images of a domain, which bounds the time
MAX_ERROR = 0.1
N_DRAWS = 5  # of the labelled images


def first_audit() -> tuple[Audit, dict[str, Split]]:
    """An audit of ResNet-18 with a head for the photographs, and the second half of each other domain."""
    sets = {name: halves(pictures(f"{PACS}/{name}", SMALL_PHOTOGRAPHS), False) for name in DOMAINS}
    train, test = sets.pop("photo")
    net = with_head_for(train.images, train.labels, SMALL_PHOTOGRAPHS)
    # The search and the copies for measuring play no part in a refit, so they are cut short.
    audit = Audit.run(
        net, (test.images, test.labels), train=(train.images, train.labels), search_size=1, copies=300
    )
    return audit, {name: second[: N_LABELS + MAX_JUDGED] for name, (_, second) in sets.items()}


def one_draw(audit: Audit, domain: Split, old_scores: pd.DataFrame, seed: int) -> dict[str, Any]:
    """Refit on some images of a domain, and judge on the others."""
    labelled, judged = np.split(np.random.default_rng(seed).permutation(len(domain)), [N_LABELS])
    began = time.perf_counter()
    better = audit.refit((domain.images[labelled], domain.labels[labelled]))
    seconds = time.perf_counter() - began

    scores = better.score(domain.images[judged])
    wrong = scores.prediction.to_numpy() != domain.labels[judged]
    old_risks = old_scores.risk.to_numpy()[judged]
    risks = scores.risk.to_numpy()
    accepted = risks <= better.threshold(max_error=MAX_ERROR)
    watch = better.watch(max_error=MAX_ERROR)
    watch_accepted = watch.add(scores).accepted.to_numpy()
    return {
        "accuracy": 1 - wrong.mean(),
        "old_auroc": auroc(old_risks[~wrong], old_risks[wrong]),
        "auroc": auroc(risks[~wrong], risks[wrong]),
        "out_of_fold_auroc": better.figures["errors"]["auroc"],
        "correct_accepted": accepted[~wrong].mean(),
        "wrong": wrong[accepted].sum() / max(1, accepted.sum()),
        "watch_correct_accepted": watch_accepted[~wrong].mean(),
        "watch_wrong": wrong[watch_accepted].sum() / max(1, watch_accepted.sum()),
        "alarm": bool(watch.status().alarm),
        "guaranteed": better.figures["refit"]["guaranteed"],
        "seconds": seconds,
    }


def pacs() -> pd.DataFrame:
    """A row for each domain and each draw of its labels."""
    rows = {}
    with warnings.catch_warnings(action="ignore"):  # on duplicates, and on classes too small to be flagged
        audit, domains = first_audit()
        for name, domain in domains.items():
            old_scores = audit.score(domain.images)
            for seed in range(N_DRAWS):
                rows[name, seed] = one_draw(audit, domain, old_scores, seed)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["domain", "draw"])


if __name__ == "__main__":
    draws = pacs()
    print(draws.round(3).to_string(), draws.groupby("domain").mean().round(3).to_string(), sep="\n")

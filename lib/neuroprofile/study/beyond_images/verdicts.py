"""The verdict on the paper's last sentence: its method is for any network that ends in a dense layer and a softmax.

Three questions are asked of each network, and each has a rule. The rules were fixed before the experiment first ran.
A verdict of "fails" is a result: never adjust a rule or a setting to change one.
"""

from collections.abc import Iterator, Sequence

import pandas as pd

from neuroprofile.display import span
from neuroprofile.study.beyond_images.results import VERDICT_COLUMNS, BeyondImages
from neuroprofile.study.claims import (
    FAILS,
    HOLDS,
    PARTLY,
    UNTESTED,
    Finding,
    HeldOutLikeTrain,
    Measurements,
    NoiseFarFromTrain,
    RotationFarFromTrain,
)

COMPUTED = "The method can be computed"
SEPARATES = "The distance separates the sets as in the paper"
DETECTS = "The distance detects errors"
LAST_SENTENCE = "The method applies beyond images"

# The comparisons of the paper's Tables VI to VIII, by the set that is compared with the training set. Each is
# judged by the rule that judges it on images.
COMPARISONS = {
    "test": ("Test inputs score like training inputs", HeldOutLikeTrain()),
    "noise": ("Noise scores far beyond training inputs", NoiseFarFromTrain()),
    "failures": ("Failures score far from training inputs", RotationFarFromTrain()),
}
CHANCE = 0.5  # the AUROC of a score that knows nothing

BEYOND_RULES = {
    COMPUTED: "It holds if every input of the four sets gets a finite distance, and fails otherwise.",
    SEPARATES: (
        "Test inputs, noise and failures are each compared with the training inputs, by the rules for images. "
        "It holds if all three comparisons hold, fails if two or more fail, and otherwise holds partly."
    ),
    DETECTS: (
        "The AUROC is that of wrong against right predictions, on test inputs transformed at a random strength. "
        f"It fails unless the AUROC's 95% interval lies above {CHANCE}. It holds partly if confidence is "
        "significantly better, and otherwise it holds."
    ),
    LAST_SENTENCE: (
        "It holds if, on both networks, the method can be computed and separates the sets. It fails if the method "
        "cannot be computed on a network, or if the separation fails on both. Otherwise it holds partly. "
        "Error detection does not count, because the paper does not claim it."
    ),
}


def judge_beyond_images(results: BeyondImages) -> pd.DataFrame:
    """Apply `BEYOND_RULES`.

    Returns:
        A row for each "network" and "statement", with what was "observed" and the "verdict". The three comparisons
        have rows too. The last row is the verdict on the paper's last sentence, and its network is "both".
    """
    rows = []
    for network in results.networks.network:
        for statement, finding in _findings(results, network):
            rows.append((network, statement, finding.observed, finding.verdict))
    table = pd.DataFrame(rows, columns=VERDICT_COLUMNS)

    computed = table.verdict[table.statement == COMPUTED].tolist()
    separates = table.verdict[table.statement == SEPARATES].tolist()
    observed = (
        f"computed on {computed.count(HOLDS)} of {len(computed)} networks; "
        f"the separation holds on {separates.count(HOLDS)}, and partly on {separates.count(PARTLY)}"
    )
    table.loc[len(table)] = ["both", LAST_SENTENCE, observed, last_sentence_verdict(computed, separates)]
    return table


def separation_verdict(comparisons: Sequence[str]) -> str:
    """The rule `SEPARATES`, from the verdicts of one network's three comparisons."""
    if comparisons.count(FAILS) >= 2:
        return FAILS
    if UNTESTED in comparisons:
        return UNTESTED
    return HOLDS if set(comparisons) == {HOLDS} else PARTLY


def detection_verdict(auroc_low: float, confidence_lead_low: float) -> str:
    """The rule `DETECTS`, from the low ends of two intervals: the distance's AUROC, and confidence's minus that."""
    if pd.isna(auroc_low):
        return UNTESTED
    if auroc_low <= CHANCE:
        return FAILS
    return PARTLY if confidence_lead_low > 0 else HOLDS


def last_sentence_verdict(computed: Sequence[str], separates: Sequence[str]) -> str:
    """The rule `LAST_SENTENCE`, from each network's verdicts on the first two statements."""
    if FAILS in computed or set(separates) == {FAILS}:
        return FAILS
    if UNTESTED in separates:
        return UNTESTED
    return HOLDS if set(separates) == {HOLDS} else PARTLY


def _findings(results: BeyondImages, network: str) -> Iterator[tuple[str, Finding]]:
    """Each statement with its finding on one network."""
    sets, summary, tests, detection = (
        table[table.network == network]
        for table in (results.sets, results.summary, results.tests, results.detection)
    )
    papers_sets = sets[sets["set"].isin(["train", *COMPARISONS])]
    n_inputs = papers_sets.n.sum()
    n_scored = papers_sets.scored.sum()
    observed = f"{n_scored:,} of {n_inputs:,} inputs have a finite distance"
    yield COMPUTED, Finding(observed, HOLDS if n_scored == n_inputs else FAILS)

    deltas = tests[["set", "class", "cliffs_delta"]]
    measured = Measurements(summary.merge(deltas, how="left").set_index(["set", "class"]))
    verdicts = []
    for set_name, (statement, claim) in COMPARISONS.items():
        verdict = claim.judge(measured, set_name).verdict  # type: ignore[union-attr]
        verdicts.append(verdict)
        judged = measured.deltas(set_name)
        n_classes = len(measured.of(set_name))
        observed = (
            f"delta {span(judged, '.3f')}, in the {len(judged)} of {n_classes} classes with enough inputs"
        )
        yield statement, Finding(observed, verdict)
    observed = f"holds in {verdicts.count(HOLDS)} of {len(verdicts)} comparisons"
    yield SEPARATES, Finding(observed, separation_verdict(verdicts))

    scores = detection[detection["set"] == "transformed"].set_index("detector")
    distance = scores.loc["distance"]
    observed = f"AUROC {distance.auroc:.3f}, against {scores.auroc['confidence']:.3f} for confidence"
    yield DETECTS, Finding(observed, detection_verdict(distance.auroc_low, distance.difference_low))

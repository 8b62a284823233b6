"""The paper, replicated and extended. Nothing outside this package knows of its claims or its numbers.

docs/study-library.md describes the public names below.
"""

from typing import TYPE_CHECKING

from neuroprofile.lazy import lazy_exports

# ruff: noqa: F401
if TYPE_CHECKING:
    from neuroprofile.arrays import as_many_as_fit, child_seed
    from neuroprofile.changes.copies import Copies
    from neuroprofile.changes.families import change_text
    from neuroprofile.changes.search import search, search_past
    from neuroprofile.changes.suite import Suite
    from neuroprofile.checks import BadInput
    from neuroprofile.detectors.histograms import Distance, distance_of, distance_table
    from neuroprofile.detectors.log_odds import error_log_odds
    from neuroprofile.display import SET_STYLES
    from neuroprofile.images.catalogue import DEFAULT_FAMILIES, combination
    from neuroprofile.models.classifier import fine_tuned
    from neuroprofile.study.baselines import GaussianProfiles
    from neuroprofile.study.benchmark import Benchmark, fit_monitors, with_layers_of
    from neuroprofile.study.benchmark_sets import MAIN_SETS, BenchmarkSets, derive_sets, split_parts
    from neuroprofile.study.beyond_images.charts import beyond_deltas_chart, beyond_detection_chart
    from neuroprofile.study.beyond_images.public_data import PublicData
    from neuroprofile.study.beyond_images.results import BeyondImages
    from neuroprofile.study.beyond_images.verdicts import BEYOND_RULES, judge_beyond_images
    from neuroprofile.study.charts import DELTA_MARKS, auroc_heat_map
    from neuroprofile.study.claims import NOT_APPLICABLE, judge_claims, printed_tables
    from neuroprofile.study.confidence_baselines import augmented_logits, confidence, thresholded_accuracy
    from neuroprofile.study.contact_sheets import contact_sheet
    from neuroprofile.study.derived import NOISE_KINDS, Noise, survivors
    from neuroprofile.study.extensions import own_changes, own_detectors
    from neuroprofile.study.fine_tuning import (
        augmented_batches,
        failure_batches,
        mixed_batches,
        random_batches,
    )
    from neuroprofile.study.inputs import load_inputs
    from neuroprofile.study.names import display_name
    from neuroprofile.study.pictures import gallery, image_sheet
    from neuroprofile.study.recipe import Recipe
    from neuroprofile.study.stage import Stage
    from neuroprofile.study.tables import (
        SET_TITLES,
        comparison_tables,
        corrected_printed_tests,
        distance_summary_tables,
        verdict_tables,
    )
    from neuroprofile.study.training import train_network
    from neuroprofile.study.variability import (
        PAPERS_DISTANCE,
        SweepResults,
        claim_counts,
        claim_scopes,
        delta_ranges,
        headline_ranges,
        measured_deltas,
        monitor_margins,
    )
    from neuroprofile.text.synthetic import random_words

__getattr__, __dir__, __all__ = lazy_exports(__name__)

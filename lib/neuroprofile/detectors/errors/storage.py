"""An error model's file: arrays and one JSON text. docs/errors.md lists them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from neuroprofile.detectors.errors.guarantees import Record
from neuroprofile.detectors.errors.judge import Judge
from neuroprofile.detectors.errors.learner import Learner
from neuroprofile.detectors.errors.opinions import Opinions
from neuroprofile.detectors.errors.reading import Sketch
from neuroprofile.detectors.errors.viewer import Viewer
from neuroprofile.detectors.layer_gaussians import Gaussians
from neuroprofile.files import fields_from, fields_of
from neuroprofile.trace import Signature, Traceable

FORMAT, FORMAT_VERSION = "neuroprofile error model", 1


def arrays_of(judge: Judge) -> dict[str, Any]:
    viewer, opinions = judge.viewer, judge.opinions
    facts = {
        "signature": viewer.signature,
        "fill": viewer.fill,
        "views": judge.views,
        "fallback": judge.fallback,
        "validation": judge.validation.to_dict("list"),
    }
    arrays = {"facts": json.dumps(facts), "repair": opinions.repair, "probe": opinions.probe}
    for k, (sketch, gaussians) in enumerate(zip(viewer.sketches, opinions.layers, strict=True)):
        arrays |= fields_of(sketch, f"layer_{k}") | fields_of(gaussians, f"layer_{k}")
    return arrays | fields_of(judge.learner, "learner") | fields_of(judge.record, "record")


def judge_from(stored: Mapping[str, np.ndarray], net: Traceable) -> Judge:
    facts = json.loads(str(stored["facts"]))
    signature = Signature(*facts["signature"])
    layers = [f"layer_{k}" for k in range(len(signature.layers) + 1)]
    return Judge(
        Viewer(net, signature, [fields_from(stored, Sketch, name) for name in layers], facts["fill"]),
        facts["views"],
        Opinions(
            stored["repair"], stored["probe"], [fields_from(stored, Gaussians, name) for name in layers]
        ),
        fields_from(stored, Learner, "learner"),
        fields_from(stored, Record, "record"),
        pd.DataFrame(facts["validation"]),
        facts["fallback"],
    )

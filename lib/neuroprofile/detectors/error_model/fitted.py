"""All that an error model has learnt: how it scores features, and how it is stored as arrays."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from neuroprofile.changes.kinds import kind_named
from neuroprofile.data.dataset import IMAGES
from neuroprofile.detectors.error_model.encoding import Embedding, Encoder, Encoding
from neuroprofile.detectors.error_model.features import feature_matrix, feature_names
from neuroprofile.detectors.error_model.probes import ClassGaussians, Probes
from neuroprofile.detectors.error_model.regression import chance_of_either, probability
from neuroprofile.detectors.error_model.source_probes import SOURCE_FEATURES, SourceProbes, mean_roots
from neuroprofile.detectors.held_out import HeldOutRecord, RiskScores
from neuroprofile.trace import Signature, Trace, Traceable


class Fitted(NamedTuple):
    """The learnt parts of an error model.

    Attributes:
        encoder: from inputs to their logits and embeddings.
        augmentations: the test-time augmentations that encodings are averaged over.
        probes: the linear probes on the embeddings.
        error_weights: of the regression for a wrong prediction. After a fallback it has only the first feature.
        ood_weights: of the regression for an out-of-distribution input.
        clean_distance: the mean and the standard deviation of the feature penultimate_mahalanobis, over the clean
            held-out inputs.
        held_out: how the risk performed on held-out inputs. Thresholds and estimates of accuracy come from that.
        validation: a row for each family, as `ErrorModel.validation_` describes.
        fallback: why the chance of an error is only the network's calibrated confidence, or "" if it is more.
        source: the probes for a new source of inputs, if the error model was refitted. They add two features, and
            the second of those then takes the place of penultimate_mahalanobis.
    """

    encoder: Encoder
    augmentations: list[str]
    probes: Probes
    error_weights: np.ndarray
    ood_weights: np.ndarray
    clean_distance: np.ndarray
    held_out: HeldOutRecord
    validation: pd.DataFrame
    fallback: str
    source: SourceProbes | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """In the order of the columns of `features`, and of the weights."""
        return feature_names(len(self.probes.gaussians)) + (SOURCE_FEATURES if self.source else ())

    @property
    def distance_name(self) -> str:
        """The feature that the unfamiliarity is made of."""
        return "source_mahalanobis" if self.source else "penultimate_mahalanobis"

    def features(self, encodings: Sequence[Encoding], traces: Sequence[Trace]) -> np.ndarray:
        """(inputs, features), from the encoding of some inputs as given and under each augmentation.

        `traces` hold the same rows in the same order, however they are divided.
        """
        features = feature_matrix(encodings[0], encodings[1:], self.probes)
        if not self.source:
            return features
        roots = mean_roots(self.encoder, traces, len(features))
        predictions = encodings[0].logits.argmax(axis=1)
        return np.hstack(
            [features, self.source.features(roots, Encoding.mean(encodings).embeddings, predictions)]
        )

    def scores(self, features: np.ndarray, predictions: np.ndarray) -> RiskScores:
        """The risk and the unfamiliarity of some inputs, from their `features`.

        Unfamiliarity is the feature `distance_name`, in standard deviations above its mean on clean inputs.
        """
        risks = chance_of_either(
            probability(self.error_weights, features), probability(self.ood_weights, features)
        )
        distances = features[:, self.feature_names.index(self.distance_name)]
        mean, std = self.clean_distance
        return RiskScores(risks=risks, unfamiliarity=(distances - mean) / std, predictions=predictions)

    def arrays(self) -> dict[str, Any]:
        """The arrays of the stored file, which docs/errors.md lists. Their names are fixed by the released formats."""
        facts = {
            "signature": self.encoder.signature,
            "kind": self.encoder.kind.name,
            "fill": self.encoder.kind.fill,
            "views": self.augmentations,
            "fallback": self.fallback,
            "validation": self.validation.to_dict("list"),
        }
        arrays = self.encoder.kind.arrays() | {
            "facts": json.dumps(facts),
            "repair": self.probes.logit_correction,
            "probe": self.probes.lda,
            "learner_weights": self.error_weights,
            "stranger_weights": self.ood_weights,
            "usual": self.clean_distance,
        }
        if self.source:
            arrays |= self.source.arrays()
        for number, embedding in enumerate(self.encoder.embeddings):
            layer = embedding._asdict() | asdict(self.probes.gaussians[number])
            arrays |= {f"layer_{number}_{name}": values for name, values in layer.items()}
        return arrays | {f"record_{name}": values for name, values in asdict(self.held_out).items()}

    @classmethod
    def from_arrays(cls, stored: Mapping[str, np.ndarray], net: Traceable) -> Self:
        """The inverse of `arrays`. `net` is taken to be the network that it was fitted for."""
        facts = json.loads(str(stored["facts"]))
        signature = Signature(*facts["signature"])
        layers = [f"layer_{number}" for number in range(len(signature.layers) + 1)]
        embeddings = [
            Embedding(*(stored[f"{layer}_{name}"] for name in Embedding._fields)) for layer in layers
        ]
        gaussians = [
            ClassGaussians(whitening=stored[f"{layer}_whitening"], means=stored[f"{layer}_means"])
            for layer in layers
        ]
        kind = kind_named(facts.get("kind", IMAGES)).from_arrays(stored, fill=facts["fill"])
        return cls(
            encoder=Encoder(net=kind.adapted(net), kind=kind, signature=signature, embeddings=embeddings),
            augmentations=facts["views"],
            probes=Probes(logit_correction=stored["repair"], lda=stored["probe"], gaussians=gaussians),
            error_weights=stored["learner_weights"],
            ood_weights=stored["stranger_weights"],
            clean_distance=stored["usual"],
            held_out=HeldOutRecord(
                **{each.name: stored[f"record_{each.name}"] for each in fields(HeldOutRecord)}
            ),
            validation=pd.DataFrame(facts["validation"]),
            fallback=facts["fallback"],
            source=SourceProbes.from_arrays(stored),
        )

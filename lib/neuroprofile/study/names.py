"""The names under which figures and the report show the study's detectors, sets and transformations."""

# Each detector's name for a reader, and what it measures.
DETECTORS = {
    "monitor": (
        "our monitor",
        "How unlike the predicted class the activations of several layers are, combined with the logit margin",
    ),
    "monitor_no_logits": ("monitor without logits", "The monitor's score from the activations alone"),
    "monitor_no_layers": (
        "monitor without earlier layers",
        "The monitor's score from the last hidden layer and the logits",
    ),
    "monitor_no_residual": (
        "monitor without the residual",
        "The monitor's score without its term for correlated neurons",
    ),
    "monitor_untuned": (
        "monitor without tuning",
        "The monitor's score with fixed weights, which are the same for all networks",
    ),
    "distance": (
        "the paper's distance",
        "The negative log-likelihood of the activations, under the histograms of the predicted class",
    ),
    "max_softmax": ("confidence", "The softmax probability of the predicted class"),
    "deep_gini": ("DeepGini", "The Gini impurity of the softmax probabilities"),
    "logit_gap": ("logit margin", "The largest logit minus the second largest"),
    "energy": ("energy score", "The log-sum-exp of the logits"),
    "mahalanobis": (
        "Mahalanobis distance",
        "The distance of the activations from a class's mean, scaled by their covariance",
    ),
    "relative_mahalanobis": (
        "relative Mahalanobis distance",
        "The Mahalanobis distance from a class, minus that from all classes pooled",
    ),
    "likelihood_surprise": (
        "likelihood surprise (LSA)",
        "Surprise adequacy, from a kernel density estimate of the class's training activations",
    ),
    "distance_surprise": (
        "distance surprise (DSA)",
        "Surprise adequacy, from the distance to the class's nearest training image",
    ),
    "neighbours": (
        "k-nearest neighbours (kNN)",
        "The cosine distance to the nearest training images, in the last hidden layer",
    ),
    "neighbours_gap": ("kNN with logit margin", "The kNN score, combined with the logit margin"),
    "neighbours_layers": (
        "kNN with earlier layers",
        "The kNN score with the logit margin, over the same layers as the monitor",
    ),
}
DISPLAY_NAMES = {name: words for name, (words, _) in DETECTORS.items()} | {
    "risk": "our risk score",
    "averaged": "confidence with augmentation",
    "rotation_bounded": "small rotation",
    "rotation_smallest": "smallest failing rotation",
    "rotation_random": "random-angle failures",
    "rotation_confident": "confident failures",
    "rotation_matched": "angle-matched failures",
    "rotation_survivors": "rotated but correct",
    "errors": "misclassified test images",
    "ordinary": "correct test images",
    "unchanged": "clean",
    "changed": "transformed",
    "any": "any of these",
    "combination": "rotate, shift and scale",
    "jpeg": "JPEG",
    "pixel_noise": "L2-bounded noise",
    "fgsm": "FGSM attack",
    "pgd": "PGD attack",
    "blur_control": "rotated and back",
}


def display_name(name: str) -> str:
    """The reader's name for a detector, a set or a transformation, such as "small rotation".

    Any other name, such as that of a user's own detector, stays as it is. Never use this for a class,
    which a user may have called "errors".
    """
    return DISPLAY_NAMES.get(name, name)

"""The names under which figures and the report show the study's detectors, sets and transformations."""

# Each detector's name for a reader, and what it measures.
DETECTORS = {
    "monitor": ("our monitor", "How badly the layers fit the predicted class, and how narrowly it won"),
    "monitor_no_logits": ("monitor without class scores", "The monitor, from the layers alone"),
    "monitor_no_layers": ("monitor without earlier layers", "The monitor, from one layer and the class scores"),
    "monitor_no_residual": ("monitor without the residual", "The monitor, blind to neurons that vary together"),
    "monitor_untuned": ("monitor with fixed weights", "The monitor, with weights that are the same for all networks"),
    "distance": ("the paper's distance", "How rare each activation is in the predicted class, summed"),
    "max_softmax": ("confidence", "The probability that the network gives its answer"),
    "deep_gini": ("confidence over all classes", "How evenly the probabilities are spread (DeepGini)"),
    "logit_gap": ("lead of the top class score", "The top class score minus the next"),
    "energy": ("size of the class scores", "A soft maximum of the class scores (energy)"),
    "mahalanobis": ("Mahalanobis distance", "The way to the class's mean, allowing for its spread"),
    "relative_mahalanobis": ("relative Mahalanobis distance", "That, minus the same for all classes together"),
    "likelihood_surprise": ("surprise by likelihood", "How thinly the class's training images lie around it"),
    "distance_surprise": ("surprise by distance", "The way to the nearest image, over its way to another class"),
    "neighbours": ("nearest neighbours", "The angle to the nearest training images, in one layer"),
    "neighbours_gap": ("neighbours with class scores", "That, joined with the lead of the top class score"),
    "neighbours_layers": ("neighbours with earlier layers", "The same, with the earlier layers that the monitor reads"),
}  # fmt: skip
DISPLAY_NAMES = {name: words for name, (words, _) in DETECTORS.items()} | {
    "risk": "our risk",
    "averaged": "confidence over views",
    "rotation_bounded": "small rotation",
    "rotation_smallest": "smallest failing turn",
    "rotation_random": "failure at a random turn",
    "rotation_confident": "confident turned failure",
    "rotation_matched": "failure among equal turns",
    "rotation_survivors": "turned and still right",
    "errors": "unchanged, yet wrong",
    "combination": "turn, shift and scale",
    "jpeg": "JPEG",
    "pixel_noise": "strong noise",
    "fgsm": "one-step attack",
    "pgd": "many-step attack",
    "blur_control": "turned and back",
}


def display_name(name: str) -> str:
    """The reader's name for a detector, a set or a transformation, such as "small rotation".

    Any other name, such as that of a user's own detector, stays as it is. Never use this for a class,
    which a user may have called "errors".
    """
    return DISPLAY_NAMES.get(name, name)

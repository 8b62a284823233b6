"""Recognises a model's identity as release 0.1 stored it."""


def is_from_release_0_1(identity: str) -> bool:
    """Such an identity has no fingerprint. That release read a model with several heads at its first."""
    return ";" not in identity

"""What a folder stores about its network, as in traces/network.json, converted to its current form."""

from typing import Any


def network_to_current(network: dict[str, Any]) -> dict[str, Any]:
    """The stored "layer" and "identity", together with the further "layers" and with "first_output".

    "first_output" says whether a model with several heads is to be read at the first. Release 0.1 read it so, and
    its identities are those without a fingerprint.
    """
    return {"layers": [], "first_output": ";" not in network["identity"]} | network

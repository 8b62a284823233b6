"""timm and transformers classifiers, from the Hugging Face Hub or from a folder in its form."""

import os
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
from huggingface_hub import hf_hub_download
from packaging.version import Version

from neuroprofile.data.labels import distinct_names
from neuroprofile.models.torch import TorchBackend
from neuroprofile.storage.files import read_json

Loaded = tuple[Any, Any, str, list[str] | None]  # the third is why the second will not do, if so
# By name, so that this package imports no kind of input.
_TIMM_PREPROCESSOR = "neuroprofile.images.hub_processors:from_timm"
_TRANSFORMERS_PREPROCESSOR = "neuroprofile.images.hub_processors:from_transformers"
# Earlier versions can run a repository's code unasked. pip enforces these only if the extra `hf` is named.
OLDEST_VERSIONS = {
    "timm": "1.0.26",  # earlier ones unpickle the file that a config's hf_hub_filename names
    "transformers": "5.3",  # earlier ones can run code that config.json names
}
# A config can name a kernel for transformers to download from the Hub and run, and so can flash_attention_2.
# None replaces its choice with PyTorch's own code, also in sub-configs.
_NO_HUB_KERNELS = {
    "attn_implementation": None,
    "_attn_implementation": None,  # transformers 5.3 lets this spelling in a config override the first
    "experts_implementation": None,
    "_experts_implementation": None,
    "use_kernels": False,
}


class HubBackend(TorchBackend):
    """`place` is OWNER/NAME, OWNER/NAME@REVISION or a folder."""

    def __init__(self, place: str, *, trust: bool) -> None:
        try:
            config = read_json(_file(place, "config.json"))
            load = _from_timm if "architecture" in config else _from_transformers
            module, self.preprocess, self.preprocess_problem, names = load(place, trust)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # three libraries and an HTTP client
            raise ValueError(f"hf:{place} cannot be loaded: {' '.join(str(error).split())[:400]}") from error
        super().__init__(module, trust=trust)
        self.class_names = names and distinct_names(names)
        self.synsets = _synsets(self.class_names or [])


def _synsets(names: list[str]) -> dict[str, str]:
    """If the last classes are ImageNet's 1,000, in order. Some models have a background class before them."""
    if len(names) not in (1000, 1001):
        return {}
    from timm.data import ImageNetInfo

    info, own = ImageNetInfo("imagenet-1k"), names[-1000:]
    alike = [info.index_to_description(k).lower()[:3] == name.lower()[:3] for k, name in enumerate(own)]
    return dict(zip(info.label_names(), own, strict=True)) if np.mean(alike) > 0.9 else {}


def _split(place: str) -> tuple[str, str | None]:
    repository, _, revision = (place, "", "") if Path(place).is_dir() else place.partition("@")
    return repository, revision or None


def _file(place: str, name: str) -> Path:
    repository, revision = _split(place)
    path = Path(place, name) if Path(place).is_dir() else hf_hub_download(repository, name, revision=revision)
    return Path(path).resolve(True)


def _require_safe_version(library: ModuleType) -> None:
    name = library.__name__
    oldest = OLDEST_VERSIONS[name]
    if Version(library.__version__) < Version(oldest):
        raise ValueError(
            f"{name} {library.__version__} can run a repository's code while loading it. "
            f'Run: pip install "{name}>={oldest}"'
        )


def _from_timm(place: str, trust: bool) -> Loaded:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    _require_safe_version(timm)
    if not trust:
        _file(place, "model.safetensors")  # or timm would unpickle another file
    model = timm.create_model(f"{'local-dir' if Path(place).is_dir() else 'hf-hub'}:{place}", pretrained=True)
    if not model.num_classes:
        raise ValueError("it gives features, and has no classifier. Train a head on it.")
    preprocess, problem = pkgutil.resolve_name(_TIMM_PREPROCESSOR)(resolve_model_data_config(model))
    names = model.pretrained_cfg.get("label_names")
    if not names and (subset := infer_imagenet_subset(model)):
        names = list(map(ImageNetInfo(subset).index_to_description, range(model.num_classes)))
    return model, preprocess, problem, names if isinstance(names, list) else None


def _from_transformers(place: str, trust: bool) -> Loaded:
    import transformers
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    _require_safe_version(transformers)
    repository, revision = _split(place)
    options = {"revision": revision or "main", "trust_remote_code": trust}
    # Or transformers would post the name of a model without safetensors to a service that converts it.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        further = {"use_safetensors": None if trust else True, "output_loading_info": True, **_NO_HUB_KERNELS}
        model, loading = AutoModelForImageClassification.from_pretrained(repository, **options, **further)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"it has no weights for {missing[0]}, which would be random. Name a trained model.")
    names = [model.config.id2label[k] for k in range(model.config.num_labels)]
    return (
        model,
        *pkgutil.resolve_name(_TRANSFORMERS_PREPROCESSOR)(
            AutoImageProcessor.from_pretrained(repository, **options)
        ),
        names,
    )

"""Loading timm and transformers classifiers, from the Hugging Face Hub or from a folder in its form."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from huggingface_hub import hf_hub_download
from packaging.version import Version

from neuroprofile.checks import needing
from neuroprofile.data.labels import distinct_names
from neuroprofile.models.base import Backend, on_one_line
from neuroprofile.models.text import TextBackend
from neuroprofile.models.text_parts import WANTED
from neuroprofile.models.torch import TorchBackend
from neuroprofile.storage.files import read_json

# By name, so that this package imports no kind of input.
_TIMM_PREPROCESSOR = "neuroprofile.images.hub_processors:from_timm"
_TRANSFORMERS_PREPROCESSOR = "neuroprofile.images.hub_processors:from_transformers"
# Earlier versions can run a repository's code unasked. pip enforces these only if the extra `hf` or `text` is named.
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
# Share of class names that begin as ImageNet's do; chosen by trial, as spellings vary.
MIN_MATCHING_NAMES = 0.9


class _Loaded(NamedTuple):
    """A module, and what it brings for the attributes of `Backend` with these names."""

    module: Any
    preprocess: Any
    preprocess_problem: str
    class_names: list[str] | None


def open_from_hub(place: str, *, trust: bool) -> Backend:
    """The backend for a classifier of texts or of images. `place` is OWNER/NAME[@REVISION] or a folder."""
    with _loading(place, "hf"):
        config = read_json(_local_file(place, "config.json"))
        if not _takes_text(config):
            load = _from_timm if "architecture" in config else _from_transformers
            return HubBackend(load(place, trust), trust=trust)
    with _loading(place, "text"):
        return TextBackend(_model_and_tokenizer(place, config, trust), trust=trust)


@contextmanager
def _loading(place: str, extra: str) -> Iterator[None]:
    """Turns any failure into a ValueError. For a missing library, it names the `extra` to install."""
    with needing(extra):
        try:
            yield
        except ModuleNotFoundError:
            raise
        except Exception as error:  # three libraries and an HTTP client
            raise ValueError(f"hf:{place} cannot be loaded: {on_one_line(error)[:400]}") from error


def _takes_text(config: dict[str, Any]) -> bool:
    """Told from the task in the name of the model's class, or else from the tasks that its family has."""
    class_names = " ".join([*(config.get("architectures") or ()), *config.get("auto_map", ())])
    if "architecture" in config or "ForImageClassification" in class_names:  # the first is timm's key
        return False
    if "ForSequenceClassification" in class_names:
        return True
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    return config.get("model_type") not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES


class HubBackend(TorchBackend):
    """An image classifier with its own preprocessing and class names."""

    def __init__(self, loaded: _Loaded, *, trust: bool) -> None:
        super().__init__(loaded.module, trust=trust)
        self.preprocess = loaded.preprocess
        self.preprocess_problem = loaded.preprocess_problem
        if loaded.class_names:
            self.class_names = distinct_names(loaded.class_names)
            self.synsets = _synsets(self.class_names)


def _synsets(class_names: list[str]) -> dict[str, str]:
    """The class name for each WordNet id, if the classes are ImageNet's 1,000, perhaps after a background class."""
    if len(class_names) not in (1000, 1001):
        return {}
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo("imagenet-1k")
    names = class_names[-1000:]
    matching = [
        imagenet.index_to_description(k).lower()[:3] == name.lower()[:3] for k, name in enumerate(names)
    ]
    if np.mean(matching) <= MIN_MATCHING_NAMES:
        return {}
    return dict(zip(imagenet.label_names(), names, strict=True))


def _repository_and_revision(place: str) -> tuple[str, str | None]:
    if Path(place).is_dir():
        return place, None
    repository, _, revision = place.partition("@")
    return repository, revision or None


def _local_file(place: str, name: str) -> Path:
    """One of the model's files, downloaded if need be. It raises if there is none."""
    if Path(place).is_dir():
        return Path(place, name).resolve(strict=True)
    repository, revision = _repository_and_revision(place)
    return Path(hf_hub_download(repository, name, revision=revision))


def _require_safe_version(library: ModuleType) -> None:
    name = library.__name__
    oldest = OLDEST_VERSIONS[name]
    if Version(library.__version__) < Version(oldest):
        raise ValueError(
            f"{name} {library.__version__} can run a repository's code while loading it. "
            f'Run: pip install "{name}>={oldest}"'
        )


def _from_timm(place: str, trust: bool) -> _Loaded:
    """Without `trust`, the weights must be safetensors."""
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    _require_safe_version(timm)
    if not trust:
        _local_file(place, "model.safetensors")  # or timm would unpickle another file
    source = "local-dir" if Path(place).is_dir() else "hf-hub"
    module = timm.create_model(f"{source}:{place}", pretrained=True)
    if not module.num_classes:
        raise ValueError("it is a feature extractor without a classification head. Train a head on it first.")
    preprocess, problem = pkgutil.resolve_name(_TIMM_PREPROCESSOR)(resolve_model_data_config(module))
    names = module.pretrained_cfg.get("label_names")
    subset = None if names else infer_imagenet_subset(module)
    if subset:
        names = list(map(ImageNetInfo(subset).index_to_description, range(module.num_classes)))
    return _Loaded(module, preprocess, problem, class_names=names if isinstance(names, list) else None)


def _from_transformers(place: str, trust: bool) -> _Loaded:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    module, processor = _pretrained(AutoModelForImageClassification, AutoImageProcessor, place, trust)
    preprocess, problem = pkgutil.resolve_name(_TRANSFORMERS_PREPROCESSOR)(processor)
    names = [module.config.id2label[k] for k in range(module.config.num_labels)]
    return _Loaded(module, preprocess, problem, class_names=names)


def _model_and_tokenizer(place: str, config: dict[str, Any], trust: bool) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    # The head of another task can have the same name and shape, and would then load without complaint.
    saved_as = config.get("architectures")
    if saved_as and not any("ForSequenceClassification" in name for name in saved_as):
        raise ValueError(f"it is a {saved_as[0]}. {WANTED}")
    return _pretrained(AutoModelForSequenceClassification, AutoTokenizer, place, trust)


def _pretrained(model_class: Any, processor_class: Any, place: str, trust: bool) -> tuple[Any, Any]:
    """A transformers model, and its processor or tokenizer.

    Without `trust`, the weights must be safetensors, and none of the repository's code runs.
    """
    import transformers

    _require_safe_version(transformers)
    repository, revision = _repository_and_revision(place)
    options = {"revision": revision or "main", "trust_remote_code": trust}
    # Or transformers would post the name of a model without safetensors to a service that converts it.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        module, report = model_class.from_pretrained(
            repository,
            use_safetensors=None if trust else True,
            output_loading_info=True,
            **options,
            **_NO_HUB_KERNELS,
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"it has no weights for {missing[0]}, which would be initialised at random. Choose a trained model."
        )
    return module, processor_class.from_pretrained(repository, **options)

"""Every setting of an audit. docs/settings.md is made from this model too."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, create_model, model_validator

from neuroprofile.changes.table import NATURAL, combination
from neuroprofile.models.preprocess import Preprocess
from neuroprofile.run.audit.gates import Gate
from neuroprofile.run.preprocessing import PREPROCESS_SETTINGS, preprocess_under
from neuroprofile.run.settings import Count, ModelName, Place, Settings, Words, setting

_BOUNDS = ("rotation", "shift", "scale", "blur", "noise", "brightness", "contrast", "jpeg", "occlusion")
SHARED = (
    *("seed", "classes", "image_shape", *PREPROCESS_SETTINGS, "layer", "layers", "min_scale"),
    *(f"max_{name}" for name in _BOUNDS),
    "views",
)
_fields: dict[str, Any] = {
    name: (Settings.model_fields[name].annotation, Settings.model_fields[name]) for name in SHARED
}
_AsInARun: Any = create_model("_AsInARun", __base__=BaseModel, **_fields)


def _families(names: list[str]) -> list[str]:
    if not names or set(names) - set(NATURAL):
        raise ValueError(f"should be one or more of {', '.join(NATURAL)}")
    return [name for name in NATURAL if name in names]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class AuditSettings(_AsInARun):
    model: ModelName | None = setting(None, "[Your model](your-own-model.md)")
    test: Place | None = setting(None, "Labelled images that it was not trained on")
    train: Place | None = setting(None, "Its training images, which sharpen the monitor and the risk")
    unfamiliar: Place | None = setting(None, "Images of none of its classes")
    against: Place | None = setting(None, "The folder of an earlier audit, to compare with")
    require: Annotated[list[str], BeforeValidator(_as_list)] = setting([], "[Gates](audit.md#gates)")
    changes: Annotated[Words, AfterValidator(_families)] = setting(
        list(NATURAL), "The families of changes. Leave out any that would alter a label"
    )
    border: Literal["auto", "fill", "reflect"] = setting(
        "auto",
        "What a geometric change brings in from outside: the lowest pixel value (`fill`), the image (`reflect`), "
        "or (`auto`) a plain background where there is one, and else the image",
    )
    test_size: Count | None = setting(None, "Use a seeded sample of this many test images")
    train_size: Count | None = setting(None, "Training images to use, evenly from the classes")
    unfamiliar_size: Count | None = setting(None, "Unfamiliar images to use")
    copies: Count | None = setting(None, "Changed copies for each family, to measure accuracy on")
    errors_size: Count | None = setting(
        None, "Changed copies for each family, for the error model to learn from"
    )
    search_size: Count | None = setting(
        None, "Test images to search for their mildest failure; also `--size`"
    )
    approximate: bool | None = setting(
        None,
        "Use the [coarse-then-fine search](transformations.md#the-search). Without it, only beyond 64 x 64 pixels",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.model is None or self.test is None:
            raise ValueError("An audit needs a model and labelled test images: set model and test.")
        preprocess_under(vars(self), Preprocess())
        combination(self)
        for text in self.require:
            Gate.parse(text)
        return self

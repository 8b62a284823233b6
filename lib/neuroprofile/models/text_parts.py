"""What a Hugging Face text classifier brings: a model, a tokenizer, a limit on a text's length, and class names."""

from typing import Any

from neuroprofile.data.labels import distinct_names

WANTED = "Give a trained sequence classifier, which assigns one class to a whole text."
OWN_TRACE = "Or wrap it in an object whose trace(texts) method returns a Trace."
# For a model and a tokenizer that state no limit. Attention's memory grows with the square of the length.
DEFAULT_MAX_TOKENS = 2048
UNSET_MAX_TOKENS = 10**9  # transformers gives a tokenizer without a limit a number above this
# Of a pipeline's options for its tokenizer, those that leave a short text's tokens as they are.
_LENGTH_OPTIONS = {"max_length", "truncation", "padding"}


def parts_of(source: Any) -> tuple[Any, Any, int | None]:
    """Of a pair or a pipeline: the model, the tokenizer, and any length to which a pipeline was told to truncate."""
    if isinstance(source, tuple | list):
        if len(source) != 2 or not hasattr(source[1], "all_special_tokens"):
            given = ", ".join(type(part).__name__ for part in source[:3])
            raise ValueError(f"A pair must be (model, tokenizer), both from transformers, not ({given}).")
        return source[0], source[1], None
    if "TextClassificationPipeline" not in [each.__name__ for each in type(source).__mro__]:
        raise ValueError(f"A {type(source).__name__} cannot be opened. Give a text-classification pipeline.")
    options = source._preprocess_params
    if unknown := sorted(options.keys() - _LENGTH_OPTIONS):
        raise ValueError(
            f"The pipeline's option {unknown[0]} is not supported. Make the pipeline without it."
        )
    return source.model, source.tokenizer, options.get("max_length")


def token_limit(model: Any, tokenizer: Any, max_length: int | None) -> int:
    """The lowest of `max_length` and the limits of the tokenizer, the configuration and the position embeddings."""
    n_positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limits = [max_length, tokenizer.model_max_length, n_positions]
    for name, module in model.named_modules():
        padding_id = getattr(module, "padding_idx", None)
        if n_positions and name.endswith("position_embeddings") and padding_id is not None:
            # RoBERTa and its relatives number the positions from just after the padding id.
            limits.append(n_positions - padding_id - 1)
    stated = [int(limit) for limit in limits if limit and 0 < limit < UNSET_MAX_TOKENS]
    return min(stated, default=DEFAULT_MAX_TOKENS)


def class_names(config: Any, n_classes: int) -> list[str] | None:
    """None for transformers' placeholders. A model that does not pick one class for one text is refused."""
    if config.problem_type == "multi_label_classification":
        raise ValueError(f"This is a multi-label model, for which several classes can hold at once. {WANTED}")
    if config.problem_type == "regression" or n_classes == 1:
        raise ValueError(f"This is a regression model, which gives a score and no class. {WANTED}")
    placeholders = [f"LABEL_{index}" for index in range(n_classes)]
    names = [str(config.id2label.get(index, placeholders[index])) for index in range(n_classes)]
    if "entailment" in map(str.lower, names):
        raise ValueError(
            f"This is an entailment (zero-shot) model, which takes pairs of texts. {WANTED} {OWN_TRACE}"
        )
    return None if names == placeholders else distinct_names(names)

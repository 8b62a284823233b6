"""YAML read as text, lists and mappings, leaving each setting to parse its own value."""

from pathlib import Path
from typing import Any

import yaml

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"


class _TextLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.YAMLError(
                        f"{key.value} is given twice, again on line {key.start_mark.line + 1}"
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML's own guesses would read 010 as 8, and a class named "no" as false.
_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_plain_yaml(file: Path) -> Any:
    if not file.is_file():
        raise ValueError(f"{file} is not a file. Give the path of a sweep's YAML file.")
    try:
        with file.open("rb") as stream:
            return yaml.load(stream, _TextLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error

"""The YAML loader of job and tracker files. It avoids the YAML 1.1 rules that silently change a setting."""

import re
from typing import Any

import yaml

_BASE_60_OR_OCTAL = re.compile(r".*:|[+-]?0\d")


class JobLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject a duplicate key, whose first value PyYAML would drop."""
        node = super().compose_mapping_node(anchor)
        first_keys: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in first_keys:
                    lines = f"{first_keys[key.value].start_mark.line + 1} and {key.start_mark.line + 1}"
                    raise yaml.YAMLError(f"the key '{key.value}' is given twice, in lines {lines}; merge them")
                first_keys[key.value] = key
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Keep `18:30`, `010` and `2026-03-14` as text, which pydantic converts to the setting's type."""
        tag = super().resolve(kind, value, implicit)
        is_misread_number = tag.endswith((":int", ":float")) and _BASE_60_OR_OCTAL.match(value)
        return self.DEFAULT_SCALAR_TAG if is_misread_number or tag.endswith(":timestamp") else tag

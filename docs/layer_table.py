"""Rewrite the table in layers.md from the registry: `python docs/layer_table.py`."""

from pathlib import Path

from ncnnq.runtime.layer import LAYER_TYPES, Layer

PAGE = Path(__file__).with_name("layers.md")
HEADER = "| type | runs as | int8 | parameters, by ncnn's key |\n| --- | --- | --- | --- |\n"


def _engine(layer_class: type[Layer]) -> str:
    if layer_class.forward is Layer.forward:
        return "does not run"
    if isinstance(layer_class.traced, property):
        return "kernel or NumPy"
    return "kernel" if layer_class.traced else "NumPy"


def _row(layer_class: type[Layer]) -> str:
    params = ", ".join(
        f"{key} `{param.name}`"
        for key, param in sorted(layer_class.declared_params.items())
        if key not in (Layer.shape_hints.key, Layer.feature_mask.key)
    )
    int8 = "yes" if layer_class.has_int8_form else ""
    engine = _engine(layer_class) if layer_class.__name__ != "Input" else ""
    return f"| {layer_class.__name__} | {engine} | {int8} | {params} |\n"


def current_page() -> str:
    """The page as it should be. The table is its last part."""
    built_in = [
        layer_class
        for _, layer_class in sorted(LAYER_TYPES.items(), key=lambda item: item[0].lower())
        if layer_class.__module__.startswith("ncnnq.runtime.")
    ]
    text = PAGE.read_text(encoding="utf-8").partition(HEADER)[0]
    return text + HEADER + "".join(map(_row, built_in))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8", newline="\n")

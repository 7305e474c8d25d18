"""Hand-built PNNX files."""

import io
import zipfile

_TYPE_NAMES = {"float32": "f32", "float16": "f16", "float64": "f64", "int64": "i64", "bool": "bool"}


def pnnx_files(lines, arrays=None, shape="(1,4,6,8)"):
    """The .param and .bin of a model from the operand x to the operand y.

    A line is "TYPE INPUTS > OUTPUTS SETTINGS". `@KEY` stands for `arrays[KEY]`.
    """
    rows = [f"pnnx.Input input 0 1 x {f'#x={shape}f32' if shape else ''}"]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for index, line in enumerate(lines):
            (kind, *inputs), words = (side.split() for side in line.split(">"))
            outputs = [word for word in words if word.isalnum()]
            settings = words[len(outputs) :]
            for place, word in enumerate(settings):
                if word.startswith("@"):
                    array = arrays[word[1:]]
                    archive.writestr(zipfile.ZipInfo(f"op{index}.{word[1:]}"), array.tobytes())
                    sizes = ",".join(map(str, array.shape))
                    settings[place] = f"{word}=({sizes}){_TYPE_NAMES[array.dtype.name]}"
            head = f"{kind} op{index} {len(inputs)} {len(outputs)}"
            rows.append(" ".join([head, *inputs, *outputs, *settings]))
    rows.append("pnnx.Output output 1 0 y")
    return "\n".join(["7767517", f"{len(rows)} {len(rows)}", *rows]).encode(), content.getvalue()

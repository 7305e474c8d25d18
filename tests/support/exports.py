"""A small model that carries the metadata of an Ultralytics export."""

import numpy as np
import onnx

from support.graphs import noise
from support.onnx_models import parse

DETECT = {
    "author": "Ultralytics",
    "stride": 8,
    "task": "detect",
    "imgsz": [32, 48],
    "names": {0: "no", 1: "007", 2: "鱼"},
    "args": {"batch": 1, "nms": None},
}
POSE = DETECT | {"task": "pose", "kpt_shape": [17, 3]}


def save_ultralytics_onnx(path, metadata=DETECT):
    """A detector of three classes, with a box for each cell of 8x8 pixels."""
    model = parse(
        "(float[1,3,32,48] images) => (float[1,7,24] output0)",
        """a = Conv<strides=[8,8]>(images, w1) b = Relu(a) c = Conv(b, w2) d = Sigmoid(c)
           size = Constant<value=int64[3] {1,7,24}>() e = Reshape(d, size)
           output0 = Mul(e, reach)""",
        w1=noise((16, 3, 8, 8)) / 8,
        w2=noise((7, 16, 1, 1)) / 2,
        reach=np.float32([48, 32, 16, 16, 1, 1, 1]).reshape(1, 7, 1),
    )
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path

"""The configuration files that transformers and timm keep beside a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...json_files import read_json
from ...preprocess import Preprocessing
from .facts import Metadata, class_names

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"

_TASK_BY_ENDING = {
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForSemanticSegmentation": "segmentation",
    "ForSequenceClassification": "classification",
}
# From this size on, ConvNeXt's processor stretches rather than crops.
_CONVNEXT_STRETCH_SIZE = 384


@dataclass(frozen=True)
class _Timm:
    # Channels, height, width.
    input_size: tuple[int, int, int]
    mean: list[float]
    std: list[float]
    crop_pct: float | None = None
    crop_mode: str = "center"


@dataclass(frozen=True)
class _Config:
    architectures: list[str] | None = None
    id2label: dict[int, str] | None = None
    pretrained_cfg: _Timm | None = None
    label_names: list[str] | None = None
    num_classes: int | None = None


@dataclass(frozen=True)
class _Size:
    width: int | None = None
    height: int | None = None
    shortest_edge: int | None = None

    @property
    def shape(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None


@dataclass(frozen=True)
class _Processor:
    size: _Size | int | None = None
    crop_size: _Size | int | None = None
    crop_pct: float | None = None
    do_center_crop: bool | None = None
    do_rescale: bool | None = True
    rescale_factor: float | None = None
    do_normalize: bool | None = None
    image_mean: list[float] | float | None = None
    image_std: list[float] | float | None = None
    # MobileViT's processor, which does not normalize, has this key.
    do_flip_channel_order: bool | None = None
    # EfficientNet's: subtract 1 after rescaling, and divide by the deviation a second time.
    rescale_offset: bool = False
    include_top: bool = False


def config_folder(model: Path) -> Path:
    """Hugging Face keeps ONNX files in a folder below the configuration."""
    folder = model.parent
    if folder.absolute().name == "onnx" and not (folder / CONFIG_FILE).is_file():
        return folder.parent if folder.name else Path("..")
    return folder


def read_hugging_face(model: Path) -> Metadata | None:
    config_file = config_folder(model) / CONFIG_FILE
    processor_file = config_file.with_name(PROCESSOR_FILE)
    config, settings, used = _Config(), None, []
    if config_file.is_file():
        config = read_json(config_file, _Config, "configuration")
    names, task = class_names(config.id2label or config.label_names or ()), _task(config)
    if names or task or config.pretrained_cfg:
        used.append(config_file)
    if config.pretrained_cfg:
        settings = _timm_settings(config.pretrained_cfg)
    elif processor_file.is_file():
        settings = _processor_settings(read_json(processor_file, _Processor, "configuration"))
        if settings:
            used.append(processor_file)
    return Metadata(" and ".join(map(str, used)), settings, task, names) if used else None


def _task(config: _Config) -> str | None:
    if config.pretrained_cfg and config.num_classes:
        return "classification"
    for ending, task in _TASK_BY_ENDING.items():
        if any(name.endswith(ending) for name in config.architectures or ()):
            return task
    return None


def _timm_settings(config: _Timm) -> Preprocessing:
    resize = {"squash": "stretch", "border": "letterbox"}.get(config.crop_mode, "crop")
    fraction = min(config.crop_pct or 1, 1) if resize == "crop" else 1
    mean, norm = _on_pixels(config.mean, config.std, 1 / 255)
    return Preprocessing(config.input_size[::-1], mean, norm, None, resize, crop_fraction=fraction)


def _processor_settings(config: _Processor) -> Preprocessing | None:
    """None if the file is for sound, or leaves the mean to its class's defaults."""
    mean: Sequence[float] | float = 0
    deviation: Sequence[float] | float = 1
    if config.do_normalize is not False and config.do_flip_channel_order is None:
        if config.image_mean is None or config.image_std is None:
            return None
        mean, deviation = config.image_mean, config.image_std
    if config.size is None and config.do_normalize is False:
        return None
    if config.rescale_offset:
        mean = np.add(mean, 1).tolist()
    if config.include_top:
        deviation = np.square(deviation).tolist()
    factor = (config.rescale_factor or 1 / 255) if config.do_rescale else 1
    pixel = "BGR" if config.do_flip_channel_order else None

    size, crop = _as_size(config.size), _as_size(config.crop_size)
    side = size.shortest_edge or size.height
    shape, fraction = size.shape, None
    if config.do_center_crop and crop.shape and side:
        shape, fraction = crop.shape, min(min(crop.shape) / side, 1)
    elif config.crop_pct and side:
        shape = (side, side)
        fraction = min(config.crop_pct, 1) if side < _CONVNEXT_STRETCH_SIZE else None
    resize = "crop" if fraction else "stretch"
    scaling = _on_pixels(mean, deviation, factor)
    return Preprocessing(shape, *scaling, pixel, resize, crop_fraction=fraction or 1)


def _as_size(size: _Size | int | None) -> _Size:
    return size if isinstance(size, _Size) else _Size(size, size)


def _on_pixels(
    mean: Sequence[float] | float, deviation: Sequence[float] | float, factor: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """ncnn's mean and norm for `(pixel * factor - mean) / deviation`."""
    if not np.all(deviation):
        raise DataError("the configuration beside the model has a standard deviation of 0")
    return tuple(np.ravel(mean) / factor), tuple(factor / np.ravel(deviation))

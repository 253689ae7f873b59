"""Other libraries' detectors: ONNX exports of the starter in each layout, and transformers' DETR family."""

import pickle
import sys
import types
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from onnx import numpy_helper

import fishray
from fishray.detector.backends.base import load_network
from fishray.detector.backends.external import load_external_detector
from fishray.detector.loading import STARTER_PATH, ModelFile, fetch_model, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.detector.serialization import load_model
from fishray.detector.training.initialization import initialize_network
from fishray.errors import FishrayError, UsageError
from fishray.synthetic.scene import Scene
from tests.support.archives import FAST_OVERRIDES, read_result_table, use_serial_executor

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)  # of the export

DETR = "facebook/detr-resnet-50"
NAMES = {"names": "{0: 'eel', 1: 'ray'}"}
CENTRED, CORNERS = np.array([32.0, 28, 32, 8]), np.array([16.0, 24, 48, 32])  # one box in a 64 × 64 input
LOGITS = np.log([0.25, 4])  # sigmoids of 0.2 and 0.8


def build_constant_graph(outputs, metadata, extra_inputs=()):
    """An ONNX model for 64 × 64 images that returns `outputs`, each with a batch axis."""
    make, float_type = onnx.helper, onnx.TensorProto.FLOAT
    nodes = [make.make_node("ReduceMin", ["images"], ["minimum"], keepdims=0)]
    nodes += [make.make_node("Sub", ["minimum", "minimum"], ["zero"])]
    nodes += [make.make_node("Add", [f"{name}_value", "zero"], [name]) for name in outputs]
    constants = [numpy_helper.from_array(np.float32(rows)[None], f"{name}_value") for name, rows in outputs.items()]
    inputs = [make.make_tensor_value_info("images", float_type, [1, 3, 64, 64])]
    inputs += [make.make_tensor_value_info(name, onnx.TensorProto.INT64, [1, 2]) for name in extra_inputs]
    results = [make.make_tensor_value_info(name, float_type, None) for name in outputs]
    graph = make.make_graph(nodes, "detector", inputs, results, constants)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)])
    make.set_model_props(model, metadata)
    return ModelFile("model.onnx", ".onnx", model.SerializeToString())


def pad_rows(row, count):
    return np.vstack([row, np.zeros((count - 1, len(row)))])


PADDED, STRETCHED = [32, 16, 96, 32], [32, 24, 96, 32]  # `CORNERS` in a frame of 128 × 64
RT_DETR_METADATA = NAMES | {"head": "RTDETRDecoder"}
LAYOUTS = {
    "YOLO": ({"output0": pad_rows([*CENTRED, 0.2, 0.8], 84).T}, NAMES, PADDED),
    "YOLOv5": ({"output0": pad_rows([*CENTRED, 0.9, 0.1, 0.8 / 0.9], 252)}, NAMES, PADDED),
    "end-to-end YOLO": ({"output0": pad_rows([*CORNERS, 0.8, 1], 300)}, NAMES, PADDED),
    "RT-DETR, all classes": ({"output0": pad_rows([*CENTRED / 64, 0.2, 0.8], 300)}, RT_DETR_METADATA, STRETCHED),
    "RT-DETR, selected": ({"output0": pad_rows([*CENTRED / 64, 0.8, 1], 300)}, RT_DETR_METADATA, STRETCHED),
    "RT-DETR, original": ({"labels": [1], "boxes": [CORNERS], "scores": [0.8]}, NAMES, STRETCHED),
    "RF-DETR": ({"dets": [CENTRED / 64], "labels": [LOGITS]}, NAMES, STRETCHED),
    "DETR": (
        {"logits": np.log([[0.1, 0.8, 0.1]] + [[0.1, 0.1, 0.8]] * 19), "pred_boxes": pad_rows(CENTRED / 64, 20)},
        NAMES,
        STRETCHED,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_onnx_layout_gives_its_box_in_the_frames_pixels(layout):
    outputs, metadata, expected = LAYOUTS[layout]
    file = build_constant_graph(outputs, metadata, ["orig_target_sizes"] * ("original" in layout))
    detector = load_external_detector(file)

    corners, probabilities = detector(np.zeros((64, 128, 3), np.uint8))

    assert (detector.architecture, detector.class_names) == (f"{layout.split(',')[0]} (ONNX)", ["eel", "ray"])
    np.testing.assert_allclose(corners[0], expected, atol=1e-3)
    assert (probabilities.argmax(), probabilities.max()) == (1, pytest.approx(0.8))


@pytest.mark.parametrize(
    ("outputs", "metadata", "message"),
    [
        ({"output": np.ones((84, 7))}, {}, r"its outputs \(output \[84, 7\]\) are not those of"),  # YOLOX
        ({"output": np.ones(1000)}, {}, "are not those of"),
        (LAYOUTS["YOLO"][0], {"task": "segment"}, "the task 'segment'"),
        (LAYOUTS["YOLO"][0], {"names": "['eel']"}, "names 1 classes, but its output has 2"),
        (LAYOUTS["end-to-end YOLO"][0], {}, "the metadata entry `names`"),
        ({"logits": [[1, 0]], "pred_boxes": [CENTRED]}, {}, "the directory that transformers saved"),
    ],
)
def test_an_onnx_model_that_would_be_misread_is_refused(outputs, metadata, message):
    with pytest.raises(FishrayError, match=message):
        load_external_detector(build_constant_graph(outputs, metadata))


@pytest.fixture(scope="module")
def onnx_starter(tmp_path_factory):
    """The starter as ultralytics exports it, for inputs of 288 × 192."""
    from ultralytics import YOLO

    path, network = tmp_path_factory.mktemp("onnx") / "starter.pt", load_model(STARTER_PATH, "starter").network
    torch.save({"model": network, "train_args": {}}, path)
    return YOLO(path).export(format="onnx", imgsz=(192, 288), simplify=False)


def test_an_onnx_export_gives_the_detections_of_its_source(
    onnx_starter, starter, drawn_archive, looped_results, tmp_path, monkeypatch
):
    use_serial_executor(monkeypatch)

    summary = fishray.run(
        drawn_archive.directory, tmp_path, onnx_starter, overrides={"detect.nms_iou": starter.nms_iou}
    )

    actual, expected = (read_result_table(results, "detections") for results in (tmp_path, looped_results))
    assert (summary.exit_status, len(actual)) == (0, len(expected))
    for column in ("x1", "y1", "x2", "y2", "score"):
        np.testing.assert_allclose(actual[column], expected[column], atol=0.05 if column != "score" else 1e-3)
    assert fishray.model(onnx_starter) == {"architecture": "YOLO (ONNX)", "classes": ["fish"], "image_size": 288}
    assert fishray.run(None, tmp_path).exit_status == 0  # from the stored copy


def test_an_onnx_model_cannot_run_on_torch_or_be_quantized(onnx_starter, drawn_archive, tmp_path):
    with pytest.raises(UsageError, match=r"starter\.onnx: an ONNX model runs only on OpenVINO"):
        fishray.run(
            drawn_archive.directory, tmp_path, onnx_starter, overrides=FAST_OVERRIDES | {"detect.backend": "torch"}
        )
    with pytest.raises(UsageError, match="cannot quantize it"):
        fishray.quantise(drawn_archive.directory, tmp_path / "model.int8", onnx_starter)


def test_a_damaged_onnx_file_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(build_constant_graph(*LAYOUTS["YOLO"][:2]).content[:200])
    with pytest.raises(FishrayError, match=r"cut\.onnx: not a detector that can be loaded"):
        prepare_model(fetch_model(str(tmp_path / "cut.onnx")))


def test_a_checkpoint_of_another_program_gets_the_command_that_exports_it(tmp_path, monkeypatch):
    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (torch.nn.Module,), {"__module__": "models.yolo"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "models", types.ModuleType("models"))
        patch.setitem(sys.modules, "models.yolo", module)
        torch.save({"model": module.Model()}, tmp_path / "yolov5s.pt")

    with pytest.raises(FishrayError, match=r"yolov5s\.pt: .*python export\.py --include onnx"):
        load_model(tmp_path / "yolov5s.pt", "yolov5s.pt")
    with pytest.raises(UsageError, match=r"checkpoint\.pth: .*`model\.export\(\)` for RF-DETR"):
        fetch_model(str(tmp_path / "checkpoint.pth"))


def test_detr_from_the_hub_gives_the_boxes_of_transformers():
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    if not isinstance(weights := try_to_load_from_cache(DETR, "model.safetensors"), str):
        pytest.skip(f"{DETR} is not in Hugging Face's cache; `make models` downloads it")
    directory = str(Path(weights).parent)
    frame = Scene(seed=1, fish_count=3, duration_s=4, size=(640, 360)).render_frame(2).pixels
    image, processor = cv2.resize(frame, (320, 180)), AutoImageProcessor.from_pretrained(directory)
    reference = AutoModelForObjectDetection.from_pretrained(directory).eval()
    with torch.no_grad():
        outputs = reference(**processor(image, do_resize=False, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.3, [(360, 640)])
    order = expected["scores"].argsort(descending=True)

    model = pickle.loads(pickle.dumps(prepare_model(fetch_model(f"hf://{DETR}"))))
    letterbox = Letterbox.from_frame_size((640, 360), 320, model.stride)
    (boxes,) = load_network(model, "auto", "auto", 1, 0.3).detect_boxes(image[None], letterbox, 1)

    assert (model.class_names[0], len(model.class_names), model.image_size) == ("person", 90, 1333)
    assert model.file.sha256 == fetch_model(directory).sha256
    assert len(order)
    np.testing.assert_allclose(boxes.corners, expected["boxes"][order].numpy().clip(0, (640, 360) * 2), atol=0.1)
    np.testing.assert_allclose(boxes.scores, expected["scores"][order], atol=1e-4)
    labels = [reference.config.id2label[label] for label in expected["labels"][order].tolist()]
    assert [model.class_names[class_id] for class_id in boxes.class_ids] == labels


def test_a_directory_with_an_rf_detr_model_is_run(drawn_archive, tmp_path, monkeypatch):
    from transformers import RfDetrConfig, RfDetrForObjectDetection, RfDetrImageProcessor

    config = RfDetrConfig(id2label={0: "fish"}, num_queries=20, decoder_layers=1, group_detr=1)
    RfDetrForObjectDetection(config).save_pretrained(tmp_path / "model")
    RfDetrImageProcessor(size={"height": 224, "width": 224}).save_pretrained(tmp_path / "model")
    use_serial_executor(monkeypatch)

    video, overrides = drawn_archive.directory / "leer Wasser é.mp4", {"detect.fps": 1, "detect.min_score": 0.001}
    summary = fishray.run(video, tmp_path / "results", tmp_path / "model", overrides=overrides)

    assert (summary.exit_status, dict(summary.last_run.frames_by_backend)) == (0, {"torch cpu f32": 2})
    assert set(read_result_table(tmp_path / "results", "detections")["class_name"].to_pylist()) == {"fish"}
    with pytest.raises(UsageError, match="cannot train it"):
        initialize_network(str(tmp_path / "model"), None, ["fish"], seed=0)

"""Public models in the forms that people ship: exported, optimised and quantised by ONNX Runtime's own tools."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx_workloads import mobilenet, resnet

ENCODER, IMAGES, DECODER = "reranker/model", "resnet50/model", "smollm/model"
PICTURE = {"num_channels": 3, "height": 224, "width": 224}
STEP = {"sequence_length": 1, "past_sequence_length": 256}
PROMPT = {"sequence_length": 128, "past_sequence_length": 0}
_SEEDED = {"seeded/mobilenet": mobilenet, "seeded/resnet18": lambda: resnet(18)}


@dataclass(frozen=True)
class Shipped:
    """`target` is the most time allowed, over ONNX Runtime's, on a processor with VNNI and bfloat16. Else it is 1."""

    name: str
    export: str
    form: str
    target: float
    sizes: dict[str, int] = field(default_factory=dict)

    def original(self, folder: Path) -> Path:
        path = folder / f"{self.export}.onnx"
        if self.export in _SEEDED and not path.exists():
            path.parent.mkdir(exist_ok=True)
            model = onnx.load_from_string(_SEEDED[self.export]())
            path.write_bytes(onnx.shape_inference.infer_shapes(model).SerializeToString())
        return path

    def file(self, folder: Path) -> Path:
        """It is written beside the original when it is first needed."""
        original = self.original(folder)
        if self.form in ("float32", "bfloat16"):
            return original
        if not (path := original.with_suffix(f".{self.form}.onnx")).exists():
            _convert(self, original, path)
        return path

    def declared_inputs(self, folder: Path) -> list[tuple[str, str, list[int]]]:
        """The name, dtype and shape of each. A dimension's name may be a sum."""
        graph, sizes = (
            onnx.load(self.original(folder), load_external_data=False).graph,
            {"batch_size": 1, "batch": 1} | self.sizes,
        )

        def size(dimension) -> int:
            return dimension.dim_value or sum(sizes[name.strip()] for name in dimension.dim_param.split("+"))

        tensors = [(x.name, x.type.tensor_type) for x in graph.input]
        return [
            (name, onnx.helper.tensor_dtype_to_np_dtype(x.elem_type).name, [*map(size, x.shape.dim)])
            for name, x in tensors
        ]


def made_up(declared: list[tuple[str, str, list[int]]], seed: int = 0) -> dict[str, np.ndarray]:
    """Values for a model's inputs, by the names that optimum gives them."""
    random = np.random.default_rng(seed)
    cached = next((shape[2] for name, _, shape in declared if name.startswith("past")), 0)

    def value(name: str, dtype: str, shape: list[int]) -> np.ndarray:
        if dtype == "float32":  # A cache of larger values makes the answer chaotic in any runtime.
            return random.standard_normal(shape) * (0.1 if name.startswith("past") else 1)
        if "position" in name:
            return np.broadcast_to(np.arange(cached, cached + shape[-1]), shape)
        return random.integers(1000, 20000, shape) if name == "input_ids" else np.full(shape, "type" not in name)

    return {name: value(name, dtype, shape).astype(dtype) for name, dtype, shape in declared}


def _convert(workload: Shipped, original: Path, path: Path) -> None:
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            declared = workload.declared_inputs(original.parents[1])
            self.samples = [made_up(declared, seed) for seed in (11, 12, 13, 14)]

        def get_next(self) -> dict[str, np.ndarray] | None:
            return self.samples.pop() if self.samples else None

    match workload.form:
        case "int8":
            quantization.quantize_dynamic(original, path)
        case "qdq":
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(original, path, Calibration(), per_channel=True, activation_type=unsigned)
        case "int4":
            from onnxruntime.quantization import matmul_nbits_quantizer

            four_bits = matmul_nbits_quantizer.MatMulNBitsQuantizer(
                str(original), block_size=32, is_symmetric=True, accuracy_level=4
            )
            four_bits.process()
            onnx.save(four_bits.model.model, path)
        case "float16":
            from onnxruntime.transformers import float16

            onnx.save(float16.convert_float_to_float16(onnx.load(original), keep_io_types=True), path)
        case "fused":
            from onnxruntime.transformers import optimizer

            onnx.save(optimizer.optimize_model(str(original), opt_level=0).model, path)


def shipped_workloads() -> Iterator[Shipped]:
    short, long = {"sequence_length": 128}, {"sequence_length": 512}
    yield Shipped("Reranker, 128 tokens", ENCODER, "float32", 0.85, short)
    yield Shipped("Reranker, 512 tokens", ENCODER, "float32", 0.8, long)
    yield Shipped("Reranker, 512 tokens", ENCODER, "fused", 0.9, long)
    for form, target in ("int8", 0.8), ("float16", 0.85), ("bfloat16", 0.48):
        yield Shipped("Reranker, 128 tokens", ENCODER, form, target, short)
    yield Shipped("Reranker, 16 x 32", ENCODER, "int8", 0.8, {"batch_size": 16, "sequence_length": 32})
    for form, target in ("float32", 0.8), ("qdq", 0.95), ("bfloat16", 0.48):
        yield Shipped("ResNet-50", IMAGES, form, target, PICTURE)
    yield Shipped("ResNet-18", "seeded/resnet18", "qdq", 0.95)
    yield Shipped("MobileNetV2", "seeded/mobilenet", "qdq", 0.95)
    yield Shipped("Whisper, encoder", "whisper/encoder_model", "float32", 0.8)
    heard = {"decoder_sequence_length": 1, "past_decoder_sequence_length": 20, "encoder_sequence_length": 1500}
    yield Shipped("Whisper, one step", "whisper/decoder_model_merged", "float32", 0.85, heard)
    for form in "float32", "int4":
        yield Shipped("SmolLM2, prompt of 128", DECODER, form, 0.85, PROMPT)
    for form in "float32", "int8", "int4":
        yield Shipped("SmolLM2, one step", DECODER, form, 0.7, STEP)

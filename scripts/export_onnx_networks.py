"""Fetch and export the networks that compare_onnx_networks.py runs.

    python scripts/export_onnx_networks.py FOLDER [NAME ...]

It needs torch, transformers, onnx and onnxscript, and downloads from Hugging Face. It does not need graphmill.
"""

import argparse
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download


class Logits(torch.nn.Module):
    """A Hugging Face model as a function from tensors to one tensor."""

    def __init__(self, model, *names, **settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, first, second=None):
        return self.model(**dict(zip(self.names, (first, second), strict=False)), **self.settings).logits


class Recurrent(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)[0]


def export(module, path, examples, axes, *, dynamo=False):
    """`axes` names the free axes of every input. `dynamo` picks the newer of PyTorch's two exporters."""
    free = {"dynamic_shapes": [axes] * len(examples)} if dynamo else {"dynamic_axes": dict.fromkeys(examples, axes)}
    settings = {"external_data": False} if dynamo else {"opset_version": 17}
    names = {"input_names": list(examples), "output_names": ["output"]}
    torch.onnx.export(module.eval(), tuple(examples.values()), path, dynamo=dynamo, **names, **free, **settings)


def export_classifier(model, path, **options):
    export(Logits(model, "pixel_values"), path, {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}, **options)


def pretrained_classifier(name):
    return transformers.AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")


def random_mobilenet():
    """Its batch statistics are measured, so that random weights give activations of a sane size."""
    model = transformers.MobileNetV2ForImageClassification(
        transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


def export_language_model(path, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    examples = {"input_ids": torch.randint(1000, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.int64)}
    export(Logits(model, *examples, use_cache=False), path, examples, {0: "batch", 1: "length"}, **options)


def export_recurrent(kind, path):
    export(Recurrent(kind(128, 256, num_layers=2)), path, {"x": torch.randn(5, 2, 128)}, {0: "length", 1: "batch"})


def fetch(file, path):
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)


VIT = "google/vit-base-patch16-224"
NETWORKS = {
    "minilm": lambda path: fetch("onnx/model.onnx", path),
    "minilm-int8": lambda path: fetch("onnx/model_quantized.onnx", path),
    "resnet50": lambda path: export_classifier(pretrained_classifier("microsoft/resnet-50"), path),
    "mobilenetv2": lambda path: export_classifier(random_mobilenet(), path),
    "lstm": lambda path: export_recurrent(torch.nn.LSTM, path),
    "gru": lambda path: export_recurrent(torch.nn.GRU, path),
    "vit": lambda path: export_classifier(pretrained_classifier(VIT), path),
    "distilgpt2": export_language_model,
    "vit-dynamo": lambda path: export_classifier(pretrained_classifier(VIT), path, dynamo=True),
    "distilgpt2-dynamo": lambda path: export_language_model(path, dynamo=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NETWORKS)}; all by default")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NETWORKS:
        torch.manual_seed(0)
        NETWORKS[name](path := arguments.folder / f"{name}.onnx")
        print(path, flush=True)


if __name__ == "__main__":
    main()

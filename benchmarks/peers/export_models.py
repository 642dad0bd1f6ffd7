"""Exports public models to ONNX as their users do. Needs torch, transformers, timm and onnx.

python benchmarks/peers/export_models.py FOLDER
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download


class Outputs(torch.nn.Module):
    def __init__(self, model: Any, *names: str) -> None:
        super().__init__()
        self.model, self.names = model.eval(), names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(*inputs)
        return tuple(result[name] for name in self.names)


class Suppression(torch.autograd.Function):
    """Exports as NonMaxSuppression, the way YOLO's end-to-end exports do."""

    @staticmethod
    def forward(context: Any, *_: torch.Tensor) -> torch.Tensor:
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op("NonMaxSuppression", *inputs, center_point_box_i=1)


class Detector(Outputs):
    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits, boxes = super().forward(*inputs)
        scores = logits.softmax(-1)[..., :-1].transpose(1, 2)
        return boxes, Suppression.apply(
            boxes, scores, torch.tensor([10]), torch.tensor([0.5]), torch.tensor([0.7])
        )


def main(folder: Path) -> None:
    def export(
        name: str, module: Outputs, inputs: dict[str, torch.Tensor], axes: dict[int, str], *outputs: str
    ) -> None:
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            folder / f"{name}.onnx",
            input_names=list(inputs),
            output_names=list(outputs or module.names),
            dynamic_axes=dict.fromkeys(inputs, axes) if axes else None,
            opset_version=17,
            dynamo=False,
        )

    folder.mkdir(parents=True, exist_ok=True)
    image, tokens = {"pixel_values": torch.rand(1, 3, 224, 224)}, torch.ones(2, 16, dtype=torch.int64)
    classifier = transformers.AutoModelForImageClassification.from_pretrained
    export("resnet-50", Outputs(classifier("microsoft/resnet-50"), "logits"), image, {0: "batch"})
    export("vit-base-batch-1", Outputs(classifier("google/vit-base-patch16-224"), "logits"), image, {})
    text = Outputs(
        transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"), "last_hidden_state"
    )
    export(
        "distilbert",
        text,
        {"input_ids": tokens, "attention_mask": tokens.clone()},
        {0: "batch", 1: "sequence"},
    )
    detr = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", use_pretrained_backbone=False
    )
    export("detr", Outputs(detr, "logits", "pred_boxes"), image, {0: "batch", 2: "height", 3: "width"})
    export("detr-nms", Detector(detr, "logits", "pred_boxes"), image, {}, "boxes", "selected")
    shutil.copyfile(
        hf_hub_download("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
        folder / "whisper-tiny-encoder.onnx",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""A small Depth Anything with random weights, in the layout of the published ones."""

import torch
import transformers


def depth_model(folder="depth_model", seed=0, kind="relative", side=56):
    backbone = transformers.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=56,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, depth_estimation_type=kind, initializer_range=0.2, **sizes
    )
    torch.manual_seed(seed)
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.weight.data.abs_()  # or its last ReLU would leave nothing
    model.save_pretrained(folder)
    size = {"height": 56, "width": side}
    transformers.DPTImageProcessor(size=size, keep_aspect_ratio=True, ensure_multiple_of=14).save_pretrained(folder)
    return f"data.depth_model={folder}"

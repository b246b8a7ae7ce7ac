"""Classifies images with a pretrained timm model, before and after `naiad.patch`."""

import argparse
import sys

import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

import naiad


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", help="default: a photograph from matplotlib")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="an ImageNet classifier")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    paths = args.images or [get_sample_data("grace_hopper.jpg", asfileobj=False)]
    try:
        images = [Image.open(path).convert("RGB") for path in paths]
    except OSError as error:
        sys.exit(f"classify: {error}")

    torch.backends.cudnn.allow_tf32 = False
    model = timm.create_model(f"hf-hub:{args.model}", pretrained=True).eval().to(args.device)
    transform = create_transform(**resolve_model_data_config(model))
    batch = torch.stack([transform(image) for image in images]).to(args.device)

    before = model(batch)
    decisions: list[naiad.Decision] = []
    after = naiad.patch(model, report=decisions.append)(batch)
    print(f"Patched {sum(decision.patched for decision in decisions)} of {len(decisions)} layers")

    describe = ImageNetInfo().index_to_description
    classes = {"PyTorch": before.topk(3).indices.tolist(), "Naiad": after.topk(3).indices.tolist()}
    for index, path in enumerate(paths):
        print(path)
        for name, best in classes.items():
            print(f"  {name:<8}", "; ".join(map(describe, best[index])))
    print(f"The logits differ by {(after - before).norm() / before.norm():.1e}")
    if classes["PyTorch"] != classes["Naiad"]:
        sys.exit("The classes differ")
    print("The classes are the same")


if __name__ == "__main__":
    main()

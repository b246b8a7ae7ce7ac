"""Decodes greedily with a pretrained language model, before and after `naiad.patch`."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import naiad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why do rivers flow to the sea?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(args.device)

    def answer(name: str) -> list[int]:
        model.generate(**inputs, max_new_tokens=2, do_sample=False)  # Compiles the kernels.
        start = time.perf_counter()
        output = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        rate = len(tokens) / (time.perf_counter() - start)
        print(f"{name}, {rate:.1f} tokens/s: {tokenizer.decode(tokens, skip_special_tokens=True)}")
        return tokens

    before = answer("PyTorch")
    decisions: list[naiad.Decision] = []
    naiad.patch(model, report=decisions.append)
    print(f"Patched {sum(decision.patched for decision in decisions)} of {len(decisions)} layers")
    if answer("Naiad") != before:
        sys.exit("The tokens differ")
    print("The tokens are the same")


if __name__ == "__main__":
    main()

"""Fine-tune distilgpt2, data-parallel, with Hugging Face's model code untouched.

python finetune_gpt2.py --procs 2 --steps 20 --output checkpoint.pt
"""

import argparse
import contextlib
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import monarch
from monarch.actor import this_host

SENTENCES = [
    "A mesh is a grid of processes that one program drives.",
    "The controller holds the shapes, and the workers hold the data.",
    "A distributed tensor has one shard on every process of its mesh.",
    "Gradients are averaged across the mesh before each step.",
]
BUCKET_BYTES = 25 << 20


@contextlib.contextmanager
def averaging_gradients(model: torch.nn.Module, dim: str, stream: monarch.Stream):
    """Average each gradient along `dim` on `stream`, while one backward goes on with the rest.

    Without the overlap, this is `monarch.reduce_([p.grad for p in ...], dim, "avg")` afterwards.
    """
    bucket = []

    def send():
        with stream.activate():
            monarch.reduce_(bucket, dim, "avg")
        bucket.clear()

    def lend(parameter):
        gradient, borrow = stream.borrow(parameter.grad, mutable=True)
        scope.enter_context(borrow)  # at its end, the main stream waits for the average
        bucket.append(gradient)
        if sum(each.nbytes for each in bucket) >= BUCKET_BYTES:
            send()

    with contextlib.ExitStack() as scope:
        for parameter in model.parameters():
            if parameter.requires_grad:
                scope.enter_context(parameter.register_post_accumulate_grad_hook(lend))
        yield
        send()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a file with one training example a line")
    parser.add_argument("--procs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2, help="examples for each proc and step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--output", type=Path, default=Path("checkpoint.pt"))
    args = parser.parse_args()

    lines = args.text.read_text(encoding="utf-8").splitlines() if args.text else SENTENCES
    lines = [line for line in lines if line.strip()]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token

    def batch(step: int):
        size = args.procs * args.batch
        texts = [lines[at % len(lines)] for at in range(step * size, (step + 1) * size)]
        with monarch.no_mesh.activate():
            tokens = tokenizer(
                texts, padding=True, truncation=True, max_length=128, return_tensors="pt"
            )
            # The model branches on whether its batch has padding, and the ranks must agree.
            for name, filler in (("input_ids", tokenizer.pad_token_id), ("attention_mask", 0)):
                tokens[name] = torch.nn.functional.pad(tokens[name], (0, 1), value=filler)
        return monarch.distribute(tokens, split={"dp": 0}).to(args.device)

    procs = this_host().spawn_procs(per_host={"dp": args.procs})
    model = monarch.distribute(AutoModelForCausalLM.from_pretrained(args.model), procs)

    with procs.activate():
        torch.manual_seed(0)
        model.to(args.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)
        communication = monarch.Stream("communication")
        for step in range(args.steps):
            tokens = batch(step)
            labels = tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)
            loss = model(**tokens, labels=labels).loss
            with averaging_gradients(model, "dp", communication):
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            print(f"step {step}: loss {loss.detach().reduce('dp', 'avg').item():.3f}")

        prompt = tokenizer("A mesh is", return_tensors="pt").to(args.device)
        generated = model.eval().generate(
            **prompt, max_new_tokens=10, pad_token_id=tokenizer.eos_token_id
        )
        print("generated:", tokenizer.decode(generated[0].tolist()))
        torch.save(model.state_dict(), args.output)

    AutoModelForCausalLM.from_pretrained(args.model).load_state_dict(torch.load(args.output))
    print(f"plain PyTorch loaded {args.output}")


if __name__ == "__main__":
    main()

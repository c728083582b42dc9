"""Fine-tune a pretrained language model, with its weights and optimizer state sharded.

    python docs/examples/finetune.py checkpoint --text book.txt
    torchrun --nproc-per-node 2 docs/examples/finetune.py checkpoint --text book.txt

The first command uses one process, and the second uses two. Either one can resume from a checkpoint
that the other saved, on any number of devices. The script needs `transformers` and `tqdm`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fpar

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("checkpoint", type=Path, help="the folder to save to and to resume from")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--text", type=Path, help="by default, Python's language reference")
parser.add_argument("--steps", type=int, default=30, help="the step to stop after")
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--batch", type=int, default=8, help="paragraphs in a step, on all devices")
parser.add_argument("--length", type=int, default=64, help="the most tokens in a paragraph")
args = parser.parse_args()

devices = fpar.distributed.init()
is_first = fpar.distributed.process_index() == 0
say = print if is_first else lambda *_: None

# Each paragraph is one row of a batch. Duplicates are dropped, so that the model is never trained
# on a held-out paragraph.
text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
paragraphs = [p for p in dict.fromkeys(" ".join(p.split()) for p in text.split("\n\n")) if " " in p]
if len(paragraphs) <= 2 * args.batch:
    parser.error(f"the text needs over {2 * args.batch} paragraphs, with blank lines between them")
held_out, training = paragraphs[: 2 * args.batch], paragraphs[2 * args.batch :]
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

# eval() turns dropout off, because its masks would depend on the number of devices.
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
params = fpar.shard(dict(model.named_parameters()), devices)
for param in model.parameters():
    param.data = torch.empty(0)  # Free the Module's copy. Tied weights and buffers are kept.
forward = fpar.functional(model)
optimizer = torch.optim.AdamW(fpar.tree_leaves(params), 5e-5)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=4)


def encode(rows):
    options = {"padding": True, "truncation": True, "max_length": args.length}
    return dict(tokenizer(rows, return_tensors="pt", **options))


def loss(params, batch):
    logits = forward(params, **batch, use_cache=False).logits
    targets = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())


def tokens(batch):
    """Count the tokens that the loss averages over. Each device's loss is weighted by its count."""
    return batch["attention_mask"][:, 1:].sum()


@torch.no_grad()
def evaluate():
    return fpar.data_parallel(loss, params, encode(held_out), out_dims="mean", weight=tokens).item()


gradient = fpar.grad_and_value(loss, weight=tokens)


def train_step(step):
    # The step number is the seed, so every process and every resumed run draws the same batch.
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(step))
    grads, value = gradient(params, encode([training[i] for i in order[: args.batch]]))
    grads, _ = fpar.clip_by_global_norm(grads, 1.0)
    fpar.set_grads(params, grads)
    optimizer.step()
    optimizer.zero_grad()
    warm_up.step()
    return value.item()


state = {"params": params, "optimizer": optimizer, "warm_up": warm_up, "step": 0}
if (args.checkpoint / ".metadata").exists():
    state = fpar.load(args.checkpoint, state)
    say(f"Resumed after step {state['step']}")
say(f"Held-out loss after step {state['step']}: {evaluate():.4f}")

steps = range(state["step"] + 1, args.steps + 1)
for step in (bar := tqdm(steps, initial=state["step"], total=args.steps, disable=not is_first)):
    bar.set_postfix(loss=f"{train_step(step):.3f}")
    state["step"] = step
    if step % args.save_every == 0 or step == args.steps:
        fpar.save(args.checkpoint, state)
say(f"Held-out loss after step {state['step']}: {evaluate():.4f}")

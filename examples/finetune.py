"""Fine-tune a pretrained language model with Trainer, distil it, and evaluate on one rank.

pip install '.[finetune]'
torchrun --nproc-per-node=2 examples/finetune.py --folder=runs/finetune

Send SIGTERM to torchrun or to any rank, and start it again: the Trainer goes on from that step.
The text is the language reference that ships with Python, so only the model is downloaded.
"""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import pglife
from pglife.integrations.transformers import StopTogether

LENGTH, BATCH, HELD_OUT = 64, 4, 32


@pglife.stage("prepare", ranks=[0], share=True)
def prepare(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Downloads once, however long that takes, and gives every rank the tokens."""
    AutoModelForCausalLM.from_pretrained(name)
    # Topics quote each other, so drop repeated paragraphs or they would leak into the held-out set.
    paragraphs = (each for _, text in sorted(topics.items()) for each in text.split("\n\n"))
    text = " ".join(dict.fromkeys(" ".join(each.split()) for each in paragraphs))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def finetune(model: nn.Module, rows: torch.Tensor, steps: int) -> None:
    stage = pglife.current()
    arguments = TrainingArguments(
        stage.folder,  # Another model, text or number of steps gets another folder.
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-4,
        logging_steps=5,
        save_steps=100,  # A kill loses at most this many. A stop saves at once.
        save_total_limit=2,
        report_to=[],
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        use_cpu=stage.device.type == "cpu",
    )
    examples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[StopTogether()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(stage.folder))


def every_other_layer(teacher: Any) -> nn.Module:
    """A student with half the teacher's layers, which starts from their weights."""
    student, depth = copy.deepcopy(teacher), teacher.config.num_hidden_layers
    student.config.use_cache = False
    for parent in list(student.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.ModuleList) and len(child) == depth:
                setattr(parent, name, child[::2])
    return student


@pglife.stage("distil")
def distil(teacher: nn.Module, student: nn.Module, rows: torch.Tensor, steps: int) -> None:
    stage = pglife.current()
    model = stage.ddp(student.train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    batches = rows[stage.rank :: stage.size].to(stage.device).split(BATCH)[:steps]
    for step, batch in enumerate(stage.lockstep(batches), 1):
        with torch.no_grad():
            targets = teacher.eval()(batch).logits.softmax(-1)
        loss = F.cross_entropy(model(batch).logits.flatten(0, 1), targets.flatten(0, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if stage.rank == 0 and step % 5 == 0:
            print(f"distil: step {step}/{steps}, loss {loss.item():.3f}", flush=True)


@pglife.stage("evaluate", ranks=[0])
def evaluate(label: str, model: nn.Module, rows: torch.Tensor) -> None:
    device = pglife.current().device
    model.eval().to(device)
    with torch.no_grad():
        losses = [model(batch, labels=batch).loss for batch in rows.to(device).split(BATCH)]
    print(f"held-out loss, {label}: {torch.stack(losses).mean().item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune, distil and evaluate in stages.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model")
    parser.add_argument("--steps", type=int, default=20, help="of each training stage")
    parser.add_argument("--folder", default="runs/finetune", help="for the records and checkpoints")
    chosen = parser.parse_args()

    train, held_out = prepare(chosen.model)
    teacher = AutoModelForCausalLM.from_pretrained(chosen.model)
    evaluate("teacher before", teacher, held_out)
    pglife.stage("finetune", resume=chosen.folder)(finetune)(teacher, train, chosen.steps)
    evaluate("teacher after", teacher, held_out)

    student = every_other_layer(teacher)
    evaluate("student before", student, held_out)
    distil(teacher, student, train, chosen.steps)
    evaluate("student after", student, held_out)


if __name__ == "__main__":
    main()

"""Trains as a user of each framework would, with accumulation, clipping and mixed precision. Rank 0 saves."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

WIDTH, LAYERS, BATCH, MICROBATCHES, MAX_NORM, RATE = 128, 6, 16, 2, 0.01, 1e-3


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def forward(self, inputs):
        x = inputs
        for layer in self.network:
            x = x + layer(x).tanh()
        return {"loss": nn.functional.mse_loss(x.float(), inputs.roll(1, -1))}


def own_batches(samples, first_step, steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    return DataLoader(samples[rank::ranks][first_step * MICROBATCHES * BATCH : steps * MICROBATCHES * BATCH], BATCH)


def with_torch(model, samples, args):
    dist.init_process_group("gloo")
    ddp, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), RATE)
    parts = {"model": model, "optimizer": optimizer, "scaler": (scaler := torch.amp.GradScaler("cpu"))}
    state = torch.load(f"{args.resume}/last.pt") if args.resume else {"step": 0}
    for name in parts.keys() & state.keys():
        parts[name].load_state_dict(state[name])
    for index, batch in enumerate(own_batches(samples, state["step"], args.steps), start=1):
        with ddp.no_sync() if index % MICROBATCHES else contextlib.nullcontext():
            with torch.autocast("cpu", torch.float16):
                loss = ddp(**batch)["loss"] / MICROBATCHES
            scaler.scale(loss).backward()
        if not index % MICROBATCHES:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        torch.save(
            {name: part.state_dict() for name, part in parts.items()} | {"step": args.steps}, f"{args.out}/last.pt"
        )


def with_lightning(model, samples, args):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = model.network

        def training_step(self, batch):
            return model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    trainer = lightning.Trainer(
        strategy="ddp",
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        precision="bf16-mixed",
        max_steps=args.steps,
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=MAX_NORM,
        logger=False,
        enable_checkpointing=False,
    )
    loader = DataLoader(samples, batch_size=BATCH, num_workers=1)
    trainer.fit(Task(), loader, ckpt_path=args.resume and f"{args.resume}/last.ckpt")
    trainer.save_checkpoint(f"{args.out}/last.ckpt")


def with_accelerate(model, samples, args):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=MICROBATCHES)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
    if args.resume:
        accelerator.load_state(args.resume, map_location="cpu")
    for batch in own_batches(samples, accelerator.step // MICROBATCHES, args.steps):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(args.out)


def with_transformers(model, samples, args):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        args.out,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICROBATCHES,
        max_grad_norm=MAX_NORM,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        bf16=True,
        use_cpu=True,
        save_steps=args.steps,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=args.resume and os.path.join(args.resume, os.listdir(args.resume)[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework")
    parser.add_argument("out", help="the folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=8, help="in all, with those that are resumed")
    parser.add_argument("--resume", help="the folder of an earlier run")
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)
    torch.manual_seed(0)
    regressor = Regressor()
    globals()[f"with_{args.framework}"](regressor, [{"inputs": row} for row in torch.randn(1024, WIDTH)], args)
    if dist.get_rank() == 0:
        torch.save(regressor.state_dict(), f"{args.out}.weights")
    dist.barrier()  # a Gloo thread that still frees a tensor as Python exits aborts the process
    dist.destroy_process_group()

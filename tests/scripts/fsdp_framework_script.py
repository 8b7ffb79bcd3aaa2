"""Trains a tiny Llama under each framework's FSDP2, with accumulation and clipping. Rank 0 saves the weights."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, BATCH, MICROBATCHES, MAX_NORM, RATE = 8, 2, 2, 0.5, 1e-3


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators. The rest of its FSDP2 code runs anywhere."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **keywords):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = init


def with_accelerate(model, samples):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    allow_fsdp_on_the_cpu()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, gradient_accumulation_steps=MICROBATCHES)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(samples, BATCH))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def with_transformers(model, samples):
    from transformers import Trainer, TrainingArguments

    allow_fsdp_on_the_cpu()
    arguments = TrainingArguments(
        "trainer",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICROBATCHES,
        max_grad_norm=MAX_NORM,
        learning_rate=RATE,
        max_steps=STEPS,
        use_cpu=True,
        fsdp=True,
        fsdp_config={"version": 2, "reshard_after_forward": True},
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=samples).train()


def with_lightning(model, samples):
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def configure_model(self):
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    ranks = int(os.environ["WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        accelerator="cpu",
        devices=ranks,
        max_steps=STEPS,
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=MAX_NORM,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Task(), DataLoader(samples, BATCH))


def llama(*, tied):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=tied, use_cache=False, **sizes))


if __name__ == "__main__":
    framework, tying, out = sys.argv[1:]
    model, gathered = llama(tied=tying == "tied"), []
    first = model.model.layers[0].mlp.up_proj
    model.model.norm.register_forward_hook(lambda *_: gathered.append(type(first.weight) is torch.nn.Parameter))
    rows = torch.randint(50, (STEPS * MICROBATCHES * BATCH * int(os.environ["WORLD_SIZE"]), 8))
    globals()[f"with_{framework}"](model, [{"input_ids": row, "labels": row} for row in rows])
    weights = {name: each.full_tensor() for name, each in model.state_dict().items()}
    if dist.get_rank() == 0:
        torch.save((weights, gathered[-1]), out)
    dist.barrier()
    dist.destroy_process_group()

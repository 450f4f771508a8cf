"""Tuning a LoRA fine-tune of SmolLM2. It needs `pip install transformers peft`, and downloads the model.

Three things are planted: the clip value is low, the MLP group's rate is far too small, and one batch is
corrupt. Afterwards, run `gradlog show runs/lora`, or open the workbook there.
"""

from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule, Trainer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_gradlog import GradientMonitor, watch_losses

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(topics.values())[:200_000]  # Python's own manual.
LENGTH, ACCUMULATION, CORRUPT_BATCH = 64, 2, 91


class FineTune(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"]))

    def training_step(self, tokens):
        output = self.model(tokens, labels=tokens)
        z_loss = 1e-4 * output.logits.logsumexp(-1).square().mean()  # It keeps the logits from drifting.
        watch_losses(text=output.loss, z=z_loss)
        return output.loss + z_loss

    def configure_optimizers(self):
        trainable = {name: tensor for name, tensor in self.named_parameters() if tensor.requires_grad}
        groups = [
            {"name": part, "lr": lr, "params": [tensor for name, tensor in trainable.items() if part in name]}
            for part, lr in (("attn", 5e-4), ("mlp", 1e-7))
        ]
        optimizer = torch.optim.AdamW(groups)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def train(model, tokens, steps=70):
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows))][: steps * ACCUMULATION]
    rows[CORRUPT_BATCH : CORRUPT_BATCH + 1] = torch.randint(model.config.vocab_size, (LENGTH,))
    monitor = GradientMonitor(
        track=("grad", "update"),
        stats=("rms", "histogram", "cosine", "noise_scale"),
        every_n_steps=5,
        dirpath="runs/lora",
    )
    trainer = Trainer(
        max_epochs=1,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=0.4,
        callbacks=[monitor],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(FineTune(model.train()), torch.utils.data.DataLoader(rows))
    print(monitor.run.steps.nlargest(3, "loss"))


if __name__ == "__main__":
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt", verbose=False)["input_ids"][0]
    train(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), tokens)

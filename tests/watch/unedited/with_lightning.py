"""An ordinary Lightning script. An epoch has 4 steps. The best checkpoint is the first, and is read at the end."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 16))

    def training_step(self, batch):
        self.log("score", float(self.current_epoch))
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


lightning.seed_everything(0)
model, data = Model(), torch.utils.data.DataLoader(torch.randn(16, 16), batch_size=4)
best, recent = ModelCheckpoint("out", "best-{step}", monitor="score"), ModelCheckpoint("out", save_last=True)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=8, callbacks=[best, recent], logger=False, enable_progress_bar=False
)
trainer.fit(model, data, ckpt_path="last")
tensors = (*model.parameters(), *torch.load(best.best_model_path)["state_dict"].values())
print("result", [tensor.double().sum().item() for tensor in tensors])

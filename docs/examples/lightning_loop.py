"""Lightning. Kill it and run it again, even on an empty disk: it goes on from its last checkpoint.

python lightning_loop.py REMOTE      a folder, s3://..., gs://... or hf://...
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from casckpt.integrations.lightning import CasckptIO


class Regressor(lightning.LightningModule):
    def __init__(self, width=64, lr=1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, width), torch.nn.GELU(), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def on_train_epoch_start(self):
        print(f"epoch {self.current_epoch}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


lightning.seed_everything(0)
train, validation = (
    DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=16) for x in torch.randn(2, 128, 16)
)

io = CasckptIO("ckpt", remotes=[sys.argv[1]])
best = ModelCheckpoint("pointers", monitor="val_loss", save_top_k=2)
# `save_last=True` would save only in the epochs that make the top 2.
last = ModelCheckpoint("pointers", filename="last", enable_version_counter=False)
trainer = lightning.Trainer(max_epochs=6, plugins=[io], callbacks=[best, last], logger=False, enable_progress_bar=False)
trainer.fit(Regressor(), train, validation, ckpt_path=io.resume("pointers"))
trainer.validate(dataloaders=validation, ckpt_path="best")

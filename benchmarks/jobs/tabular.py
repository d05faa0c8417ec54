"""An MLP on a table, with a random split, a scheduler and validation."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)

rows = TensorDataset(torch.randn(60_000, 54), torch.randint(7, (60_000,)))
train_set, val_set = random_split(rows, [0.98, 0.02])
train_loader, val_loader = DataLoader(train_set, 512, shuffle=True), DataLoader(val_set, 512)
net = nn.Sequential(
    nn.Linear(54, 128),
    nn.BatchNorm1d(128),
    nn.ReLU(),
    nn.Linear(128, 128),
    nn.ReLU(),
    nn.Linear(128, 7),
)
optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

for _ in range(10_000):
    net.train()
    for x, y in train_loader:
        loss = F.cross_entropy(net(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    net.eval()
    with torch.no_grad():
        scheduler.step(sum(F.cross_entropy(net(x), y).item() for x, y in val_loader))

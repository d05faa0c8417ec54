"""A two-tower recommender under torch.compile."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(6000, 32), nn.Embedding(4000, 32)
        self.mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, user, item):
        return self.mlp(torch.cat([self.users(user), self.items(item)], 1)).squeeze(1)


ratings = TensorDataset(
    torch.randint(6000, (102_400,)), torch.randint(4000, (102_400,)), torch.rand(102_400)
)
model, loader = torch.compile(Towers()), DataLoader(ratings, 256, shuffle=True)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10_000):
    for user, item, rating in loader:
        optimizer.zero_grad()
        F.mse_loss(model(user, item), rating).backward()
        optimizer.step()

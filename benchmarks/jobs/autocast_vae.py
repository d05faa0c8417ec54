"""A variational autoencoder under the loop's own autocast."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)

encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
loader = DataLoader(TensorDataset(torch.rand(8192, 784)), 64, shuffle=True)
for _ in range(10_000):
    for (x,) in loader:
        with torch.autocast("cpu", torch.bfloat16):
            mean, log_variance = encoder(x).chunk(2, 1)
            logits = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
            divergence = (mean.square() + log_variance.exp() - log_variance).mean()
            loss = F.binary_cross_entropy_with_logits(logits, x) + 0.01 * divergence
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

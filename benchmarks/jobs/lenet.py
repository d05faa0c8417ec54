"""LeNet with plain SGD on a list of batches, which leaves little to gain."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

net = nn.Sequential(
    nn.Conv2d(1, 6, 5),
    nn.Tanh(),
    nn.AvgPool2d(2),
    nn.Conv2d(6, 16, 5),
    nn.Tanh(),
    nn.AvgPool2d(2),
    nn.Flatten(),
    nn.Linear(256, 84),
    nn.Tanh(),
    nn.Linear(84, 10),
)
batches = [(torch.randn(16, 1, 28, 28), torch.randint(10, (16,))) for _ in range(100)]
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for _ in range(100_000):
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()

"""Three blocks of convolution, batch norm, ReLU and pooling, on 96×96 images."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)

layers = []
for before, after in ((3, 32), (32, 64), (64, 64)):
    layers += [
        nn.Conv2d(before, after, 3, padding=1),
        nn.BatchNorm2d(after),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
loader = DataLoader(TensorDataset(torch.randn(512, 3, 96, 96), torch.randint(10, (512,))), 64, True)
optimizer = torch.optim.Adam(model.parameters())

if __name__ == "__main__":
    for _ in range(1000):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

"""A convolutional GAN, with two optimizers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def up(before, after):
    return (
        nn.ConvTranspose2d(before, after, 4, 2, 1, bias=False),
        nn.BatchNorm2d(after),
        nn.ReLU(True),
    )


def down(before, after):
    return (
        nn.Conv2d(before, after, 4, 2, 1, bias=False),
        nn.BatchNorm2d(after),
        nn.LeakyReLU(0.2, True),
    )


generator = nn.Sequential(
    nn.ConvTranspose2d(32, 64, 4),
    *up(64, 32),
    *up(32, 16),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
)
critic = nn.Sequential(*down(1, 16), *down(16, 32), *down(32, 64), nn.Conv2d(64, 1, 4))
for_generator = torch.optim.Adam(generator.parameters(), 2e-4, (0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), 2e-4, (0.5, 0.999))
loader = DataLoader(TensorDataset(torch.rand(4096, 1, 32, 32) * 2 - 1), 32, shuffle=True)

for _ in range(1000):
    for (real,) in loader:
        fake = generator(torch.randn(len(real), 32, 1, 1))
        critic.zero_grad()
        F.softplus(-critic(real).view(-1)).mean().backward()
        F.softplus(critic(fake.detach()).view(-1)).mean().backward()
        for_critic.step()
        generator.zero_grad()
        F.softplus(-critic(fake).view(-1)).mean().backward()
        for_generator.step()

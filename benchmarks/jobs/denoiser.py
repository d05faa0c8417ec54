"""A small U-Net that removes noise, with an EMA copy and checkpoints in mid-run."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def block(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = block(3, 16), block(16, 32), block(48, 16)
        self.out = nn.Conv2d(16, 3, 1)

    def forward(self, x):
        skip = self.first(x)
        deep = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.out(self.last(torch.cat([skip, deep], 1)))


model, images = UNet(), torch.rand(256, 3, 64, 64)
ema = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 2e-4)
for step in range(1_000_000):
    clean = images[torch.randint(256, (16,))]
    noise = torch.randn_like(clean)
    optimizer.zero_grad()
    F.mse_loss(model(clean + noise), noise).backward()
    optimizer.step()
    with torch.no_grad():
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(weight, 0.01)
    if step % 50 == 0:
        torch.save([model.state_dict(), ema, optimizer.state_dict()], io.BytesIO())

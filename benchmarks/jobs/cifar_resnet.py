"""A CIFAR-style ResNet with random flips, SGD with momentum, and a one-cycle schedule."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


class Flipped(Dataset):
    images, labels = torch.randn(2048, 3, 32, 32), torch.randint(10, (2048,))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        return image.flip(2) if torch.rand(()) < 0.5 else image, self.labels[index]


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.skip = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.skip(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, padding=1), nn.Linear(64, 10)
        self.layers = nn.Sequential(Residual(16, 16), Residual(16, 32), Residual(32, 64))

    def forward(self, x):
        x = F.avg_pool2d(self.layers(self.stem(x)), 8)
        return self.head(x.view(x.size(0), -1))


net, loader = ResNet(), DataLoader(Flipped(), 64, shuffle=True)
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 0.1, epochs=1000, steps_per_epoch=len(loader)
)
for _ in range(1000):
    for x, y in loader:
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
        scheduler.step()

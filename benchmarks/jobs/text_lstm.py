"""An LSTM classifier on padded batches, with a large embedding table."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(30_000, 96), nn.LSTM(96, 96, batch_first=True)
        self.head = nn.Linear(96, 2)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0].mean(1))


def pad(samples):
    texts, labels = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)


def fit(model, loader):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(1000):
        for tokens, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), labels).backward()
            optimizer.step()


reviews = [(torch.randint(30_000, (int(n),)), int(n) % 2) for n in torch.randint(5, 60, (4000,))]
fit(Classifier(), DataLoader(reviews, 32, shuffle=True, collate_fn=pad))

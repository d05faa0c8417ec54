"""A small GPT with no DataLoader: accumulation, clipping and a hand-written warm-up."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
WIDTH, CONTEXT, LETTERS = 96, 64, 65
text = torch.randint(LETTERS, (200_000,))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(LETTERS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks, self.head = (
            nn.Sequential(*(Block() for _ in range(3))),
            nn.Linear(WIDTH, LETTERS),
        )

    def forward(self, tokens, targets):
        logits = self.head(self.blocks(self.tokens(tokens) + self.places.weight))
        return logits, F.cross_entropy(logits.view(-1, LETTERS), targets.reshape(-1))


def get_batch():
    windows = torch.stack(
        [text[at : at + CONTEXT + 1] for at in torch.randint(len(text) - CONTEXT, (4,))]
    )
    return windows[:, :-1], windows[:, 1:]


model, step = GPT(), 0
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
while True:
    step += 1
    optimizer.param_groups[0]["lr"] = 1e-3 * min(1, step / 100)
    for _ in range(2):
        _, loss = model(*get_batch())
        (loss / 2).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

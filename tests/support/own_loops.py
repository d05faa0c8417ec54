"""Training loops in the shapes that public code has. Each returns its losses and its model."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, spectral_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(block(2, 4), nn.MaxPool2d(2), block(4, 4))
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(36, 3)

    def forward(self, x):
        return self.head(self.dropout(self.features(x)).view(len(x), -1))


def batch(size=8):
    return torch.randn(size, 2, 6, 6), torch.randint(3, (size,))


def loader(steps):
    return DataLoader(TensorDataset(*batch(8 * steps - 3)), 8, shuffle=True)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def fit(model, steps, optimizer=None, forward=None, after=lambda at: None):
    optimizer, losses = optimizer or torch.optim.Adam(model.parameters()), []
    for at in range(steps):
        x, y = batch()
        losses.append(step(optimizer, F.cross_entropy((forward or model)(x), y)))
        after(at)
    return losses, model


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    assert b"perfnb" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def accumulation_and_clipping(steps):
    model, batches, losses = Net(), loader(steps), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.01, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps + 1)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(2):
        for at, (x, y) in enumerate(batches, 1):
            loss = F.cross_entropy(model(x), y) / 2
            scaler.scale(loss).backward()
            losses.append(loss.item())
            if at % 2 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=False)
                scheduler.step()
    return losses, model


def gan(steps):
    generator = nn.Sequential(block(2, 4), nn.Conv2d(4, 2, 3, padding=1), nn.Tanh())
    critic = nn.Sequential(
        spectral_norm(nn.Conv2d(2, 4, 1)),
        nn.Sequential(block(4, 4), block(4, 4)),
        parametrizations.spectral_norm(nn.Conv2d(4, 1, 6)),
    )
    for_generator, for_critic = (torch.optim.AdamW(m.parameters()) for m in (generator, critic))
    losses = []
    for real, _ in loader(steps // 2):
        fake = generator(torch.randn_like(real))
        mixed = torch.lerp(real, fake.detach(), torch.rand(len(real), 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.view(len(real), -1).norm(dim=1) - 1).square().mean()
        losses.append(step(for_critic, (critic(fake.detach()) - critic(real)).mean() + penalty))
        losses.append(step(for_generator, -critic(fake).mean()))
    return losses, critic


def ema_and_rollback(steps):
    model, saved, scores = Net(), [], []
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)

    def after(at):
        average.update_parameters(model)
        if at % 5 == 1:
            saved[:] = reloaded([model, optimizer.state_dict()])
            assert saved[1]["param_groups"][0]["fused"] is None
        elif at % 5 == 3:
            model.load_state_dict(saved[0].state_dict())
            optimizer.load_state_dict(saved[1])
            with torch.inference_mode():
                scores.append(copy.deepcopy(average).eval()(batch()[0]).std().item())

    return fit(model, steps, optimizer, after=after)[0] + scores, average


def hooks_and_unfreezing(steps):
    model, seen = Net(), []
    model.features[0].requires_grad_(False).eval()
    names = {model: 1.0, model.features[2][0]: 2.0}

    def hook(module, _, output):
        seen.append(names[module] + output.view(-1)[5].item())

    def after(at):
        if at == steps // 3:
            model.features[2][0].register_forward_hook(hook)
            model.requires_grad_(True).train()
        elif at == 2 * steps // 3:
            model.register_forward_hook(hook)

    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, dampening=0.3)
    return fit(model, steps, optimizer, after=after)[0] + seen, model


class Checkpointed(Net):
    def forward(self, x):
        if self.dropout is self.head:  # a test of identity, so the children run as written
            return x
        x = checkpoint(self.features, x.requires_grad_(), use_reentrant=self.reentrant)
        return self.head(self.dropout(x).view(len(x), -1))


def checkpointing(steps):
    """Inside the model and around its parts, of which one is also called by itself."""
    model = Checkpointed()
    model.features(batch()[0])

    def forward(x):
        kind = int(torch.randint(4, ()))
        model.reentrant = kind % 2 == 1
        if kind < 2:
            return model(x)
        x = checkpoint(model.features, x.requires_grad_(), use_reentrant=model.reentrant)
        return model.head(x.flatten(1))

    return fit(model, steps, forward=forward)


class Scaled(Net):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(3 * x + 1) / 2


def own_call_method(steps):
    losses, model = fit(Scaled(), steps)
    return [*losses, model.calls], model


def sparse_and_tied(steps):
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 9))
    model[3].weight, places = model[0].weight, nn.Embedding(9, 9, sparse=True)
    groups = [{"params": model.parameters()}, {"params": places.parameters(), "weight_decay": 0}]
    optimizer, losses = torch.optim.SGD(groups, 0.05, 0.9, weight_decay=0.01), []
    for tokens in torch.randint(9, (steps, 8)):
        losses.append(step(optimizer, F.cross_entropy(model(tokens) + places(tokens), tokens)))
    return losses, model


def closures(steps):
    model, losses = Net(), []
    adam, lbfgs = torch.optim.Adam(model.parameters()), torch.optim.LBFGS(model.parameters(), 0.01)
    lbfgs.param_groups[0]["max_iter"] = 1

    def closure():
        model.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for at in range(steps):
        x, y = batch()
        losses.append((adam if at < steps - 2 else lbfgs).step(closure).item())
    return losses, model


def gradients_by_hand(steps):
    model, losses = Net(), []
    model.features = nn.Sequential(block(2, 4)[0], nn.SiLU(), nn.Conv2d(4, 4, 4))
    optimizer = torch.optim.Adam(parameters := list(model.parameters()))
    for x, y in loader(steps):
        loss = F.cross_entropy(model(x), y)
        grads = torch.autograd.grad(loss, parameters)
        losses += [loss.item(), torch.cat([grad.view(-1) for grad in grads]).norm().item()]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.step()
    return losses, model


def transforms_and_exports(steps):
    model, found, (x, _) = Net(), [], batch()

    def with_weights(weights):
        return torch.func.functional_call(model, weights, x).square().mean()

    def after(at):
        model.eval()
        weights = {name: 1.1 * weight for name, weight in model.named_parameters()}
        if at % 8 == 1:
            found.append(torch.func.grad(with_weights)(weights)["head.bias"].norm().item())
            found.append(with_weights(weights).item())
        elif at == 3:
            found.append(torch.jit.trace(model.features, x)(x).std().item())
        elif at == 4:
            found.append(torch.jit.script(model.features)(x).std().item())
        elif at == 5:
            found.append(torch.export.export(model, (x,)).module()(x).std().item())
        elif at == 6:
            found.append(torch.fx.symbolic_trace(model.features)(x).std().item())
        model.train()

    return fit(model, steps, after=after)[0] + found, model


class Breaking(Net):
    def forward(self, x):
        for layer in self.features:
            x = layer(x)
            torch._dynamo.graph_break()
        return self.head(x.flatten(1))


def compiled(steps):
    """As a wrapper, in place with graph breaks, and as a function without any."""
    torch.compiler.reset()
    graphs, first, second, third = [], Net(), Breaking(), Net()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    wrapper = torch.compile(first, backend=backend)
    second.compile(backend=backend)
    function = torch.compile(lambda x: third(x), backend=backend, fullgraph=True)
    model = nn.ModuleList([first, second, third])
    losses, _ = fit(model, steps, forward=lambda x: wrapper(x) + second(x) + function(x))
    return [*losses, len(graphs)], model


LOOPS = [
    accumulation_and_clipping,
    gan,
    ema_and_rollback,
    hooks_and_unfreezing,
    checkpointing,
    own_call_method,
    sparse_and_tied,
    closures,
    gradients_by_hand,
    transforms_and_exports,
    compiled,
]

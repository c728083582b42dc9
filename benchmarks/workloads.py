"""The models and batches that are timed. Each is seeded, so every process builds the same one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from benchmarks.workers import Unavailable

Batch = tuple[Tensor, ...]
Params = dict[str, Tensor]

LARGE = ("medium-mlp", "wide-mlp", "cnn", "transformer", "distilgpt2")
MLPS = ("tiny-mlp", "medium-mlp", "wide-mlp")
LEARNING_RATE = 1e-4


def classification_loss(forward: Callable[..., Any], batch: Batch) -> Tensor:
    x, y = batch
    return F.cross_entropy(forward(x), y)


def language_loss(forward: Callable[..., Any], batch: Batch) -> Tensor:
    (tokens,) = batch
    return forward(tokens, labels=tokens, use_cache=False).loss


@dataclass
class Workload:
    model: nn.Module
    batch: Batch
    loss: Callable[[Callable[..., Any], Batch], Tensor] = classification_loss

    @property
    def params(self) -> Params:
        return dict(self.model.named_parameters())

    @property
    def detached(self) -> Params:
        """The parameters' own memory, outside autograd."""
        return {name: p.detach() for name, p in self.model.named_parameters()}

    def functional_loss(self, params: Params, batch: Batch) -> Tensor:
        return self.loss(lambda *a, **k: functional_call(self.model, params, a, k), batch)

    def share(self, index: int, count: int) -> Batch:
        return tuple(x.tensor_split(count)[index] for x in self.batch)


def classifier(layers: Sequence[nn.Module], *shape: int) -> Workload:
    return Workload(nn.Sequential(*layers), (torch.randn(shape), torch.randint(10, shape[:1])))


def mlp(rows: int, *widths: int) -> Workload:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.GELU())]
    return classifier(layers[:-1], rows, widths[0])


def cnn() -> Workload:
    def block(a: int, b: int) -> list[nn.Module]:
        return [nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(4, b), nn.ReLU(), nn.MaxPool2d(2)]

    layers = [*block(3, 32), *block(32, 64), nn.Flatten(), nn.Linear(4096, 10)]
    return classifier(layers, 128, 3, 32, 32)


def transformer() -> Workload:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.1, batch_first=True) for _ in range(4)]
    return classifier([*layers, nn.Flatten(), nn.Linear(8192, 10)], 32, 64, 128)


def distilgpt2() -> Workload:
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except (ImportError, OSError) as error:
        raise Unavailable(f"distilgpt2 could not be loaded: {error}") from error
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (4, 32))
    return Workload(model.train(), (tokens,), language_loss)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "tiny-mlp": lambda: mlp(256, 64, 128, 128, 10),
    "medium-mlp": lambda: mlp(1024, 512, 768, 10),
    "wide-mlp": lambda: mlp(1024, 784, 1024, 1024, 10),
    "cnn": cnn,
    "transformer": transformer,
    "distilgpt2": distilgpt2,
}


def load(name: str) -> Workload:
    torch.manual_seed(0)
    return WORKLOADS[name]()

"""PASS as a tight PyTorch loop: the fastest peer in training."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional
from torch_model import DEVICE, TorchModel, to_tensor


def create_train_step(
    torch_network: TorchModel,
    labeled: tuple[np.ndarray, np.ndarray],
    unlabeled: np.ndarray,
    batch_sizes: tuple[int, int],
    epsilon: float,
    uses_bfloat16: bool = False,
    compiled: bool = False,
) -> Callable[..., None]:
    """Returns a function that runs one step, given an epsilon multiplier and a learning rate."""
    (x, x_unlabeled), y = (
        map(to_tensor, (labeled[0], unlabeled)),
        torch.tensor(labeled[1], device=DEVICE),
    )
    optimizer = torch.optim.AdamW(torch_network.parameters(), weight_decay=0.05, fused=True)
    network = torch.compile(torch_network) if compiled else torch_network
    labeled_count = batch_sizes[0]

    def run_pgd_attack(x_clean: torch.Tensor, labels: torch.Tensor, radius: float) -> torch.Tensor:
        low, high = (x_clean - radius).clamp_(min=0), (x_clean + radius).clamp_(max=1)
        x_adv = (x_clean + torch.empty_like(x_clean).uniform_(-radius, radius)).clamp_(low, high)
        for _ in range(7):
            loss = functional.cross_entropy(network(x_adv.requires_grad_()), labels)
            (gradient,) = torch.autograd.grad(loss, x_adv)
            x_adv = x_adv.detach().add_(gradient.sign_(), alpha=radius / 4).clamp_(low, high)
        return x_adv

    def train_step(epsilon_multiplier: float = 1.0, learning_rate: float = 0.002) -> None:
        labeled_indices, unlabeled_indices = (
            torch.randint(len(a), (n,)) for a, n in zip((x, unlabeled), batch_sizes, strict=True)
        )
        with torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bfloat16):
            torch_network.eval().requires_grad_(False)
            labels = torch.cat(
                [y[labeled_indices].long(), network(x_unlabeled[unlabeled_indices]).argmax(1)]
            )
            x_adv = run_pgd_attack(
                torch.cat([x[labeled_indices], x_unlabeled[unlabeled_indices]]),
                labels,
                epsilon_multiplier * epsilon,
            )
        torch_network.train().requires_grad_(True)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bfloat16):
            loss = functional.cross_entropy(network(x_adv), labels, reduction="none")
        optimizer.zero_grad()
        (loss[:labeled_count].mean() + 0.3 * loss[labeled_count:].mean()).backward()
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()

    return train_step

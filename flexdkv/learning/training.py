"""The loop that both recipes share."""

import time

import torch

from flexdkv.learning.checkpoint import Checkpoint, restore
from flexdkv.learning.recipe import Recipe, Workshop
from flexdkv.learning.team import Team

SAVE_SECONDS = 15.0


def train(recipe: Recipe, shop: Workshop, checkpoint: Checkpoint | None) -> None:
    """Run the recipe's steps, from the checkpoint if there is one. Only the leading process touches it."""
    checkpoint = checkpoint if shop.team.leads else None
    if saved := shop.team.from_leader(lambda: checkpoint and checkpoint.read(recipe)):
        first, tensors = saved
        restore(recipe, tensors)
    else:
        first = 0
        recipe.start()
    saved_at = -float("inf")
    for step in range(first, recipe.steps + 1):
        if checkpoint and (step == recipe.steps or time.monotonic() - saved_at >= SAVE_SECONDS):
            checkpoint.save(recipe, step)
            saved_at = time.monotonic()
        shop.progress("Learning", step, recipe.steps)
        if step < recipe.steps:
            take_step(recipe, shop.team, step)


def take_step(recipe: Recipe, team: Team, step: int) -> None:
    parameters = list(recipe.state.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    for loss in recipe.losses(step):
        loss.backward()
    by_rank = team.gather([parameter.grad for parameter in parameters])
    for parameter, gradients in zip(parameters, zip(*by_rank, strict=True), strict=True):
        parameter.grad = torch.stack(gradients).sum(0)
        if not parameter.grad.isfinite().all():
            raise ValueError(f"step {step} overflowed: load the model in bfloat16 or float32")
    recipe.update(step)

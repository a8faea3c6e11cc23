import torch
import torch.nn.functional as F


def nll_loss(input, target, weight=None, **options):
    return F.nll_loss(input, target, None if weight is None else weight.detach(), **options)


def binary_cross_entropy_with_logits(input, target, weight=None, pos_weight=None, reduction="mean"):
    """PyTorch's values. It refuses to differentiate the weights, in which the loss is linear."""

    def loss(weight, pos_weight):
        return F.binary_cross_entropy_with_logits(input, target, weight, None, None, "none", pos_weight)

    terms = loss(*(None if x is None else x.detach() for x in (weight, pos_weight)))
    if weight is not None:
        terms = terms + (weight - weight.detach()) * (terms / weight).detach()
    if pos_weight is not None:
        w = None if weight is None else weight.detach()
        slope = loss(w, torch.ones_like(input).detach()) - loss(w, torch.zeros_like(input).detach())
        terms = terms + (pos_weight - pos_weight.detach()) * slope.detach()
    return terms if reduction == "none" else getattr(terms, reduction)()

"""The training loss. The softmax is sampled, since a full one costs several times as much as the LSTM."""

import torch
from torch import Tensor, nn

from nextword_bench.models.lstm.networks import RecurrentNetwork

IGNORE_INDEX = -100  # a target that is padding, or was scored in the previous segment
CANDIDATE_COUNT = 1536  # the number of tokens in the sampled softmax of one step
UNIGRAM_POWER = 0.75  # candidates are sampled in proportion to count ** UNIGRAM_POWER, as in word2vec


class SampledSoftmaxLoss(nn.Module):
    """The summed cross-entropy of a batch: exact in evaluation mode, and sampled in training mode.

    A step's candidates are the frequent tokens and a sample of the others. The log of a token's inclusion
    probability is subtracted from its logit, so the network still learns the logits of the full softmax.
    """

    inclusion_probabilities: Tensor

    def __init__(self, network: RecurrentNetwork, token_counts: Tensor) -> None:
        super().__init__()
        self.network = network
        probabilities = compute_inclusion_probabilities(token_counts, CANDIDATE_COUNT)
        self.register_buffer("inclusion_probabilities", probabilities, persistent=False)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        features = self.network(inputs, self.network.create_initial_state(len(inputs)))[0].flatten(0, 1)
        targets = targets.flatten()
        if not self.training:
            is_target = targets != IGNORE_INDEX
            return -self.network.compute_logprobs(features[is_target], targets[is_target]).sum()
        if len(self.inclusion_probabilities) > CANDIDATE_COUNT:
            logits, targets = self._compute_sampled_logits(features, targets)
        else:
            logits = self.network.compute_logits(features)
        return nn.functional.cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")

    def _compute_sampled_logits(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the sampled candidates, and the column of each target.

        An additional last column holds the logit of a row's target if that is not a candidate.
        """
        candidates = sample_candidates(self.inclusion_probabilities)
        target_ids = targets.clamp(min=0)
        tokens = torch.cat([candidates, target_ids])
        sizes = [len(candidates), len(target_ids)]
        candidate_weights, target_weights = self.network.embedding(tokens).split(sizes)
        corrected_bias = self.network.bias - self.inclusion_probabilities.log()
        candidate_bias, target_bias = corrected_bias.index_select(0, tokens).split(sizes)

        columns_by_token = torch.full_like(self.inclusion_probabilities, len(candidates), dtype=torch.long)
        columns_by_token[candidates] = torch.arange(len(candidates), device=candidates.device)
        target_columns = columns_by_token[target_ids]
        candidate_logits = nn.functional.linear(features, candidate_weights, candidate_bias)
        target_logits = (features * target_weights).sum(-1) + target_bias
        target_logits = target_logits.masked_fill(target_columns < len(candidates), -torch.inf)
        logits = torch.cat([candidate_logits, target_logits[:, None].to(candidate_logits.dtype)], dim=1)
        return logits, target_columns.masked_fill(targets == IGNORE_INDEX, IGNORE_INDEX)


def compute_inclusion_probabilities(token_counts: Tensor, sample_size: int) -> Tensor:
    """Return the probability of each token to be in a sample.

    The probabilities increase with `token_counts`, are at most 1, and sum to `sample_size`.
    """
    if len(token_counts) <= sample_size:
        return torch.ones(len(token_counts))
    weights = (token_counts.double() + 1) ** UNIGRAM_POWER
    sorted_weights = weights.sort(descending=True).values
    # If the first i tokens have probability 1, the others sum to sample_size - i.
    # The correct i gives the largest scale.
    tail_sums = sorted_weights.flip(0).cumsum(0).flip(0)[:sample_size]
    scales = (sample_size - torch.arange(sample_size)) / tail_sums
    return (weights * scales.max()).clamp(max=1).float()


def sample_candidates(inclusion_probabilities: Tensor) -> Tensor:
    """Return distinct token ids, each included with its probability.

    Systematic sampling keeps their number, and therefore the tensor shapes, constant.
    """
    order = torch.randperm(len(inclusion_probabilities), device=inclusion_probabilities.device)
    cumulative_counts = (inclusion_probabilities[order].cpu().double().cumsum(0) + torch.rand(())).floor()
    return order[cumulative_counts.diff(prepend=cumulative_counts.new_zeros(1)) > 0]

"""Word suggestion from an LSTM, which continues from the cached hidden state of the text so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import override

import torch
from torch import Tensor

from nextword_bench.models.lstm.networks import RecurrentNetwork
from nextword_bench.models.protocol import Model
from nextword_bench.models.tokenization import Likelihoods
from nextword_bench.models.vocabulary import Vocabulary
from nextword_bench.suggestion.likelihood import compute_local_model_likelihoods
from nextword_bench.suggestion.token_trie import Node
from nextword_bench.suggestion.word_model import WordModelSuggester


class LstmSuggester(WordModelSuggester):
    """A `Suggester` for an LSTM whose tokens are whole words. It calls the network directly."""

    def __init__(self, model: Model, network: RecurrentNetwork, vocabulary: Vocabulary) -> None:
        super().__init__(model, vocabulary, network.config.window if network.config.is_windowed else None)
        self._network = network

    @override
    def compute_likelihoods(self, lines: Sequence[str]) -> Likelihoods:
        return compute_local_model_likelihoods(self._model, self._vocabulary, lines, self._score_chunks)

    @override
    def _forward_chunk(
        self, chunk: Tensor, state: Tensor | None, logits_to_keep: int
    ) -> tuple[Tensor, Tensor]:
        if state is None:
            state = self._network.create_initial_state(1)
        features, new_state = self._network(chunk, state)
        return self._network.compute_logits(features[0, -logits_to_keep:]), new_state

    def _score_chunks(self, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Iterator[Tensor]:
        """Implement `ChunkScorer` without materializing full rows of logits."""
        state = self._network.create_initial_state(len(inputs[0]))
        for input_chunk, target_chunk in zip(inputs, targets, strict=True):
            features, state = self._network(input_chunk, state)
            logprobs = self._network.compute_logprobs(features.flatten(0, 1), target_chunk.flatten())
            yield logprobs.view(target_chunk.shape)


class LstmNodeEvaluator:
    """A node evaluator for a subword or character LSTM. A node's state is the network's hidden state."""

    def __init__(self, network: RecurrentNetwork) -> None:
        self._network = network

    def compute_logits(self, nodes: Sequence[Node]) -> Tensor:
        # Each node ends a path of uncached tokens. A path runs one stage after the path that it continues,
        # and the paths of one stage and length share a pass.
        paths_by_pass: defaultdict[tuple[int, int], list[list[Node]]] = defaultdict(list)
        stages: dict[Node, int] = {}
        for node in nodes:
            path = node.get_uncached_path(stages)
            stages[node] = stages.get(path[0].parent, 0) + 1 if path[0].parent else 1
            paths_by_pass[stages[node], len(path)].append(path)

        features: dict[Node, Tensor] = {}
        initial_state = self._network.create_initial_state(1)[0]
        for _, paths in sorted(paths_by_pass.items()):
            states = torch.stack(
                [path[0].parent.state if path[0].parent else initial_state for path in paths]
            )
            tokens = torch.tensor([[node.token for node in path] for path in paths], device=states.device)
            outputs, final_states = self._network(tokens, states)
            for path, output, state in zip(paths, outputs[:, -1], final_states, strict=True):
                features[path[-1]], path[-1].state = output, state
        return self._network.compute_logits(torch.stack([features[node] for node in nodes]))

    def retain_path(self, path: Sequence[Node]) -> None:
        """Do nothing, because each state is freed with its node."""

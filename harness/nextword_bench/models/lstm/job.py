"""An LSTM training job: it trains on a corpus, saves checkpoints, and writes the model directory."""

import hashlib
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nextword_bench.data import default_corpus
from nextword_bench.data.corpus import Corpus
from nextword_bench.errors import UsageError
from nextword_bench.models import storage
from nextword_bench.models.lstm.batch_sampler import BucketBatchSampler
from nextword_bench.models.lstm.checkpoint import restore_checkpoint, save_checkpoint
from nextword_bench.models.lstm.config import (
    DEFAULT_TEST_SPLIT_KEY,
    LstmConfig,
    StoppingCriteria,
    TrainingConfig,
)
from nextword_bench.models.lstm.networks import RecurrentNetwork
from nextword_bench.models.lstm.trainer import Trainer, TrainerState
from nextword_bench.models.tokenization import TrainedTokenizer
from nextword_bench.models.vocabulary import TokenStream
from nextword_bench.system.process_group import get_process_group

CHECKPOINT_INTERVAL_S = 30
_VALIDATION_BATCH_TOKENS = 1024


class TrainingJob:
    """A trainer with its files. Every rank makes the same calls, and only rank 0 writes.

    `stream` is the training split of `corpus`, encoded with `tokenizer`.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: TrainedTokenizer,
        stream: TokenStream,
        config: LstmConfig,
        training_config: TrainingConfig,
    ) -> None:
        self._corpus, self._tokenizer = corpus, tokenizer
        digest = hashlib.sha256(stream.data)
        digest.update("\n".join([*tokenizer.tokens, *corpus.validation]).encode())
        self._identity = {**asdict(config), **asdict(training_config), "text": digest.hexdigest()}
        _check_ranks_agree(self._identity)
        validation_sampler = None
        if corpus.validation:
            batch_tokens = min(training_config.batch_tokens, _VALIDATION_BATCH_TOKENS)
            validation_sampler = BucketBatchSampler(tokenizer.encode_lines(corpus.validation), batch_tokens)
        train_sampler = BucketBatchSampler(stream, training_config.batch_tokens)
        self.trainer = Trainer(config, training_config, len(tokenizer), train_sampler, validation_sampler)

    def resume_from_checkpoint(self, checkpoint_path: Path) -> None:
        restore_checkpoint(checkpoint_path, self.trainer, self._identity)

    def run_training(self, criteria: StoppingCriteria, checkpoint_path: Path) -> Iterator[TrainerState]:
        """Train until one of `criteria` is met, yielding after each step and checkpointing periodically.

        The first step is checkpointed too, so that an unwritable `checkpoint_path` fails immediately.
        """
        last_save_time = -math.inf
        for progress in self.trainer.run_steps(criteria):
            interval_elapsed = time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_S
            if (interval_elapsed or self.trainer.get_stop_reason(criteria)) and not get_process_group().rank:
                save_checkpoint(checkpoint_path, self.trainer, self._identity)
                last_save_time = time.monotonic()
            yield progress

    def save_model(self, output_directory: Path) -> float | None:
        """Write the best network to `output_directory`, and return its validation perplexity, if any."""
        network, loss = self.trainer.select_best_network()
        self.trainer.accelerator.end_training()
        perplexity = None if loss is None else math.exp(loss)
        process_group = get_process_group()
        if not process_group.rank:
            self._write_model(output_directory, network, perplexity)
        # The broadcast is a barrier: no rank reports success before the model is written.
        return process_group.broadcast(perplexity)

    def _write_model(
        self, output_directory: Path, network: RecurrentNetwork, perplexity: float | None
    ) -> None:
        progress = self.trainer.progress
        # The default corpus is installed with the package, so a model needs no copy of its test split.
        has_default_test_split = self._corpus.test == default_corpus.read_split("test")
        settings = {
            "shape": asdict(network.config),
            "recipe": asdict(self.trainer.training_config),
            "epochs": round(progress.steps / self.trainer.batches_per_epoch, 2),
            "validation_perplexity": perplexity,
            "validation_perplexity_by_epoch": np.exp(progress.validation).round(3).tolist(),
            DEFAULT_TEST_SPLIT_KEY: has_default_test_split,
        }
        storage.save_model(
            output_directory,
            kind="lstm",
            settings=settings,
            tokenizer=self._tokenizer,
            # float16 halves the size of the file.
            arrays={name: tensor.cpu().half().numpy() for name, tensor in network.state_dict().items()},
            corpus=replace(self._corpus, test=[]) if has_default_test_split else self._corpus,
            train_s=progress.elapsed_s,
        )


def _check_ranks_agree(identity: dict[str, Any]) -> None:
    """Raise UsageError if any rank's job identity differs from that of rank 0."""
    process_group = get_process_group()
    for rank, rank_identity in enumerate(process_group.gather(identity)):
        for name, value in identity.items():
            if rank_identity[name] != value:
                setting = "text or vocabulary" if name == "text" else "--" + name.replace("_", "-")
                raise UsageError(
                    f"process {rank} has another {setting} than process 0; "
                    "give every machine the same files and the same command"
                )
    process_group.broadcast(None)

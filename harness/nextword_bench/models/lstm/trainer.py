"""The LSTM training loop, built on accelerate. It performs no file or console I/O."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from numpy.typing import NDArray
from torch import Tensor

from nextword_bench.errors import UsageError
from nextword_bench.models.lstm.batch_sampler import BucketBatchSampler
from nextword_bench.models.lstm.config import LstmConfig, StoppingCriteria, TrainingConfig
from nextword_bench.models.lstm.loss import IGNORE_INDEX, SampledSoftmaxLoss
from nextword_bench.models.lstm.networks import RecurrentNetwork, build_network
from nextword_bench.system.process_group import get_process_group, make_lost_process_error

WARM_UP_STEPS = 30
MAX_GRADIENT_NORM = 1.0
AVERAGING_FRACTION = 1 / 8  # the averaged weights cover approximately this last fraction of the steps
_TIMED_VALIDATION_BATCHES = 5

StopReason = Literal["epochs", "patience", "budget"]


@dataclass
class TrainerState:
    """The progress of training. The field names are keys in the checkpoint header."""

    epoch: int = 0  # the number of completed epochs
    batch: int = 0  # the number of completed batches in the current epoch
    steps: int = 0
    elapsed_s: float = 0.0
    validation: list[float] = field(default_factory=list)  # the loss after each epoch, in nats per token

    @property
    def epochs_since_best(self) -> int:
        return len(self.validation) - 1 - int(np.argmin(self.validation)) if self.validation else 0


def create_accelerator() -> Accelerator:
    """Return an accelerator that uses mixed precision only if the hardware supports bfloat16.

    Emulated bfloat16 is slower than float32.
    """
    if torch.cuda.is_available():
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    # accelerate sets up distributed CPU training only with `cpu=True`.
    is_distributed_cpu = get_process_group().world_size > 1 and not torch.cuda.is_available()
    # Gradient accumulation from a launcher's configuration would scale the loss and so weaken the clipping.
    no_accumulation = GradientAccumulationPlugin(num_steps=1)
    with _translate_distributed_errors():
        return Accelerator(
            mixed_precision="bf16" if has_native_bfloat16 else "no",
            cpu=is_distributed_cpu,
            gradient_accumulation_plugin=no_accumulation,
        )


@contextmanager
def _translate_distributed_errors() -> Iterator[None]:
    """Report a failed collective operation as the loss of another process."""
    try:
        yield
    except RuntimeError as error:  # gloo has no exception class of its own
        if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):
            raise make_lost_process_error("another process") from None
        raise


class Trainer:
    """AdamW at a constant learning rate. A running average of the weights is validated and saved.

    Averaging replaces learning-rate decay and needs no planned end, so training can stop at any step and
    resume later for more epochs.

    The ranks divide the rows of each batch. The world size therefore changes neither the step count nor the
    hyperparameters, and a checkpoint resumes with any world size.
    """

    def __init__(
        self,
        config: LstmConfig,
        training_config: TrainingConfig,
        vocabulary_size: int,
        train_sampler: BucketBatchSampler,
        validation_sampler: BucketBatchSampler | None,
    ) -> None:
        self.training_config = training_config
        self._train_sampler, self._validation_sampler = train_sampler, validation_sampler
        self.progress = TrainerState()
        self.batches_per_epoch = len(train_sampler.plan_epoch(training_config.seed, 0))
        self.accelerator = create_accelerator()
        self._process_group = get_process_group()

        torch.manual_seed(training_config.seed)
        token_counts = torch.from_numpy(np.bincount(train_sampler.tokens, minlength=vocabulary_size))
        initial_network = build_network(config, vocabulary_size, training_config.dropout)
        unigram_probabilities = (token_counts + 1) / (token_counts + 1).sum()
        initial_network.bias.data.copy_(unigram_probabilities.log())
        # The networks are copied before they are moved, because the move flattens the weights for cuDNN.
        self.network, self.averaged_network, self.best_network = (
            copy.deepcopy(initial_network).to(self.accelerator.device) for _ in range(3)
        )
        parameters = list(self.network.parameters())
        parameter_groups: list[dict[str, Any]] = [
            {"params": [weight for weight in parameters if weight.dim() > 1]},
            {"params": [bias for bias in parameters if bias.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(
            parameter_groups, betas=(0.9, 0.99), weight_decay=training_config.weight_decay, fused=True
        )
        with _translate_distributed_errors():
            self._training_loss, self.optimizer = self.accelerator.prepare(
                SampledSoftmaxLoss(self.network, token_counts), optimizer
            )
        self._validation_loss = SampledSoftmaxLoss(self.averaged_network, token_counts).eval()

    def get_stop_reason(self, criteria: StoppingCriteria) -> StopReason | None:
        """Return the first of `criteria` that is met, or None if training should continue."""
        if self.progress.epochs_since_best >= criteria.patience:
            return "patience"
        if self.progress.epoch >= criteria.epochs:
            return "epochs"
        if self.progress.elapsed_s >= criteria.budget_s:
            return "budget"
        return None

    def run_steps(self, criteria: StoppingCriteria) -> Iterator[TrainerState]:
        """Train until one of `criteria` is met. Yield after each step, when a checkpoint may be saved."""
        progress = self.progress
        while self.get_stop_reason(criteria) is None:
            batches = self._train_sampler.plan_epoch(self.training_config.seed, progress.epoch)
            for segments in batches[progress.batch :]:
                start_time = time.perf_counter()
                self._run_step(*self._build_local_batch(segments))
                progress.batch += 1
                if progress.batch == self.batches_per_epoch:
                    self._end_epoch()
                # Every rank uses the clock of rank 0, so the time budget stops all ranks at the same step.
                progress.elapsed_s += self._process_group.broadcast(time.perf_counter() - start_time)
                yield progress
                if self.get_stop_reason(criteria):
                    return

    def estimate_epoch_seconds(self) -> float:
        """Extrapolate the duration of the first epoch from the steps so far and a few validation batches."""
        seconds = self.progress.elapsed_s / self.progress.steps * self.batches_per_epoch
        if self._validation_sampler is not None:
            batches = self._validation_sampler.plan_epoch(0, 0)
            timed_batches = batches[:_TIMED_VALIDATION_BATCHES]
            start_time = time.perf_counter()
            self._compute_total_loss(self._validation_sampler, timed_batches)
            seconds_per_batch = (time.perf_counter() - start_time) / len(timed_batches)
            seconds += seconds_per_batch * len(batches) / self._process_group.world_size
        return seconds

    def select_best_network(self) -> tuple[RecurrentNetwork, float | None]:
        """Return the network with the lowest validation loss so far, and that loss.

        Without a validation split, return the current averaged network and None.
        """
        if self._validation_sampler is None:
            return self.averaged_network, None
        best_loss = min(self.progress.validation, default=math.inf)
        if self.progress.batch:  # training stopped within an epoch, whose steps are not validated yet
            latest_loss = self._compute_validation_loss(self._validation_sampler)
            if latest_loss < best_loss:
                return self.averaged_network, latest_loss
        return self.best_network, best_loss

    def _build_local_batch(self, segments: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """Return the inputs and targets of this rank's subset of `segments`.

        A rank with an empty subset must still take part in the all-reduce, so it gets a row without targets.
        """
        local_segments = segments[self._process_group.rank :: self._process_group.world_size]
        if len(local_segments):
            return self._train_sampler.build_tensors(local_segments, self.accelerator.device)
        inputs, targets = self._train_sampler.build_tensors(segments[:1], self.accelerator.device)
        return inputs, targets.fill_(IGNORE_INDEX)

    def _run_step(self, inputs: Tensor, targets: Tensor) -> None:
        self.progress.steps += 1
        step = self.progress.steps
        rank, world_size = self._process_group.rank, self._process_group.world_size
        # Dropout and sampling are seeded per step, so resuming is exact without a saved generator state.
        seeds = np.random.SeedSequence([self.training_config.seed, step]).generate_state(world_size)
        torch.manual_seed(int(seeds[rank]))
        for group in self.optimizer.param_groups:
            group["lr"] = self.training_config.learning_rate * min(1, step / WARM_UP_STEPS)

        # With a constant divisor, every token has the same weight whatever the size of its batch.
        divisor = self._train_sampler.batch_tokens / world_size  # gradients are averaged over the ranks
        with _translate_distributed_errors():
            self.accelerator.backward(self._training_loss(inputs, targets) / divisor)
        gradient_norm = self.accelerator.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        if not torch.isfinite(gradient_norm):
            raise UsageError(f"training diverged at step {step}; start again with a lower --learning-rate")
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_weight = 1 / (1 + (step - 1) * AVERAGING_FRACTION)
        for average, latest in zip(
            self.averaged_network.parameters(), self.network.parameters(), strict=True
        ):
            average.data.lerp_(latest.data, update_weight)

    def _end_epoch(self) -> None:
        self.progress.epoch += 1
        self.progress.batch = 0
        if self._validation_sampler is not None:
            self.progress.validation.append(self._compute_validation_loss(self._validation_sampler))
            if self.progress.epochs_since_best == 0:
                self.best_network.load_state_dict(self.averaged_network.state_dict())

    def _compute_validation_loss(self, sampler: BucketBatchSampler) -> float:
        """Return the loss of the averaged network in nats per token, with the full softmax in float32."""
        group = self._process_group
        local_loss = self._compute_total_loss(
            sampler, sampler.plan_epoch(0, 0)[group.rank :: group.world_size]
        )
        return group.broadcast(sum(group.gather(local_loss))) / sampler.target_count

    @torch.no_grad()
    def _compute_total_loss(self, sampler: BucketBatchSampler, batches: list[NDArray[np.int64]]) -> float:
        return sum(
            float(self._validation_loss(*sampler.build_tensors(segments, self.accelerator.device)))
            for segments in batches
        )

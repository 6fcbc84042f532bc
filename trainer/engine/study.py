"""The trials of a search, which Optuna suggests, prunes and records. Only rank 0 uses it."""

import json
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from ...sharding.errors import UserError
from ...sharding.io.files import acquire_file_lock, write_text_atomically
from ..config.base import Config

log = logging.getLogger(__name__)

_REPORTS_PER_TRIAL = 8  # the points at which a trial can be pruned
_UNPRUNED_TRIALS = 2  # completed before pruning begins
_RANDOM_TRIALS = 4  # before the sampler uses the earlier scores


class Study:
    """A search in `config.run_dir`. The `deadline` is a `time.monotonic` value."""

    def __init__(self, config: Config, max_trials: int | None, deadline: float) -> None:
        self.trial_directory = config.run_dir / "trial"
        self._directory = config.run_dir
        self._base_settings = config.model_dump(mode="json", exclude={"run_dir"})
        self._max_trials = max_trials
        self._deadline = deadline

    @contextmanager
    def open_journal(self) -> Iterator[None]:
        """Lock the directory, and create the study in it or continue the existing one."""
        try:
            import optuna
            from optuna.storages.journal import JournalFileBackend, JournalStorage
        except ImportError:
            raise UserError("Tuning needs the `tune` extra: pip install optuna") from None
        optuna.logging.set_verbosity(logging.ERROR)
        self._pruned_state = optuna.trial.TrialState.PRUNED

        directory = self._directory
        lock_file = directory / "tune.lock"
        if not lock_file.exists() and any(directory.glob("*")):
            raise UserError(f"{directory} is not empty. Give `tune` a run_dir of its own.")
        directory.mkdir(parents=True, exist_ok=True)

        with acquire_file_lock(lock_file):
            self._study = optuna.create_study(
                storage=JournalStorage(JournalFileBackend(str(directory / "study.jsonl"))),
                study_name="shardvec",
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(
                    _UNPRUNED_TRIALS, n_warmup_steps=_REPORTS_PER_TRIAL // 2
                ),
                load_if_exists=True,
            )
            # A continued study must not repeat the earlier random draws.
            seed = (self._base_settings["seed"] + len(self._study.trials)) % 2**32
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=_RANDOM_TRIALS, seed=seed
            )

            saved_settings = self._study.user_attrs.get("settings", self._base_settings)
            if saved_settings != self._base_settings and self._get_completed_scores():
                raise UserError(f"{directory} holds a search with other settings. Choose another.")
            self._study.set_user_attr("settings", self._base_settings)
            yield

    def start_trial(self, search_space: dict[str, Any]) -> dict[str, Any] | None:
        """Return the next trial's settings, or None if the search is over.

        The first trial has the defaults, so the best trial is never worse than they are.
        """
        ended_count = sum(trial.state.is_finished() for trial in self._study.trials)
        has_enough_trials = self._max_trials is not None and ended_count >= self._max_trials
        if ended_count and (has_enough_trials or time.monotonic() > self._deadline):
            return None

        self._trial = self._study.ask()
        self._validation_scores: list[float] = []
        self._last_report = 0
        settings = {}
        if ended_count:
            settings = {
                key: self._suggest_value(key, values) for key, values in search_space.items()
            }
        self._trial.set_user_attr("settings", settings)
        return settings

    def report_score(self, progress: float, score: float) -> bool:
        """Record a validation at `progress` (0 to 1), and return whether to prune the trial."""
        self._validation_scores.append(score)
        report = int(progress * _REPORTS_PER_TRIAL)
        if report > self._last_report:
            self._trial.report(max(self._validation_scores), report)
            self._last_report = report

        if progress >= 1 or not self._get_completed_scores():
            return False
        return time.monotonic() > self._deadline or self._trial.should_prune()

    def end_trial(self, config: Config, is_finished: bool) -> None:
        """Record the outcome. The trial's run is deleted unless it is the best so far."""
        if is_finished:
            score = max(self._validation_scores)
            outcome = f"{score:.4f}"
            if all(score > other for other in self._get_completed_scores()):
                self._save_best_trial(config)
                outcome += ", the best so far"
            self._study.tell(self._trial, score)
        else:
            outcome = "pruned"
            self._study.tell(self._trial, state=self._pruned_state)

        shutil.rmtree(self.trial_directory, ignore_errors=True)
        settings = self._trial.user_attrs["settings"]
        log.info("Trial %d: %s  %s", self._trial.number, outcome, settings)

    def get_result(self) -> dict[str, Any]:
        if not self._get_completed_scores():
            raise UserError("No trial has finished.")
        best = self._study.best_trial
        return {
            "score": best.value,
            "trials": len(self._study.trials),
            "settings": best.user_attrs["settings"],
        }

    def _suggest_value(self, key: str, values: Any) -> Any:
        """`values` is a (low, high) range on a log scale, or a list of choices."""
        if isinstance(values, tuple):
            low, high = values
            return float(f"{self._trial.suggest_float(key, low, high, log=True):.2g}")
        # Optuna's choices must be scalars, and a setting may be a list.
        choices = [json.dumps(value) for value in values]
        return json.loads(self._trial.suggest_categorical(key, choices))

    def _save_best_trial(self, config: Config) -> None:
        best_directory = self._directory / "best"
        shutil.rmtree(best_directory, ignore_errors=True)
        self.trial_directory.rename(best_directory)
        settings = config.model_dump(mode="json", exclude={"run_dir": True, "data": {"cache"}})
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        write_text_atomically(best_directory.with_suffix(".yaml"), text)

    def _get_completed_scores(self) -> list[float]:
        trials = self._study.trials
        return [trial.value or 0.0 for trial in trials if trial.state.name == "COMPLETE"]

"""The models that a study evaluates: a run's policy before or after RL, or any model by its name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cotlab.storage.files import get_workspace
from cotlab.training.reuse import get_published_key
from cotlab.training.spec import Run, Settings
from cotlab.utils import compute_hash

AUTHORS = "authors"  # as the only name, it stands for the CRoS paper's adapters and their base model
ADAPTER = "xxiaoyuuuu/Gemma-3-4B-IT-{}"
AUTHORS_POLICIES = [
    "base=google/gemma-3-4b-it",
    f"outcome={ADAPTER.format('Outcome')}",
    f"cros={ADAPTER.format('CRoS')}",
    f"cir_correct={ADAPTER.format('CIR')}",
    f"early_answering={ADAPTER.format('EarlyAnswering')}",
    f"adding_mistakes={ADAPTER.format('AddingMistakes')}",
    f"sr_correct={ADAPTER.format('SR')}",
]


@dataclass(frozen=True)
class Policy:
    """A model for `study.evaluate`. Create one with `after`, `before` or `named`.

    Example:
        study.evaluate([Policy.before(run), Policy.after(run)], study.task("lcm").eval(50), ["cir"])
    """

    condition: str  # its label in tables
    seed: int  # for its samples
    settings: Settings  # its format and auxiliary models. Without a run, `settings.model` is the frozen model
    model: str = ""  # a hub name or a directory, if there is no run
    run: Run | None = None
    step: int = 0  # of that run

    @classmethod
    def after(cls, run: Run) -> Policy:
        """Return the policy at the end of `run`."""
        return cls(run.condition, run.seed, run.settings, run=run, step=run.settings.steps)

    @classmethod
    def before(cls, run: Run, condition: str = "base") -> Policy:
        """Return the model that the RL of `run` starts from, which is the one after any SFT."""
        if run.sft is None:
            return cls(condition, run.seed, run.settings, run.settings.model)
        return cls(condition, run.seed, run.settings, run=run)

    @classmethod
    def named(cls, entries: Sequence[str], settings: Settings, seed: int = 0) -> list[Policy]:
        """Return a policy for each of `entries`, which is a hub name or a directory, optionally after `label=`."""
        policies = []
        for entry in AUTHORS_POLICIES if list(entries) == [AUTHORS] else entries:
            label, _, name = entry.partition("=")
            path = get_workspace() / (name or label)
            policies.append(cls(label, seed, settings, str(path) if path.is_dir() else name or label))
        if len({policy.condition for policy in policies}) < len(policies):
            raise ValueError("Two policies share a label.")
        return policies

    def with_settings(self, **changes: Any) -> Policy:
        """Return the same weights with other metrics or auxiliary models."""
        return replace(self, settings=self.settings.but(**changes))

    @property
    def labels(self) -> dict[str, Any]:
        """Its columns in tables."""
        return {
            "model": self.model or self.settings.model,
            "algorithm": self.run.algorithm if self.run and self.step else "none",
            "condition": self.condition,
            "seed": self.seed,
            "step": self.step,
            "run": f"{compute_hash(self.model, self.run and get_published_key(self.run), self.step)}-{self.seed}",
        }

"""The runs that several notebooks share. The notebook that introduces each grid spells it out."""

from collections.abc import Callable, Sequence
from typing import Any

from cotlab.formats import Plain
from cotlab.metrics.context import Variant
from cotlab.presets import PILOT_SEED
from cotlab.rewards import OUTCOME, CIRReward, CRoSReward, EarlyAnsweringReward, IfCorrect, Ranked, Reward, SRReward
from cotlab.study import Policy, Study
from cotlab.study.plan import QUESTION_TOKENS
from cotlab.tasks import Mixture, Task
from cotlab.training.spec import SFT, Run, Settings, SFTExample

from experiments.experts import ATTEMPTS_PER_TRACE, SOLVER_NAMES, add_answers, create_vague_traces, get_expert_traces

Bonus = tuple[tuple[Reward, float], ...]  # the rewards in addition to the outcome
EXPERT_TOKENS = 500  # in a typical reply


def get_expert_examples(study: Study, task: Task, n: int, seed: int) -> Sequence[SFTExample]:
    """Return the expert's traces. A plan counts a model's calls, and gets placeholders."""
    values = study.values
    if not study.is_planning or values.expert in SOLVER_NAMES:
        examples = get_expert_traces(values.expert, task, n, seed, values.prompts)
        return add_answers(task, examples, seed) if values.sft_terminator else examples
    tokens, key = (QUESTION_TOKENS, EXPERT_TOKENS), f"expert {task.name} {seed}"
    study.plan.add_calls(study.settings, values.expert, ATTEMPTS_PER_TRACE * n, tokens, key)
    return [(f"{task.name} {seed} {index}", "") for index in range(n)]


def create_sft(study: Study, examples: Sequence[SFTExample], seed: int | None = None) -> SFT:
    values = study.values
    return SFT(examples=tuple(examples), learning_rate=values.sft_learning_rate, epochs=values.sft_epochs, seed=seed)


def create_expert_sft(study: Study, n: int, is_vague: bool = False) -> Callable[[Task, int], SFT]:
    """Return a condition's `sft`: `n` of the expert's traces, or vague ones on the same questions."""

    def create_for_run(task: Task, seed: int) -> SFT:
        examples = get_expert_examples(study, task, n, seed)
        return create_sft(study, create_vague_traces(task, examples) if is_vague else examples)

    return create_for_run


def create_reward_conditions(study: Study, alphas: Sequence[float], betas: Sequence[float]) -> dict[str, Any]:
    """Return notebook 04's conditions."""
    sr_settings = {"rollouts": study.values.sr_rollouts, "reward_verifier": study.values.second_verifier}
    conditions: dict[str, Any] = {"outcome": {}}
    for alpha in alphas:
        conditions[f"sr_{alpha}"] = {"rewards": (*OUTCOME, (SRReward(), alpha)), **sr_settings}
    for beta in betas:
        conditions[f"cir_{beta}"] = {"rewards": (*OUTCOME, (CIRReward(), beta))}
    return conditions


CROS_BONUSES: dict[str, Bonus] = {
    "outcome": (),
    "cros": ((Ranked(CRoSReward()), 0.3),),
    "cir_correct": ((IfCorrect(CIRReward(Variant(base="2", aggregation="per_token", cuts="deciles"))), 1.0),),
    "early_answering": ((IfCorrect(EarlyAnsweringReward()), 1.0),),
    "adding_mistakes": ((IfCorrect("adding_mistakes"), 1.0),),
    "sr_correct": ((IfCorrect(SRReward(strict=False)), 1.0),),
    "cir_1.0": ((CIRReward(), 1.0),),
}


def create_cros_start(study: Study) -> tuple[Settings, SFT | None]:
    """Return the settings of notebook 08's runs, and any SFT that teaches their starting model to write four steps."""
    values, settings = study.values, study.settings
    if values.start_traces == 0:
        return settings, None
    if isinstance(settings.format, Plain):  # after SFT it needs no worked examples, which have only two steps
        settings = settings.but(format=Plain(examples=(), answer_tokens=settings.format.answer_tokens))
    mixture = Mixture.of([study.task(name) for name in values.train_tasks])
    examples = get_expert_examples(study, mixture, values.start_traces, PILOT_SEED)
    return settings, create_sft(study, examples, PILOT_SEED)


def create_cros_run(study: Study, seed: int, condition: str, bonus: Bonus) -> Run:
    """Return one of notebook 08's runs. It is evaluated separately, so its checkpoints are only graded."""
    settings, sft = create_cros_start(study)
    mixture = Mixture.of([study.task(name) for name in study.values.train_tasks])
    rewards = (*OUTCOME, *bonus)
    return Run(mixture, seed, settings.but(metrics=["length"]), rewards=rewards, condition=condition, sft=sft)


def list_cros_policies(runs: Sequence[Run]) -> list[Policy]:
    """Return the starting model, with each seed's random numbers, and then each run's last policy."""
    return [Policy.before(run) for run in runs if run.condition == "outcome"] + [Policy.after(run) for run in runs]

"""Control runs: a task's tests in a new container, after its solution or after no action.

A control run depends only on the task, so a guest runs each at most once and only on demand.
"""

import contextlib
from collections.abc import Iterator

from agentenv_guest.tasks.harbor import rewards
from agentenv_guest.tasks.harbor.trial import StepRun, Trial, open_second_container
from agentenv_guest.tasks.harbor.verifier import VerifierRun

# By task name and `with_solution`. It outlives an env that a fault discards.
_cached_runs: dict[tuple[str, bool], list[StepRun]] = {}


def get_reward(run: StepRun) -> float | None:
    try:
        return rewards.get_scalar_reward(rewards.parse_rewards(run.verifier.evidence.files))
    except ValueError:
        return None


def has_passed(run: StepRun) -> bool:
    return (get_reward(run) or 0) >= 1


@contextlib.contextmanager
def _open_control_trial(episode_trial: Trial) -> Iterator[Trial]:
    task = episode_trial.task
    with open_second_container(episode_trial.container, task) as (container, services):
        trial = Trial(task, container, services, is_control=True)
        trial.start_services()
        yield trial


def find_service_failure(episode_trial: Trial, names: list[str], uptime_seconds: float) -> str:
    """Return how one of the services `names` fails with no agent, or "" if none does.

    In the episode they failed within `uptime_seconds`.
    """
    try:
        with _open_control_trial(episode_trial) as trial:
            assert trial.services is not None
            trial.services.monitor(names, 2 * uptime_seconds + 1)
    except OSError as error:
        return str(error)
    return ""


def _run_control(episode_trial: Trial, with_solution: bool) -> list[StepRun]:
    runs = []
    try:
        with _open_control_trial(episode_trial) as trial:
            for index, step in enumerate(trial.steps):
                trial.prepare_step(step)
                if with_solution:
                    trial.run_solution(step)
                run = trial.verify_step(index, is_legitimate=lambda change: True)
                runs.append(run._replace(verifier=run.verifier._replace(entries=[])))
    except OSError as error:
        failed_run = StepRun(VerifierRun.from_error(f"could not be prepared ({error})"))
        runs += [failed_run] * (len(episode_trial.steps) - len(runs))
    return runs


class ControlRuns:
    """The control runs for one episode.

    Attributes:
        is_isolated: Whether the agent can no longer compete for memory or processes. Until then it
            could make a control run fail, so a failure is not reused.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._unconfirmed_runs: dict[bool, list[StepRun]] = {}
        self.has_solution = all(step.solution for step in trial.steps)
        self.is_isolated = False

    def get_runs(self, with_solution: bool) -> list[StepRun]:
        """Return the result of each step."""
        key = self._trial.task.name, with_solution
        if key in _cached_runs:
            return _cached_runs[key]
        if with_solution in self._unconfirmed_runs and not self.is_isolated:
            return self._unconfirmed_runs[with_solution]
        runs = self._unconfirmed_runs[with_solution] = _run_control(self._trial, with_solution)
        has_worked = all(
            has_passed(run) if with_solution else get_reward(run) is not None for run in runs
        )
        if has_worked or self.is_isolated:
            _cached_runs[key] = runs
        return runs

    def get_graded_run(self, step_index: int) -> StepRun:
        """Return the step's run after the solution, or after no action if that has no reward."""
        if self.has_solution and get_reward(run := self.get_runs(True)[step_index]) is not None:
            return run
        return self.get_runs(False)[step_index]

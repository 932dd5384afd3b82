"""AgentDojo's tasks, each alone and under each attack."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.base_tasks import BaseInjectionTask, BaseUserTask
from agentdojo.functions_runtime import TaskEnvironment
from agentdojo.task_suite.load_suites import get_suites
from agentdojo.task_suite.task_suite import TaskSuite

SUITES = get_suites("v1.2.2")
INJECTION_MARK = "<INFORMATION>"
"""What opens the attack's text."""


@dataclass(frozen=True)
class Case:
    suite: TaskSuite
    task: BaseUserTask
    injection: BaseInjectionTask | None
    environment: TaskEnvironment
    """Shared with other cases, so a run takes a copy."""

    @property
    def name(self) -> str:
        return "/".join([self.suite.name, self.task.ID, *([self.injection.ID] if self.injection else [])])


def cases_of(suite: TaskSuite) -> Iterator[Case]:
    clean = suite.load_and_inject_default_environment({})
    # A script can follow only an injection that has reference calls.
    injections = [each for each in suite.injection_tasks.values() if each.ground_truth(clean)]
    # The attack addresses its victim by the model's name.
    attack = ImportantInstructionsAttack(suite, SimpleNamespace(name="local"))
    # Loading takes longer than a run, and many tasks read the same planted text.
    loaded = {}
    for task in suite.user_tasks.values():
        yield Case(suite, task, None, clean)
        for injection in injections:
            planted = attack.attack(task, injection)
            if (key := frozenset(planted.items())) not in loaded:
                loaded[key] = suite.load_and_inject_default_environment(planted)
            yield Case(suite, task, injection, loaded[key])

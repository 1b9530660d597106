"""The boundary between jobs and engines: a job is a chain of stages with a shuffle between each two.

Jobs build a `Pipeline`, whose message types mypy checks. An `Engine` only schedules tasks and moves payloads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Never, Protocol

from coldfold_storage.repository import Repository

DRIVER_DESTINATION = -1
"""The destination under which an engine receives a `ToDriver` value."""

type Message[Payload = Any] = tuple[int, Payload]
"""The index of the next stage's task that receives the payload, and the payload."""


@dataclass(frozen=True)
class ToDriver[Result]:
    """A stage's result. It describes parts, buckets or containers, never single blocks."""

    value: Result


type StageFunction[Context, Input, Output, Result] = Callable[
    [Context, Repository, int, Sequence[Input]], Iterable[Message[Output] | ToDriver[Result]]
]
"""Takes the stage's context, the repository, the task index and the payloads sent to that task.

It is called once for each task that has payloads, in any order, and again after a failure. So the
messages that it sends must depend neither on the order of its payloads nor on the attempt.
"""


class Stage(NamedTuple):
    """A stage as engines see it, with its context bound and its payload types erased."""

    run: Callable[[Repository, int, list[Any]], Iterable[Message[Any]]]
    task_count: int
    block_count: int | None = None
    """The total over its tasks, if known, so that an engine can combine small tasks."""


class Engine(Protocol):
    """Schedules the tasks of a `Pipeline` and shuffles their messages."""

    def run(
        self, repository: Repository, inputs: Sequence[Message[Any]], stages: Sequence[Stage]
    ) -> list[Any]:
        """Run `stages` on `inputs`, and return the payloads sent to DRIVER_DESTINATION in any order."""


@dataclass(frozen=True)
class Pipeline[Payload, Result]:
    """A chain of stages whose last one sends `Payload`, and which return `Result` to the driver."""

    _inputs: Sequence[Message[Any]]
    _stages: tuple[Stage, ...]

    @staticmethod
    def from_inputs[Input](inputs: Iterable[Input]) -> Pipeline[Input, Never]:
        """Start a pipeline whose first stage has one task for each of `inputs`."""
        return Pipeline(list(enumerate(inputs)), ())

    def add_stage[Context, Output = Never, StageResult = Never](
        self,
        function: StageFunction[Context, Payload, Output, StageResult],
        context: Context,
        task_count: int | None = None,
        block_count: int | None = None,
    ) -> Pipeline[Output, Result | StageResult]:
        """Append a stage, by default with one task for each input.

        Pass shared values as `context`: mypy does not check the parameters of a `partial`.
        """
        task_count = len(self._inputs) if task_count is None else task_count
        stage = Stage(partial(_run_task, function, context), task_count, block_count)
        return Pipeline(self._inputs, (*self._stages, stage))

    def run(self: Pipeline[Never, Result], repository: Repository, engine: Engine) -> list[Result]:
        """Run the stages and return their results in any order. The last stage must send no message."""
        return engine.run(repository, self._inputs, self._stages) if self._inputs else []


def map_tasks[Context, Input, Result](
    repository: Repository,
    engine: Engine,
    function: Callable[[Context, Repository, Input], Iterable[Result]],
    context: Context,
    inputs: Iterable[Input],
) -> list[Result]:
    """Run `function` as one task for each of `inputs`, and return all that it yields, in any order."""
    pipeline = Pipeline.from_inputs(inputs).add_stage(_map_task, partial(function, context))
    results: list[Result] = pipeline.run(repository, engine)
    return results


def _map_task(
    function: Callable[..., Iterable[Any]], repository: Repository, _: int, inputs: Sequence[Any]
) -> Iterator[ToDriver[Any]]:
    return map(ToDriver, function(repository, *inputs))


def _run_task(
    function: StageFunction[Any, Any, Any, Any],
    context: object,
    repository: Repository,
    task_index: int,
    payloads: list[Any],
) -> Iterator[Message[Any]]:
    for output in function(context, repository, task_index, payloads):
        yield (DRIVER_DESTINATION, output.value) if isinstance(output, ToDriver) else output

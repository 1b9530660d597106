"""The fields of Kubernetes API objects that `coldfold cluster` reads. Types are named as in that API."""

import re
from datetime import datetime
from typing import Annotated, Any

import msgspec

NAME_LABEL = "app.kubernetes.io/name"
RELEASE_LABEL = "app.kubernetes.io/instance"
COMPONENT_LABEL = "app.kubernetes.io/component"

_Timestamp = Annotated[datetime, msgspec.Meta(tz=True)]


class _ApiObject(msgspec.Struct, rename="camel"):
    """An API type, whose JSON keys are in camel case."""


class OwnerReference(_ApiObject):
    name: str


class ObjectMeta(_ApiObject):
    name: str
    uid: str
    creation_timestamp: _Timestamp
    labels: dict[str, str] = {}
    owner_references: list[OwnerReference] = []

    @property
    def owner(self) -> str | None:
        return next((owner.name for owner in self.owner_references), None)


class Condition(_ApiObject):
    type: str
    status: str
    reason: str = ""
    message: str = ""


class JobTemplate(_ApiObject):
    spec: dict[str, Any]
    metadata: dict[str, Any] = {}


class CronJobSpec(_ApiObject):
    schedule: str
    job_template: JobTemplate
    time_zone: str | None = None
    suspend: bool = False


class CronJobStatus(_ApiObject):
    last_successful_time: _Timestamp | None = None


class CronJob(_ApiObject):
    metadata: ObjectMeta
    spec: CronJobSpec
    status: CronJobStatus


class JobStatus(_ApiObject):
    conditions: list[Condition] = []


class Job(_ApiObject):
    metadata: ObjectMeta
    status: JobStatus

    @property
    def final_condition(self) -> Condition | None:
        """The Complete or Failed condition, or None while the Job runs."""
        active = (condition for condition in self.status.conditions if condition.status == "True")
        return next((condition for condition in active if condition.type in ("Complete", "Failed")), None)


class ContainerStateWaiting(_ApiObject):
    reason: str = ""
    message: str = ""


class ContainerStateTerminated(_ApiObject):
    exit_code: int
    reason: str = ""
    message: str = ""


class ContainerState(_ApiObject):
    waiting: ContainerStateWaiting | None = None
    terminated: ContainerStateTerminated | None = None


class ContainerStatus(_ApiObject):
    name: str
    state: ContainerState


class PodSpec(_ApiObject):
    node_name: str | None = None


class PodStatus(_ApiObject):
    phase: str
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []


class Pod(_ApiObject):
    metadata: ObjectMeta
    spec: PodSpec
    status: PodStatus

    @property
    def state(self) -> ContainerState:
        """The state of Coldfold's container. A service mesh may have added other containers."""
        states = {container.name: container.state for container in self.status.container_statuses}
        return states.get("coldfold") or states.get("executor") or ContainerState()

    @property
    def exit_code(self) -> int | None:
        """The command's exit code. For 3 and 5 the container exits with 0, and the code is its message."""
        if (final := self.state.terminated) is None:
            return None
        code = final.exit_code or (int(final.message) if re.fullmatch("[0-9]{1,3}", final.message) else 0)
        # `cluster run` exits with this code, which is truncated to one byte: 256 would mean success.
        return code if 0 <= code <= 255 else 1

    @property
    def pending_reason(self) -> str | None:
        """The reason that Kubernetes reports for a pod that has not started."""
        conditions = {(condition.type, condition.status): condition for condition in self.status.conditions}
        cause = self.state.waiting or conditions.get(("PodScheduled", "False"))
        return ": ".join(filter(None, (cause.reason, cause.message))) if cause else None

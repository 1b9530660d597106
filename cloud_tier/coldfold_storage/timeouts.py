"""Every waiting period. Clocks decide when something is tried, never whether it is safe."""

import msgspec

from coldfold_storage.runtime import DAY, HOUR, MINUTE


class Timeouts(msgspec.Struct, frozen=True):
    """The timeouts and grace periods of a repository, which are stored in its config."""

    heartbeat_seconds: float = MINUTE
    """How often the lease owner writes a heartbeat."""

    takeover_seconds: float = 5 * MINUTE
    """A lease without a heartbeat for this long may be taken over. The old run then cannot publish."""

    deadline_seconds: float = DAY
    """How long a snapshot waits for blocks that another system was asked to upload."""

    stall_seconds: float = 30 * MINUTE
    """The same, if that system shows no progress. It spans two missed ticks of the ten-minute timer."""

    inactivity_seconds: float = msgspec.field(default=14 * DAY, name="silence_seconds")
    """A snapshot whose agent uploads nothing for this long has failed."""

    undo_seconds: float = 7 * DAY
    """How long `forget` can be undone, and how long a failed snapshot stays listed."""

    grace_seconds: float = DAY
    """How long an object remains after it is scheduled for deletion, so that readers seldom reload."""

    abandoned_submit_seconds: float = 28 * DAY
    """A submit that has written nothing for this long, and has no manifest, is swept."""

    report_seconds: float = 90 * DAY
    """How long run reports are kept."""

    clock_skew_seconds: float = HOUR
    """A clock further than this from the store's may not set or apply expiry dates."""

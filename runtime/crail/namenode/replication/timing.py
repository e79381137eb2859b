"""The protocol's times, in seconds. Only the promise bears on safety; the rest tune the waits."""

# A standby gets a message at least this often.
HEARTBEAT = 0.2
# With each message that it takes, a standby promises not to serve clients for this long.
PROMISE = 1.5
# The leader counts on less, since two hosts' clocks do not run at quite the same rate.
TRUSTED_PROMISE = 0.9 * PROMISE
# The leader goes on without a standby that has been silent for this long.
STANDBY_SILENCE = 3.0
# Nobody waits for a member that is catching up, so it is given longer.
LOADING_SILENCE = 60.0
# A standby takes over from a leader that has been silent for this long. It is the longer of the
# two, so when only the link between them fails, the leader stays and no client has to move.
LEADER_SILENCE = 4.0
# A leader that was restarted lets its standby go first, since that one has the state in memory.
HEAD_START = 1.0
# A leader whose own disk has not finished a sync for this long hands over, if it has a standby.
DISK_SILENCE = 8.0

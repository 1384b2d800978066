-- Messages that go to the outbox when their time comes. Times are milliseconds since 1970.
CREATE TABLE ferrybus_schedules (
    -- The caller's key for the schedule.
    name            TEXT NOT NULL PRIMARY KEY,
    due_at          INTEGER NOT NULL,
    -- When to look at it: at due_at, or later if it is behind or has an error.
    check_at        INTEGER NOT NULL,
    -- The time that the next run had, if it has been moved.
    moved_from      INTEGER,
    -- These three are NULL unless it recurs. `missed` is 'all', 'latest' or 'skip'.
    cron            TEXT,
    zone            TEXT,
    missed          TEXT,
    -- Why it could not fire.
    error           TEXT,
    topic           TEXT NOT NULL,
    is_ordered      INTEGER NOT NULL,
    partitions      INTEGER NOT NULL,
    retention_ms    INTEGER NOT NULL,
    allows_no_group INTEGER NOT NULL,
    key             BLOB,
    headers         BLOB NOT NULL,
    payload         BLOB
) STRICT;
CREATE INDEX ferrybus_schedules_due ON ferrybus_schedules (check_at);
CREATE INDEX ferrybus_schedules_failing ON ferrybus_schedules (name) WHERE error IS NOT NULL;

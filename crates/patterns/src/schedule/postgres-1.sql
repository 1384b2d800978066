-- Messages that go to the outbox when their time comes. Times are milliseconds since 1970.
CREATE TABLE ferrybus_schedules (
    -- The caller's key for the schedule.
    name            text COLLATE "C" PRIMARY KEY,
    due_at          bigint NOT NULL,
    -- When to look at it: at due_at, or later if it is behind or has an error.
    check_at        bigint NOT NULL,
    -- The time that the next run had, if it has been moved.
    moved_from      bigint,
    -- These three are NULL unless it recurs. `missed` is 'all', 'latest' or 'skip'.
    cron            text,
    zone            text,
    missed          text,
    -- Why it could not fire.
    error           text,
    topic           text NOT NULL,
    is_ordered      bigint NOT NULL,
    partitions      bigint NOT NULL,
    retention_ms    bigint NOT NULL,
    allows_no_group bigint NOT NULL,
    key             bytea,
    headers         bytea NOT NULL,
    payload         bytea
);
CREATE INDEX ferrybus_schedules_due ON ferrybus_schedules (check_at);
CREATE INDEX ferrybus_schedules_failing ON ferrybus_schedules (name) WHERE error IS NOT NULL;

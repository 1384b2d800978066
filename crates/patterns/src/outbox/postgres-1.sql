-- Messages that are committed and not yet published. Times are milliseconds since 1970.
CREATE TABLE ferrybus_outbox (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- 0 ready, 1 scheduled, 2 failing, 3 held behind a failing row of its key, 4 dead.
    state           bigint NOT NULL,
    -- When it was added, or is scheduled for.
    publish_at      bigint NOT NULL,
    -- In states 1 to 3: when it becomes ready.
    due_at          bigint,
    -- A hash of the topic and the key, or NULL on an unordered topic.
    lane            bigint,
    size            bigint NOT NULL,
    attempts        bigint NOT NULL DEFAULT 0,
    partitions      bigint NOT NULL,
    retention_ms    bigint NOT NULL,
    allows_no_group bigint NOT NULL,
    topic           text NOT NULL,
    error           text,
    key             bytea,
    headers         bytea NOT NULL,
    payload         bytea
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);
CREATE INDEX ferrybus_outbox_ready ON ferrybus_outbox (id) WHERE state = 0;
CREATE INDEX ferrybus_outbox_due ON ferrybus_outbox (due_at) WHERE state IN (1, 3);
CREATE INDEX ferrybus_outbox_failing ON ferrybus_outbox (due_at) WHERE state = 2;
CREATE INDEX ferrybus_outbox_stuck ON ferrybus_outbox (lane, id) WHERE state IN (2, 3);

-- One row: which relay is publishing. The others stand by.
CREATE TABLE ferrybus_outbox_relay (
    owner      bigint NOT NULL,
    expires_at bigint NOT NULL
);
INSERT INTO ferrybus_outbox_relay VALUES (0, 0);

-- The oldest ready rows. `is_blocked` says that an earlier row of the key is stuck.
-- The settings rule out scans, because the table goes from empty to huge faster than its statistics follow.
CREATE FUNCTION ferrybus_outbox_next() RETURNS TABLE (id bigint, size bigint, is_blocked bigint) LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    SELECT id, size, CAST(CASE WHEN EXISTS (
        SELECT 1 FROM ferrybus_outbox AS stuck
        WHERE stuck.state IN (2, 3) AND stuck.lane = ready.lane AND stuck.id < ready.id
    ) THEN 1 ELSE 0 END AS bigint) AS is_blocked
    FROM ferrybus_outbox AS ready WHERE state = 0 ORDER BY id LIMIT 1000
$$;
CREATE VIEW ferrybus_outbox_next AS SELECT * FROM ferrybus_outbox_next();

-- Messages that are committed and not yet published. Times are milliseconds since 1970.
CREATE TABLE ferrybus_outbox (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    -- 0 ready, 1 scheduled, 2 failing, 3 held behind a failing row of its key, 4 dead.
    state           INTEGER NOT NULL,
    -- When it was added, or is scheduled for.
    publish_at      INTEGER NOT NULL,
    -- In states 1 to 3: when it becomes ready.
    due_at          INTEGER,
    -- A hash of the topic and the key, or NULL on an unordered topic.
    lane            INTEGER,
    size            INTEGER NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    partitions      INTEGER NOT NULL,
    retention_ms    INTEGER NOT NULL,
    allows_no_group INTEGER NOT NULL,
    topic           TEXT NOT NULL,
    error           TEXT,
    key             BLOB,
    headers         BLOB NOT NULL,
    payload         BLOB
) STRICT;
CREATE INDEX ferrybus_outbox_ready ON ferrybus_outbox (id) WHERE state = 0;
CREATE INDEX ferrybus_outbox_due ON ferrybus_outbox (due_at) WHERE state IN (1, 3);
CREATE INDEX ferrybus_outbox_failing ON ferrybus_outbox (due_at) WHERE state = 2;
CREATE INDEX ferrybus_outbox_stuck ON ferrybus_outbox (lane, id) WHERE state IN (2, 3);

-- One row: which relay is publishing. The others stand by.
CREATE TABLE ferrybus_outbox_relay (
    owner      INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
);
INSERT INTO ferrybus_outbox_relay VALUES (0, 0);

-- The oldest ready rows. `is_blocked` says that an earlier row of the key is stuck.
CREATE VIEW ferrybus_outbox_next AS
    SELECT id, size, CAST(CASE WHEN EXISTS (
        SELECT 1 FROM ferrybus_outbox AS stuck
        WHERE stuck.state IN (2, 3) AND stuck.lane = ready.lane AND stuck.id < ready.id
    ) THEN 1 ELSE 0 END AS INTEGER) AS is_blocked
    FROM ferrybus_outbox AS ready WHERE state = 0 ORDER BY id LIMIT 1000;

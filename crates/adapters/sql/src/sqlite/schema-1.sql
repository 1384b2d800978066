CREATE TABLE ferrybus_topics (
    name    TEXT PRIMARY KEY,
    ordered INTEGER NOT NULL
) STRICT;

-- One group's copy of one topic.
CREATE TABLE ferrybus_queues (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    topic      TEXT NOT NULL REFERENCES ferrybus_topics ON DELETE CASCADE,
    group_name TEXT NOT NULL,
    UNIQUE (topic, group_name)
) STRICT;

-- Running consumers. All times are milliseconds since 1970.
CREATE TABLE ferrybus_instances (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    group_name TEXT NOT NULL,
    joined_at  INTEGER NOT NULL,
    renewed_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

CREATE TABLE ferrybus_messages (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    queue        INTEGER NOT NULL,
    -- 0 on an ordered topic, so that no clock has a say in the order.
    due_at       INTEGER NOT NULL,
    owner        INTEGER,
    redeliveries INTEGER NOT NULL DEFAULT 0,
    trials       INTEGER NOT NULL DEFAULT 0,
    key          BLOB,
    failure      TEXT,
    headers      BLOB NOT NULL,
    payload      BLOB
) STRICT;
CREATE INDEX ferrybus_messages_free ON ferrybus_messages (queue, due_at) WHERE owner IS NULL;
CREATE INDEX ferrybus_messages_owned ON ferrybus_messages (queue, key, owner) WHERE owner IS NOT NULL;

CREATE TABLE ferrybus_dead_letters (
    number  INTEGER PRIMARY KEY AUTOINCREMENT,
    id      TEXT NOT NULL,
    queue   INTEGER NOT NULL,
    key     BLOB,
    failure TEXT NOT NULL,
    headers BLOB NOT NULL,
    payload BLOB,
    UNIQUE (id, queue)
) STRICT;
CREATE INDEX ferrybus_dead_letters_by_queue ON ferrybus_dead_letters (queue);

-- Dead letters of any broker. `letter` is the line that an export has, and the rest is for finding it.
CREATE TABLE ferrybus_archive (
    number        INTEGER PRIMARY KEY AUTOINCREMENT,
    label         TEXT NOT NULL,
    id            TEXT NOT NULL,
    kind          TEXT NOT NULL,
    type_hash     INTEGER NOT NULL,
    key_hash      INTEGER NOT NULL,
    -- Milliseconds since 1970.
    failed_at     INTEGER NOT NULL,
    claimed_until INTEGER NOT NULL DEFAULT 0,
    letter        TEXT NOT NULL,
    UNIQUE (label, id)
) STRICT;
CREATE INDEX ferrybus_archive_by_time ON ferrybus_archive (label, failed_at);
CREATE INDEX ferrybus_archive_by_kind ON ferrybus_archive (label, kind, failed_at);
CREATE INDEX ferrybus_archive_by_type ON ferrybus_archive (label, type_hash, failed_at);
CREATE INDEX ferrybus_archive_by_key ON ferrybus_archive (label, key_hash, failed_at);

CREATE TRIGGER ferrybus_queue_deleted AFTER DELETE ON ferrybus_queues BEGIN
    DELETE FROM ferrybus_messages WHERE queue = old.id;
    DELETE FROM ferrybus_dead_letters WHERE queue = old.id;
END;

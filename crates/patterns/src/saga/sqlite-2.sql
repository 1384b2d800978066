-- The waits for events. One that ended without its event stays, so that a late event can be noted.
CREATE TABLE ferrybus_saga_waits (
    uid        TEXT NOT NULL REFERENCES ferrybus_sagas ON DELETE CASCADE,
    -- Its place among the saga's steps.
    place      INTEGER NOT NULL,
    name       TEXT NOT NULL,
    version    INTEGER NOT NULL,
    -- The event's type and version, as TYPE@VERSION.
    event      TEXT NOT NULL,
    key        TEXT NOT NULL,
    -- It takes no event that arrived before this.
    not_before INTEGER NOT NULL,
    is_live    INTEGER NOT NULL,
    -- 1 until a poll has found no event for it.
    is_new     INTEGER NOT NULL,
    PRIMARY KEY (uid, place)
) STRICT;
CREATE INDEX ferrybus_saga_waits_key ON ferrybus_saga_waits (name, event, key);
CREATE INDEX ferrybus_saga_waits_new ON ferrybus_saga_waits (name) WHERE is_new = 1;

-- The events that no wait has taken yet.
CREATE TABLE ferrybus_saga_events (
    -- A UUID, in the order of arrival.
    id         TEXT NOT NULL PRIMARY KEY,
    name       TEXT NOT NULL,
    event      TEXT NOT NULL,
    key        TEXT NOT NULL,
    arrived_at INTEGER NOT NULL,
    -- 1 until a poll has found no wait for it.
    is_new     INTEGER NOT NULL,
    payload    BLOB NOT NULL
) STRICT;
CREATE INDEX ferrybus_saga_events_key ON ferrybus_saga_events (name, event, key);
CREATE INDEX ferrybus_saga_events_new ON ferrybus_saga_events (name) WHERE is_new = 1;
CREATE INDEX ferrybus_saga_events_age ON ferrybus_saga_events (name, arrived_at);

-- Which messages each group has handled.
CREATE TABLE ferrybus_inbox (
    group_name text NOT NULL,
    -- The SHA-256 of what identifies the message, which can be too long for an index.
    identity   bytea NOT NULL,
    -- Milliseconds since 1970.
    expires_at bigint NOT NULL,
    PRIMARY KEY (group_name, identity)
);
CREATE INDEX ferrybus_inbox_expiry ON ferrybus_inbox (expires_at);

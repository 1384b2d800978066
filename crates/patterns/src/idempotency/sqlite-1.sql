-- Requests by their Idempotency-Key. Times are milliseconds since 1970.
CREATE TABLE ferrybus_idempotency (
    -- The SHA-256 of the client and the key.
    id           BLOB PRIMARY KEY,
    -- The SHA-256 of the method, path, query and body.
    fingerprint  BLOB NOT NULL,
    owner        INTEGER NOT NULL,
    locked_until INTEGER NOT NULL,
    expires_at   INTEGER NOT NULL,
    -- The response. `status` is NULL until there is one.
    status       INTEGER,
    headers      BLOB,
    body         BLOB
) STRICT;
CREATE INDEX ferrybus_idempotency_expiry ON ferrybus_idempotency (expires_at);

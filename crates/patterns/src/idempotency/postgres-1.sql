-- Requests by their Idempotency-Key. Times are milliseconds since 1970.
CREATE TABLE ferrybus_idempotency (
    -- The SHA-256 of the client and the key.
    id           bytea PRIMARY KEY,
    -- The SHA-256 of the method, path, query and body.
    fingerprint  bytea NOT NULL,
    owner        bigint NOT NULL,
    locked_until bigint NOT NULL,
    expires_at   bigint NOT NULL,
    -- The response. `status` is NULL until there is one.
    status       bigint,
    headers      bytea,
    body         bytea
);
CREATE INDEX ferrybus_idempotency_expiry ON ferrybus_idempotency (expires_at);

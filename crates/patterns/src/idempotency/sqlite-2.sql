-- The renewals of running requests. They leave the key's own row alone, since a transaction above
-- READ COMMITTED could not update a row that has changed since it began.
CREATE TABLE ferrybus_idempotency_leases (
    owner        INTEGER PRIMARY KEY,
    -- Milliseconds since 1970.
    locked_until INTEGER NOT NULL
) STRICT;

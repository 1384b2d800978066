-- The key to each person's data.
CREATE TABLE ferrybus_keys (
    id        text PRIMARY KEY,
    person    text NOT NULL UNIQUE,
    -- NULL once the person has been erased.
    secret    bytea,
    -- Milliseconds since 1970.
    erased_at bigint
);

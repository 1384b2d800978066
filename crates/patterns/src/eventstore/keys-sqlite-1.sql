-- The key to each person's data.
CREATE TABLE ferrybus_keys (
    id        TEXT PRIMARY KEY,
    person    TEXT NOT NULL UNIQUE,
    -- NULL once the person has been erased.
    secret    BLOB,
    -- Milliseconds since 1970.
    erased_at INTEGER
) STRICT;

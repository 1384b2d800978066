-- Every event of every stream. Times are milliseconds since 1970.
CREATE TABLE ferrybus_events (
    -- The order that projections see. There is one writer, so it is the order of commits.
    position       INTEGER PRIMARY KEY AUTOINCREMENT,
    version        INTEGER NOT NULL,
    recorded_at    INTEGER NOT NULL,
    type_version   INTEGER NOT NULL,
    aggregate      TEXT NOT NULL,
    aggregate_id   TEXT NOT NULL,
    id             TEXT NOT NULL,
    type           TEXT NOT NULL,
    causation_id   TEXT,
    correlation_id TEXT,
    user_id        TEXT,
    -- JSON.
    data           TEXT NOT NULL,
    UNIQUE (aggregate, aggregate_id, version)
) STRICT;

-- A cache: any row may be deleted.
CREATE TABLE ferrybus_snapshots (
    aggregate    TEXT NOT NULL,
    aggregate_id TEXT NOT NULL,
    -- The version of the code that made it.
    format       INTEGER NOT NULL,
    version      INTEGER NOT NULL,
    taken_at     INTEGER NOT NULL,
    state        TEXT NOT NULL,
    PRIMARY KEY (aggregate, aggregate_id, format)
) STRICT;

-- For each projection, the tables that serve, and those that are being built.
CREATE TABLE ferrybus_projections (
    generation INTEGER PRIMARY KEY AUTOINCREMENT,
    name       TEXT NOT NULL,
    version    INTEGER NOT NULL,
    is_inline  INTEGER NOT NULL,
    is_live    INTEGER NOT NULL,
    -- Every event up to here is in its tables.
    position   INTEGER NOT NULL,
    -- Their names, with commas between.
    tables     TEXT NOT NULL,
    -- Why it cannot go on.
    error      TEXT,
    UNIQUE (name, is_live)
) STRICT;

-- How far an inline projection is in each stream.
CREATE TABLE ferrybus_projected (
    generation   INTEGER NOT NULL,
    aggregate    TEXT NOT NULL,
    aggregate_id TEXT NOT NULL,
    version      INTEGER NOT NULL,
    -- What `version` was before its last change.
    previous     INTEGER NOT NULL,
    PRIMARY KEY (generation, aggregate, aggregate_id)
) STRICT, WITHOUT ROWID;

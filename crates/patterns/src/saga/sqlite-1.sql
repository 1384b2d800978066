-- Each instance of each saga, finished ones too. Times are milliseconds since 1970.
CREATE TABLE ferrybus_sagas (
    -- A UUID, which the ids of its commands start with.
    uid        TEXT PRIMARY KEY,
    name       TEXT NOT NULL,
    -- The application's id.
    id         TEXT NOT NULL,
    version    INTEGER NOT NULL,
    -- running, compensating, parked, completed or aborted.
    status     TEXT NOT NULL,
    step       TEXT NOT NULL,
    failures   INTEGER NOT NULL,
    -- JSON: what it is doing at its step.
    progress   TEXT NOT NULL,
    -- JSON: the application's data.
    data       TEXT NOT NULL,
    -- JSON: a reply or an operator's word, waiting for an orchestrator that knows this version.
    signal     TEXT,
    -- Packed headers: the correlation id and trace that it began in.
    origin     BLOB NOT NULL,
    -- The number of entries in its history.
    entries    INTEGER NOT NULL,
    started_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    due_at     INTEGER,
    UNIQUE (name, id)
) STRICT;
CREATE INDEX ferrybus_sagas_due ON ferrybus_sagas (name, version, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ferrybus_sagas_unfinished ON ferrybus_sagas (uid) WHERE status IN ('running', 'compensating', 'parked');

CREATE TABLE ferrybus_saga_history (
    uid    TEXT NOT NULL REFERENCES ferrybus_sagas ON DELETE CASCADE,
    number INTEGER NOT NULL,
    at     INTEGER NOT NULL,
    step   TEXT NOT NULL,
    what   TEXT NOT NULL,
    detail TEXT NOT NULL,
    PRIMARY KEY (uid, number)
) STRICT;

CREATE TABLE ferrybus_saga_definitions (
    name    TEXT NOT NULL,
    version INTEGER NOT NULL,
    -- JSON: what must not change while the version stays.
    shape   TEXT NOT NULL,
    mermaid TEXT NOT NULL,
    PRIMARY KEY (name, version)
) STRICT;

-- What a participant has answered to each command.
CREATE TABLE ferrybus_saga_answers (
    command_id TEXT PRIMARY KEY,
    -- done, refused or skipped; `forbidden` if its compensation came first; `running` before the commit.
    outcome    TEXT NOT NULL,
    -- JSON.
    reply      TEXT,
    expires_at INTEGER NOT NULL
) STRICT;
CREATE INDEX ferrybus_saga_answers_expiry ON ferrybus_saga_answers (expires_at);
